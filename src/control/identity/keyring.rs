//! The NATS keys in the folder that `fleetctl init` makes. Each is read only when it is needed, so
//! a machine needs just those for what it does.

use super::accounts::Account;
use super::jwt;
use crate::net::nats::Credentials;
use crate::protocol::enroll::creds_file;
use crate::protocol::names::FleetName;
use crate::sys::text;
use anyhow::{Context, Result};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub const ACCOUNTS: &str = "nats-accounts.json";
/// Signs the accounts, and so revocations.
pub const OPERATOR_KEY: &str = "nats-operator.nk";

pub fn issuer_file(account: Account) -> String {
    format!("nats-{}.nk", account.name())
}

pub fn read_key(path: &Path) -> Result<KeyPair> {
    let seed = text::read(path).with_context(|| path.display().to_string())?;
    KeyPair::from_seed(seed.trim())
        .ok()
        .with_context(|| format!("{}: it holds no valid seed", path.display()))
}

/// What the server starts from. Nothing in it is secret.
#[derive(Serialize, Deserialize)]
pub struct Accounts {
    pub v: u32,
    pub fleet: FleetName,
    pub operator_jwt: String,
    pub accounts: BTreeMap<Account, Known>,
}

#[derive(Serialize, Deserialize)]
pub struct Known {
    pub id: String,
    pub jwt: String,
}

impl Accounts {
    /// The accounts' own keys are not kept. Each account's issuer signs its users, and `signer`
    /// signs changes to it.
    pub(super) fn new(
        fleet: &FleetName,
        operator: &KeyPair,
        signer: &KeyPair,
        issuer: impl Fn(Account) -> Result<KeyPair>,
    ) -> Result<Self> {
        let ids = BTreeMap::from(
            Account::ALL.map(|account| (account, KeyPair::new_account().public_key())),
        );
        let mut accounts = BTreeMap::new();
        for (&account, id) in &ids {
            let claims =
                account.claims(fleet, id, &issuer(account)?.public_key(), &ids[&Account::Control]);
            accounts.insert(account, Known { id: id.clone(), jwt: jwt::sign(claims, signer)? });
        }
        let nats = serde_json::json!({ "signing_keys": [signer.public_key()], "system_account": ids[&Account::System] });
        let operator_jwt = jwt::sign(
            jwt::claims(fleet.as_str(), &operator.public_key(), "operator", nats),
            operator,
        )?;
        Ok(Self { v: 1, fleet: fleet.clone(), operator_jwt, accounts })
    }
}

pub struct Keyring {
    pub folder: PathBuf,
    pub known: Accounts,
}

impl Keyring {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(ACCOUNTS);
        let known = text::read(&path)
            .map_err(anyhow::Error::from)
            .and_then(|json| Ok(serde_json::from_str(&json)?));
        Ok(Self {
            folder: folder.into(),
            known: known.with_context(|| path.display().to_string())?,
        })
    }

    /// None if `login` is not from this folder, which means a NATS with logins of its own.
    pub fn behind(folder: &Path, login: &Credentials) -> Result<Option<Self>> {
        let Some(claims) = login.claims().filter(|_| folder.join(ACCOUNTS).exists()) else {
            return Ok(None);
        };
        let keyring = Self::open(folder)?;
        let is_ours = keyring
            .known
            .accounts
            .values()
            .any(|known| claims["nats"]["issuer_account"] == known.id.as_str());
        Ok(is_ours.then_some(keyring))
    }

    pub fn account(&self, account: Account) -> Result<&Known> {
        self.known
            .accounts
            .get(&account)
            .with_context(|| format!("{ACCOUNTS} lacks the account {}", account.name()))
    }

    pub fn issuer(&self, account: Account) -> Result<KeyPair> {
        read_key(&self.folder.join(issuer_file(account)))
    }

    pub fn login(&self, account: Account, name: &str, user: &str) -> Result<String> {
        account.login(&self.account(account)?.id, &self.issuer(account)?, name, user)
    }

    /// A new user's public key, and its `.creds` file.
    pub fn creds(&self, account: Account, name: &str) -> Result<(String, String)> {
        let user = KeyPair::new_user();
        let jwt = self.login(account, name, &user.public_key())?;
        Ok((user.public_key(), creds_file(&jwt, &user.seed()?)))
    }

    /// An account's claims as the server has them, which are believed only if they were signed here.
    pub(super) fn vet(&self, account: Account, jwt: &str) -> Result<Value> {
        let opened = jwt::open(jwt, &self.account(account)?.id, &self.signer()?);
        opened.with_context(|| {
            format!("the server's account {} is not this folder's", account.name())
        })
    }

    pub(super) fn signer(&self) -> Result<KeyPair> {
        read_key(&self.folder.join(OPERATOR_KEY))
    }
}
