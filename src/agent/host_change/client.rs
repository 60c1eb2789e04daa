//! The agent's half: it follows the applier's report, hands it requests, and connects anew when asked.

use super::handover::{CONFIRMED, HELD, REPORT, REQUEST, Report, Request};
use crate::agent::link::Connection;
use crate::agent::parcel::Imports;
use crate::agent::privileged::Signed;
use crate::agent::source::{self, Answer, DEADLINE};
use crate::agent::{LiveConfig, Status, systemd};
use crate::net::backoff::jitter;
use crate::protocol::export::VALUE;
use crate::protocol::keys::Key;
use crate::protocol::permission::Permission;
use crate::sys::alarm::{self, Alarm};
use crate::sys::{atomic, task};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

const PATIENCE: Duration = Duration::from_mins(2);
/// A link's own backoff could outlast the time to confirm.
const REDIAL_EVERY: Duration = Duration::from_secs(20);
/// Heartbeats between two looks for drift. Each starts the applier, which writes nothing if there is none.
const MEND_BEATS: u32 = 20;
/// For where inotify can't be had.
const POLL: Duration = Duration::from_secs(2);

/// A `[host]` that a deployment is to have. [`Request`] explains the fields.
#[derive(Debug, Clone, PartialEq)]
pub(in crate::agent) struct Ask {
    pub digest: String,
    pub good: Option<String>,
    pub is_back: bool,
    pub is_rollback: bool,
    /// Its spec and secrets.
    pub keys: Vec<Key>,
}

/// Why a change has not begun, and whether that takes an operator to mend.
pub(in crate::agent) type Setback = (String, bool);

pub(in crate::agent) struct Client {
    config: LiveConfig,
    status: Status,
    pub connection: Connection,
    imports: Imports,
    pub report: watch::Sender<Arc<Report>>,
    /// Held while there is a request.
    turn: Mutex<()>,
}

/// An applier that hears nothing undoes its change, or reboots all the same.
fn answer(word: &str) {
    let _ = atomic::write(Path::new(CONFIRMED), word.as_bytes(), atomic::PRIVATE);
}

impl Client {
    pub(in crate::agent) fn new(
        config: LiveConfig,
        status: Status,
        connection: Connection,
        imports: Imports,
    ) -> Self {
        let report = watch::Sender::new(Arc::new(Report::load()));
        Self { config, status, connection, imports, report, turn: Mutex::default() }
    }

    fn is_online(&self) -> bool {
        self.connection.borrow().is_some()
    }

    fn refresh(&self) {
        let new = Arc::new(Report::load());
        self.report.send_if_modified(|report| std::mem::replace(report, new) != *report);
    }

    pub(in crate::agent) async fn run(&self) -> Infallible {
        let _ = self.config.clone().wait_for(|it| it.allow.contains(&Permission::Host)).await;
        // Boxed, so that a device without the word holds no memory for it.
        Box::pin(async {
            tokio::select! {
                never = self.follow_report() => never,
                never = self.confirm() => never,
                never = self.look_for_drift() => never,
            }
        })
        .await
    }

    async fn follow_report(&self) -> Infallible {
        loop {
            let alarm = alarm::on_paths(&[REPORT]).and_then(Alarm::new);
            self.refresh();
            match alarm {
                Ok(alarm) => alarm.rung().await,
                Err(_) => sleep(POLL).await,
            }
        }
    }

    async fn confirm(&self) -> Infallible {
        let (mut reports, mut was_pending) = (self.report.subscribe(), false);
        loop {
            let pending = reports.borrow_and_update().pending.clone();
            // An undone change has brought the network back.
            if std::mem::replace(&mut was_pending, pending.is_some())
                && !was_pending
                && !self.is_online()
            {
                self.status.redial();
            }
            let answering = async {
                if let Some(nonce) = pending.filter(|it| !it.will_reboot).and_then(|it| it.nonce) {
                    self.connect_anew().await;
                    answer(&nonce);
                }
                std::future::pending().await
            };
            tokio::select! {
                never = answering => return never,
                _ = reports.changed() => {}
            }
        }
    }

    /// Answers an applier that is about to reboot, with its nonce if it may.
    pub(in crate::agent) fn answer_reboot(&self, leave: Option<&str>) {
        answer(leave.unwrap_or(HELD));
    }

    /// A connection that was open before proves nothing: it needed no address, name or password.
    async fn connect_anew(&self) {
        let mut connection = self.connection.clone();
        let count = || self.status.counters().connects.get();
        let (before, mut patience) = (count(), REDIAL_EVERY);
        loop {
            self.status.redial();
            let is_new = |client: &Option<_>| client.is_some() && count() > before;
            if let Ok(true) =
                timeout(patience, async { connection.wait_for(is_new).await.is_ok() }).await
            {
                return;
            }
            // A slow link must get to the end of a dial.
            patience = (patience + REDIAL_EVERY).min(3 * REDIAL_EVERY);
        }
    }

    async fn look_for_drift(&self) -> Infallible {
        loop {
            let _ = self
                .report
                .subscribe()
                .wait_for(|report| !report.each.is_empty() || report.has_strays)
                .await;
            let beats = self.config.borrow().heartbeat_interval * MEND_BEATS;
            task::until(Some(Instant::now() + jitter(beats.min(Duration::from_hours(1))))).await;
            let is_paused = self.status.state().record.cordon.paused;
            if !is_paused && self.report.borrow().pending.is_none() {
                let _ =
                    self.send(&Request { is_online: self.is_online(), ..Request::default() }).await;
            }
        }
    }

    async fn send(&self, request: &Request) -> Result<(), Setback> {
        if !systemd::is_watched(REQUEST) {
            return Err((
                "only an agent that runs under the package's system unit can change its host"
                    .into(),
                true,
            ));
        }
        let _turn = self.turn.lock().await;
        let pending = systemd::Pending(REQUEST);
        let body = serde_json::to_vec(request).unwrap_or_default();
        atomic::write(Path::new(REQUEST), &body, atomic::PRIVATE)
            .map_err(|error| (format!("{REQUEST}: {error}"), false))?;
        pending.is_taken_within(PATIENCE).await;
        self.refresh();
        Ok(())
    }

    /// From the server, which shows that it can be reached, or else from an imported file.
    async fn value(&self, key: &Key) -> Result<Option<Signed>, Setback> {
        let (client, import) = (self.connection.borrow().clone(), self.imports.borrow().clone());
        let fleet = self.config.borrow().fleet.clone();
        let Some(client) = client else {
            let found = import.and_then(|import| import.parcel.signed(&format!("{VALUE}{key}")));
            return Ok(found.map(|(signature, body)| Signed {
                body: String::from_utf8_lossy(&body).into(),
                signature,
            }));
        };
        match source::request(&client, &fleet, key, DEADLINE).await {
            Ok(message) => Ok(Some(Signed::of(&message))),
            Err(Answer::Absent) => Ok(None),
            Err(_) => Err((format!("the server does not answer for {key}"), false)),
        }
    }

    /// Resolves once the change has begun, or is over already.
    pub(in crate::agent) async fn ask(
        &self,
        name: &str,
        Ask { digest, good, is_back, is_rollback, keys }: Ask,
    ) -> Result<(), Setback> {
        let is_online = self.is_online();
        let mut request = Request {
            name: name.into(),
            digest,
            good,
            is_back,
            is_rollback,
            is_online,
            values: Vec::new(),
        };
        let record = Key::Device(self.config.borrow().device_id.clone());
        for key in [Key::Trust, Key::Plan, record].iter().chain(&keys) {
            request.values.extend(self.value(key).await?.map(|signed| (key.to_string(), signed)));
        }
        let before = self.report.borrow().next_number();
        self.send(&request).await?;
        let report = self.report.borrow();
        if report.pending.is_some() || report.next_number() > before {
            return Ok(());
        }
        Err(report.refusal.clone().unwrap_or_else(|| {
            ("nothing came of the request to change the host; see `systemctl status fleet-agent-host.path fleet-agent-host`".into(), false)
        }))
    }
}
