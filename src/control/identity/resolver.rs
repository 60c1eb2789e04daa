//! Changes the fleet's accounts on the running NATS, through its system account.

use super::accounts::Account;
use super::init::SYSTEM_CREDS;
use super::jwt;
use super::keyring::Keyring;
use crate::control::store::connection::Connection;
use crate::control::store::target::Target;
use crate::net::nats::Credentials;
use crate::protocol::names::DeviceId;
use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use serde_json::{Value, json};
use std::path::Path;
use std::time::Duration;
use tokio::time::timeout;

/// Nothing says how many servers there are, so this is how long the next is waited for.
const SERVERS_ANSWER_IN: Duration = Duration::from_secs(1);

pub(crate) struct Resolver {
    system: Connection,
    pub(super) keyring: Keyring,
}

impl Resolver {
    /// None for a NATS that `folder` doesn't configure.
    pub(crate) async fn open(target: &Target, folder: &Path) -> Result<Option<Self>> {
        let Some(keyring) = Keyring::behind(folder, &target.nats.credentials)? else {
            return Ok(None);
        };
        let mut system = target.clone();
        system.nats.credentials = Credentials::Creds(folder.join(SYSTEM_CREDS));
        Ok(Some(Self { system: Connection::connect(&system).await?, keyring }))
    }

    async fn ask(&self, subject: String, body: String) -> Result<String> {
        let answer = self.system.client().request(subject, body.into()).await;
        let answer = answer.context("NATS' system account does not answer")?;
        Ok(String::from_utf8_lossy(&answer.payload).into_owned())
    }

    /// `change` tells whether it changed the claims, and so does this.
    pub(super) async fn amend(
        &self,
        account: Account,
        change: impl FnOnce(&mut Value) -> bool,
    ) -> Result<bool> {
        let id = &self.keyring.account(account)?.id;
        let stored =
            self.ask(format!("$SYS.REQ.ACCOUNT.{id}.CLAIMS.LOOKUP"), String::new()).await?;
        let mut claims = self.keyring.vet(account, &stored)?;
        if !change(&mut claims) {
            return Ok(false);
        }
        self.put(claims).await.map(|()| true)
    }

    /// Adds an account, or replaces one.
    pub(super) async fn put(&self, claims: Value) -> Result<()> {
        let signed = jwt::sign(claims, &self.keyring.signer()?)?;
        let answer = self.ask("$SYS.REQ.CLAIMS.UPDATE".into(), signed).await?;
        match serde_json::from_str::<Value>(&answer).unwrap_or_default() {
            answer if answer["data"]["code"] == 200 => Ok(()),
            answer => bail!("NATS refused the change: {}", answer["error"]["description"]),
        }
    }

    /// Ends the connections of a device that logged in by OIDC, and gives their number. Each had a key
    /// of its own, so no list of revoked keys could.
    pub(super) async fn disconnect(&self, id: &DeviceId) -> Result<usize> {
        let client = self.system.client();
        let inbox = client.new_inbox();
        let mut answers = client.subscribe(inbox.clone()).await?;
        client.publish_with_reply("$SYS.REQ.SERVER.PING.IDZ", inbox, "".into()).await?;
        let mut ended = 0;
        while let Ok(Some(answer)) = timeout(SERVERS_ANSWER_IN, answers.next()).await {
            let server: Value = serde_json::from_slice(&answer.payload).unwrap_or_default();
            let Some(server) = server["id"].as_str() else { continue };
            for cid in self.connections(server, id).await? {
                let kick = json!({ "cid": cid }).to_string();
                self.ask(format!("$SYS.REQ.SERVER.{server}.KICK"), kick).await?;
                ended += 1;
            }
        }
        Ok(ended)
    }

    async fn connections(&self, server: &str, id: &DeviceId) -> Result<Vec<u64>> {
        let account = &self.keyring.account(Account::Devices)?.id;
        let wanted = json!({ "auth": true, "acc": account, "user": id });
        let answer =
            self.ask(format!("$SYS.REQ.SERVER.{server}.CONNZ"), wanted.to_string()).await?;
        let answer: Value = serde_json::from_str(&answer)?;
        let listed = answer["data"]["connections"].as_array().into_iter().flatten();
        Ok(listed.filter_map(|one| one["cid"].as_u64()).collect())
    }

    /// Gives each account today's rights, and names those that lacked some.
    pub(crate) async fn renew_rights(&self) -> Result<Vec<Account>> {
        let control = &self.keyring.account(Account::Control)?.id;
        let mut renewed = Vec::new();
        // The control account must export a subject before another imports it.
        for account in Account::ALL {
            let renew =
                |claims: &mut Value| account.renew(claims, &self.keyring.known.fleet, control);
            renewed.extend(self.amend(account, renew).await?.then_some(account));
        }
        Ok(renewed)
    }
}
