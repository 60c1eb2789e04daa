//! NATS' auth callout, by which devices log in with an OIDC token: its files in the fleet's folder, its
//! account, and the answers that the hub signs.
//!
//! A device logs in as the account's *sentinel*, who may do nothing. The server then asks the hub, and
//! the hub gives a login to the devices' account, signed by the same key as an enrolled device's.

use super::access_token::Rules;
use super::accounts::{self, Account};
use super::authority::{Filler, PUBLIC};
use super::jwt;
use super::keyring::{Keyring, read_key};
use super::register::read_local;
use super::resolver::Resolver;
use crate::net::nats::Credentials;
use crate::net::provider::Provider;
use crate::protocol::enroll::creds_file;
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Stored;
use crate::sys::atomic::PRIVATE;
use anyhow::{Context, Error, Result};
use hyper::Request;
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::Path;

pub(crate) const SETTINGS: &str = "oidc.json";
/// The provider's authority, unless that is a public one.
pub(crate) const CA: &str = "oidc-ca.pem";
/// The account's own key.
pub(crate) const KEY: &str = "nats-callout.nk";
/// The hub's login to that account.
pub(crate) const CREDS: &str = "callout.creds";
pub(crate) const SENTINEL: &str = "sentinel.jwt";
/// Where the server asks.
pub(crate) const SUBJECT: &str = "$SYS.REQ.USER.AUTH";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub v: u32,
    /// None while it is off.
    pub rules: Option<Rules>,
}

impl Stored for Settings {
    const MAX_BYTES: usize = 64 * 1024;
}

pub(crate) fn rules(folder: &Path) -> Result<Option<Rules>> {
    Ok(read_local::<Settings>(&folder.join(SETTINGS))?.rules)
}

pub(crate) fn provider(folder: &Path, rules: &Rules) -> Result<Provider> {
    let ca = Some(folder.join(CA)).filter(|path| path.exists());
    Ok(Provider { issuer: rules.issuer.parse().map_err(Error::msg)?, ca })
}

/// The issuer as the provider spells it, and its keys.
pub(crate) async fn fetch_keys(provider: &Provider) -> Result<(String, Vec<Value>), String> {
    let (described, url) = provider.discover("jwks_uri").await?;
    let answer = provider.ask(&url, Request::builder(), String::new()).await?;
    let keys = answer.body["keys"].as_array().filter(|keys| !keys.is_empty());
    let keys = keys.ok_or_else(|| format!("{url}: {}, and no keys", answer.status))?;
    Ok((described.body["issuer"].as_str().unwrap_or_default().into(), keys.clone()))
}

fn user(
    key: &KeyPair,
    name: &str,
    public: &str,
    mut rights: Value,
    end: Option<u64>,
) -> Result<String> {
    ["subs", "data", "payload"].iter().for_each(|limit| rights[limit] = (-1).into());
    let mut claims = jwt::claims(name, public, "user", rights);
    end.into_iter().for_each(|end| claims["exp"] = end.into());
    jwt::sign(claims, key)
}

/// Makes whichever of the account's files are missing.
pub(crate) fn make_files(folder: &Path) -> Result<()> {
    let mut filler = Filler::new(folder)?;
    filler.ensure(KEY, PRIVATE, || Ok::<_, Error>(KeyPair::new_account().seed()? + "\n"))?;
    let key = read_key(&folder.join(KEY))?;
    filler.ensure(CREDS, PRIVATE, || {
        let hub = KeyPair::new_user();
        Ok::<_, Error>(creds_file(
            &user(&key, "hub", &hub.public_key(), json!({}), None)?,
            &hub.seed()?,
        ))
    })?;
    filler.ensure(SENTINEL, PUBLIC, || {
        let rights =
            json!({ "bearer_token": true, "pub": { "deny": [">"] }, "sub": { "deny": [">"] } });
        Ok::<_, Error>(
            user(&key, "sentinel", &KeyPair::new_user().public_key(), rights, None)? + "\n",
        )
    })
}

/// Gives NATS the account, if the folder has one.
pub(crate) async fn put_account(resolver: &Resolver, folder: &Path) -> Result<()> {
    if !folder.join(KEY).exists() {
        return Ok(());
    }
    let hub = Credentials::Creds(folder.join(CREDS)).key();
    let hub =
        hub.with_context(|| format!("{} is missing or damaged", folder.join(CREDS).display()))?;
    let devices = &resolver.keyring.account(Account::Devices)?.id;
    let authorization = json!({ "auth_users": [hub.public_key()], "allowed_accounts": [devices] });
    let nats = json!({ "limits": accounts::limits(), "authorization": authorization });
    let name = format!("{}-callout", resolver.keyring.known.fleet);
    resolver
        .put(jwt::claims(&name, &read_key(&folder.join(KEY))?.public_key(), "account", nats))
        .await
}

/// What the server tells of a client that wants in.
#[derive(Deserialize)]
pub(crate) struct Applicant {
    server_id: Server,
    user_nkey: String,
    #[serde(default)]
    pub client_info: ClientInfo,
    #[serde(default)]
    pub connect_opts: ConnectOptions,
}

#[derive(Deserialize)]
struct Server {
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ClientInfo {
    pub host: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ConnectOptions {
    pub auth_token: String,
    pub name: String,
}

pub(crate) enum Verdict<'a> {
    /// Until that Unix time.
    Device(&'a DeviceId, u64),
    /// It may listen to that one subject of the callout's account, until then.
    Listener(&'a str, u64),
    Refused(&'a str),
}

/// Signs the hub's answers.
pub(crate) struct Notary {
    key: KeyPair,
    devices: KeyPair,
    devices_id: String,
}

impl Notary {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let keyring = Keyring::open(folder)?;
        Ok(Self {
            key: read_key(&folder.join(KEY))?,
            devices: keyring.issuer(Account::Devices)?,
            devices_id: keyring.account(Account::Devices)?.id.clone(),
        })
    }

    pub(crate) fn answer(&self, applicant: &Applicant, verdict: Verdict<'_>) -> Result<String> {
        let public = &applicant.user_nkey;
        let outcome = match verdict {
            Verdict::Refused(reason) => json!({ "error": reason }),
            Verdict::Listener(subject, end) => {
                let rights = json!({ "pub": { "deny": [">"] }, "sub": { "allow": [subject] } });
                json!({ "jwt": user(&self.key, "doctor", public, rights, Some(end))? })
            }
            Verdict::Device(id, end) => {
                let mut claims = jwt::claims(
                    id.as_str(),
                    public,
                    "user",
                    json!({ "issuer_account": self.devices_id }),
                );
                claims["exp"] = end.into();
                json!({ "jwt": jwt::sign(claims, &self.devices)? })
            }
        };
        let mut claims = jwt::claims("", public, "authorization_response", outcome);
        claims["aud"] = applicant.server_id.id.as_str().into();
        jwt::sign(claims, &self.key)
    }
}
