//! Answers NATS' auth callout, for devices that log in by OIDC.

use super::enroll::Enrolment;
use super::provider_keys::ProviderKeys;
use crate::control::error::{ErrorKind, StoreError};
use crate::control::identity::access_token::Rules;
use crate::control::identity::callout::{self, Applicant, Notary, Verdict};
use crate::control::ops::access::oidc;
use crate::control::store::connection::Connection;
use crate::control::store::target::Target;
use crate::net::backoff::Backoff;
use crate::net::nats::{Credentials, oidc::claims};
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::{DeviceId, is_word};
use crate::protocol::subjects::{AGENT_NAME, WHY};
use crate::sys::task::lock;
use crate::sys::{clock, text};
use crate::tunnel::gateway::{Peer, Role};
use anyhow::{Context, Result};
use async_nats::{Client, Message};
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};
use tokio::sync::watch;
use tokio::time::sleep;

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(2) };
const AT_ONCE: usize = 1024;
/// `doctor` is told this often, since nothing says when it has subscribed.
const TELLINGS: u32 = 20;
const TELL_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Callout {
    rules: Rules,
    keys: ProviderKeys,
    notary: Notary,
    /// With the login to the callout's account.
    target: Target,
    enrolment: Arc<Enrolment>,
    is_answering: AtomicBool,
}

/// None while it is off.
pub(super) type Current = watch::Receiver<Option<Arc<Callout>>>;

fn now() -> u64 {
    clock::since_epoch(SystemTime::now()).as_secs()
}

impl Callout {
    pub(super) fn open(enrolment: &Arc<Enrolment>, state: &Path) -> Result<Option<Arc<Self>>> {
        let folder = &enrolment.folder;
        let Some(rules) = callout::rules(folder)? else { return Ok(None) };
        let target = enrolment.revocations.target.clone();
        let mut target = target.context("logging in by OIDC needs hub.toml in the hub's folder")?;
        target.nats.credentials = Credentials::Creds(folder.join(callout::CREDS));
        Ok(Some(Arc::new(Self {
            keys: ProviderKeys::open(callout::provider(folder, &rules)?, state),
            notary: Notary::open(folder)?,
            rules,
            target,
            enrolment: enrolment.clone(),
            is_answering: AtomicBool::new(false),
        })))
    }

    pub(super) fn warning(&self) -> Option<String> {
        let cause = match self.is_answering.load(Ordering::Relaxed) {
            true => lock(&self.keys.fault).clone()?,
            false => "no device can log in by OIDC".into(),
        };
        Some(format!("oidc: {}", text::escape(&cause)))
    }

    /// The device that verified claims let in, and until when. `claimed` is the id in its config.
    async fn judge(
        &self,
        claims: &Value,
        claimed: Option<&str>,
        from: &str,
    ) -> Result<(DeviceId, u64), String> {
        let (id, end) = self.rules.judge(claims, now())?;
        if let Some(claimed) = claimed.filter(|claimed| *claimed != id.as_str()) {
            return Err(format!("it is for the device {id}, and this is {}", text::quote(claimed)));
        }
        let Enrolment { revocations, policy, recorder, .. } = &*self.enrolment;
        policy.borrow().admit(&Peer::newest(Role::Device, id.clone()))?;
        let bucket =
            revocations.bucket().ok_or("the hub can't read the fleet's register just now")?;
        match oidc::admit(&bucket, &id, &revocations.revoked).await {
            Ok(false) => {}
            Ok(true) => recorder.record(
                &id,
                AuditEntry::new("enrol", &format!("by OIDC, from {from}")).ending("ok"),
            ),
            Err(error) if error.kind() == ErrorKind::Forbidden => return Err(error.to_string()),
            Err(error) => return Err(format!("the hub can't read the fleet's register: {error}")),
        }
        Ok((id, end))
    }

    async fn answer(&self, client: &Client, request: Message) -> Option<()> {
        let asked = claims(str::from_utf8(&request.payload).ok()?)?["nats"].take();
        let applicant: Applicant = serde_json::from_value(asked).ok()?;
        let (from, options) = (&applicant.client_info.host, &applicant.connect_opts);
        let mut words =
            options.name.strip_prefix(AGENT_NAME).into_iter().flat_map(|rest| rest.split(' '));
        let claimed = words.next();
        let why = words
            .next()
            .filter(|word| word.strip_prefix(WHY).is_some_and(|rest| is_word(rest, "")));
        let verified = self.keys.verify(&options.auth_token).await;
        // A stranger learns nothing of what the hub expects.
        let why = why.filter(|_| verified.is_ok());
        let judged = match verified {
            Ok(claims) => self.judge(&claims, claimed, from).await,
            Err(cause) => Err(cause.to_string()),
        };
        let verdict = match (&judged, why) {
            (_, Some(subject)) => Verdict::Listener(subject, now() + 30),
            (Ok((id, end)), None) => Verdict::Device(id, *end),
            (Err(reason), None) => {
                tracing::info!(device = claimed, address = from, reason, "token refused");
                Verdict::Refused(reason)
            }
        };
        let answer = self.notary.answer(&applicant, verdict).ok()?;
        client.publish(request.reply?, answer.into()).await.ok()?;
        let subject = why?.to_owned();
        let reason = judged.err().unwrap_or("it did a moment ago, but takes it now".into());
        for _ in 0..TELLINGS {
            sleep(TELL_EVERY).await;
            client.publish(subject.clone(), reason.clone().into()).await.ok()?;
        }
        Some(())
    }

    async fn answer_until_lost(&self) -> StoreError {
        let connection = match Connection::connect(&self.target).await {
            Ok(connection) => connection,
            Err(error) => return error,
        };
        let client = connection.client();
        // In a queue, so that one of several hubs answers.
        if let Ok(requests) = client.queue_subscribe(callout::SUBJECT, "hubs".into()).await
            && client.flush().await.is_ok()
        {
            tracing::info!("answering for devices that log in at {}", self.rules.issuer);
            self.is_answering.store(true, Ordering::Relaxed);
            let answering = requests
                .for_each_concurrent(AT_ONCE, |request| self.answer(client, request).map(|_| ()));
            tokio::select! {
                () = answering => {}
                error = connection.broken() => return error,
            }
        }
        StoreError::Disconnected
    }

    async fn answer_for_ever(&self) -> Infallible {
        let mut failures = 0u32;
        loop {
            let error = self.answer_until_lost().await;
            if self.is_answering.swap(false, Ordering::Relaxed) {
                failures = 0;
            }
            if failures == 0 {
                tracing::warn!("{error}; until that is mended, no device can log in by OIDC");
            }
            sleep(RETRY.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }
}

pub(super) async fn serve(mut current: Current) {
    loop {
        let callout = current.borrow_and_update().clone();
        let serving = async {
            let callout = callout?;
            Some(tokio::join!(callout.answer_for_ever(), callout.keys.keep_fresh()).0)
        };
        tokio::select! {
            Some(never) = serving => match never {},
            Ok(()) = current.changed() => {}
            else => return,
        }
    }
}
