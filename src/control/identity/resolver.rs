//! Changes the fleet's accounts on the running NATS, through its system account.

use super::accounts::Account;
use super::init::SYSTEM_CREDS;
use super::jwt;
use super::keyring::Keyring;
use crate::control::store::connection::Connection;
use crate::control::store::target::Target;
use crate::net::nats::Credentials;
use anyhow::{Context, Result, bail};
use serde_json::Value;
use std::path::Path;

pub(crate) struct Resolver {
    system: Connection,
    keyring: Keyring,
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
        let signed = jwt::sign(claims, &self.keyring.signer()?)?;
        let answer = self.ask("$SYS.REQ.CLAIMS.UPDATE".into(), signed).await?;
        match serde_json::from_str::<Value>(&answer).unwrap_or_default() {
            answer if answer["data"]["code"] == 200 => Ok(true),
            answer => bail!("NATS refused the change: {}", answer["error"]["description"]),
        }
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
