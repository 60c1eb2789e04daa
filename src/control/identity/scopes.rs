//! Changes to the list of scoped operators, and to their accounts in NATS.

use super::accounts::{self, Account};
use super::register::{Principal, read_local, write_local};
use super::resolver::Resolver;
use super::revocation::{self, FOR_GOOD};
use super::{jwt, signer};
use crate::control::state::live::LiveFleet;
use crate::control::store::bucket::{Bucket, SignedScopes};
use crate::control::store::signer::{Signer, public};
use crate::control::store::value::SignedTrust;
use crate::protocol::FORMAT;
use crate::protocol::enroll::creds_file;
use crate::protocol::scope::{self, Grant, Scopes};
use crate::protocol::signature::{PublicKey, Statement};
use crate::protocol::stored::Stored;
use anyhow::{Context, Result, anyhow, ensure};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;

const FILE: &str = "scopes.json";
/// A device may be in every deployer's scope, and has 64 subscriptions.
const MAX_DEPLOYERS: usize = 32;

/// The folder's copy, from which a wiped NATS gets it all back without the root key.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    v: u32,
    list: Option<SignedTrust>,
    /// The accounts of those who were revoked.
    closed: BTreeSet<PublicKey>,
}

impl Stored for Saved {
    const MAX_BYTES: usize = 1 << 20;
}

impl Saved {
    fn write(mut self, folder: &Path) -> Result<()> {
        self.v = FORMAT;
        write_local(&folder.join(FILE), &self)
    }
}

/// The later of the folder's list and the server's; the sequence of the server's; and whether that is behind.
async fn latest(bucket: &Bucket, saved: &Saved) -> Result<(Option<SignedScopes>, u64, bool)> {
    let (stored, sequence) = bucket.stored_scopes().await?;
    let own = saved.list.clone().and_then(|list| SignedScopes::open(list, &bucket.fleet, None));
    let generation = |list: &Option<SignedScopes>| list.as_ref().map(|one| one.scopes.generation);
    let is_behind = generation(&stored) < generation(&own);
    Ok((if is_behind { own } else { stored }, sequence, is_behind))
}

/// Dated so that no server prefers the account as it was.
fn closed_claims(id: &PublicKey) -> Value {
    let nats = json!({ "limits": accounts::limits(), "revocations": { "*": FOR_GOOD } });
    let mut claims = jwt::claims("revoked", id.as_str(), "account", nats);
    claims["iat"] = FOR_GOOD.into();
    claims
}

async fn open_account(resolver: &Resolver, grant: &Grant) -> Result<()> {
    let id = |account| resolver.keyring.account(account).map(|known| known.id.as_str());
    let from = [id(Account::Control)?, id(Account::Devices)?];
    resolver.put(accounts::scoped_claims(&resolver.keyring.known.fleet, grant, from)).await
}

/// Gives the server the latest list, each deployer's stream, and each account: with today's rights, or
/// closed if its operator is revoked.
pub(crate) async fn spread(bucket: &Bucket, folder: &Path) -> Result<()> {
    let mut saved: Saved = read_local(&folder.join(FILE))?;
    let (Some(list), sequence, is_behind) = latest(bucket, &saved).await? else { return Ok(()) };
    let Some(resolver) = Resolver::open(bucket.target(), folder).await? else { return Ok(()) };
    let revoked = revocation::known(folder, Some(bucket)).await?;
    for grant in &list.scopes.grants {
        if revoked.covers(&Principal::operator(&grant.name), grant.generation) {
            saved.closed.insert(grant.account.clone());
        } else if !saved.closed.contains(&grant.account) {
            open_account(&resolver, grant).await?;
        }
    }
    for id in &saved.closed {
        resolver.put(closed_claims(id)).await?;
    }
    Saved { list: Some(list.sealed.clone()), ..saved }.write(folder)?;
    match is_behind {
        true => drop(bucket.put_scopes(&list, sequence).await?),
        false => bucket.create_deployer_streams(&list.scopes).await?,
    }
    Ok(())
}

/// Publishes the next list, and then `trust` anew, which is what has devices read it. Gives `key` as a
/// signer under that.
async fn amend(
    bucket: &Bucket,
    folder: &Path,
    root: &KeyPair,
    key: KeyPair,
    change: impl Fn(&mut Scopes) -> Result<()>,
) -> Result<Signer> {
    ensure!(public(root)? == signer::own(bucket).await?.root, "that is not this fleet's root key");
    let fleet = LiveFleet::take(bucket.target()).await?;
    loop {
        let saved: Saved = read_local(&folder.join(FILE))?;
        let (list, sequence, _) = latest(bucket, &saved).await?;
        let mut scopes = list.map(|list| list.scopes).unwrap_or_default();
        change(&mut scopes)?;
        // As far on as the plan, so that deployers have room above that.
        let generation =
            fleet.snapshot().next_for_list(scopes.generation.max(fleet.plan.generation));
        (scopes.v, scopes.generation) = (FORMAT, generation);
        let body =
            scopes.encode().map_err(|cause| anyhow!("the list of scoped operators {cause}"))?;
        let signature =
            Statement { fleet: &bucket.fleet, place: scope::KEY, body: &body }.sign(root)?;
        let sealed = SignedTrust { body: String::from_utf8(body)?, signature };
        if bucket.put_scopes(&SignedScopes { scopes, sealed: sealed.clone() }, sequence).await? {
            Saved { list: Some(sealed), ..saved }.write(folder)?;
            return signer::amend(bucket, root, key, |_| {}).await;
        }
    }
}

/// A new scoped operator's keys.
pub(crate) struct Keys {
    pub signing: KeyPair,
    pub account: KeyPair,
}

/// Lists the grant and makes its account. Gives the signing key, and the `.creds` file.
pub(crate) async fn add(
    bucket: &Bucket,
    folder: &Path,
    root: &KeyPair,
    grant: &Grant,
    keys: Keys,
) -> Result<(Signer, String)> {
    let name = &grant.name;
    let resolver = Resolver::open(bucket.target(), folder).await?.context(
        "this role needs the NATS that `fleetctl init` configures; on your own, its permissions decide",
    )?;
    resolver.renew_rights().await?;
    let enter = |scopes: &mut Scopes| {
        ensure!(
            scopes.of(name).is_none(),
            "the earlier {name} still has a scope; `fleetctl operator revoke {name}` ends that"
        );
        scopes.grants.push(grant.clone());
        ensure!(
            scopes.deployers().count() <= MAX_DEPLOYERS,
            "a fleet has at most {MAX_DEPLOYERS} deployers"
        );
        Ok(())
    };
    enter(&mut Scopes::clone(&*bucket.scopes().await?))?;
    // An interrupted revocation may have left one.
    bucket.delete_deployer_stream(name).await?;
    open_account(&resolver, grant).await?;
    let signer = amend(bucket, folder, root, keys.signing, enter).await?;
    let user = KeyPair::new_user();
    let login = accounts::scoped_login(&keys.account, grant, &user.public_key())?;
    Ok((signer, creds_file(&login, &user.seed()?)))
}

/// Has devices stop taking the operator's word, and erases their stream.
pub(crate) async fn remove(
    bucket: &Bucket,
    folder: &Path,
    root: &KeyPair,
    grant: &Grant,
) -> Result<()> {
    let unlist = |scopes: &mut Scopes| {
        scopes.grants.retain(|one| one.key != grant.key);
        Ok(())
    };
    amend(bucket, folder, root, signer::own(bucket).await?.key.clone(), unlist).await?;
    Ok(bucket.delete_deployer_stream(&grant.name).await?)
}
