//! Answers operators' commands, each once and only while the operator is still waiting.

mod session;
mod verbs;

use super::audit::Ending;
use super::link::Connection;
use super::runtime::Runtime;
use super::trust::Guard;
use super::workloads::Handle;
use super::{LiveConfig, Status};
use crate::protocol::audit::AuditEntry;
use crate::protocol::command::{Command, MAX_BYTES, MAX_WAIT, Mode, Reply, Request};
use crate::protocol::event::Level;
use crate::protocol::keys::{self, Key};
use crate::protocol::names::DeviceId;
use crate::protocol::scope::{self, Grant};
use crate::protocol::stored::Forged;
use crate::protocol::{FORMAT, subjects};
use crate::sys::random;
use async_nats::{Client, Message};
use futures_util::StreamExt;
use session::Session;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use verbs::Verbs;

/// The oldest makes room.
const MAX_OPEN: usize = 64;
/// Each holds a bounded amount, so this bounds them all.
const MAX_SESSIONS: usize = 16;
/// A flood of refusals must not push out the other events, or wear the card through the log.
const REPORT_EVERY: Duration = Duration::from_secs(10);
/// An operator whose scope lacks this device must not be able to use up its share of the audit trail.
const NOTE_STRANGER_EVERY: Duration = Duration::from_hours(1);
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

const UNKNOWN: &str = "is damaged, or needs a newer agent";

fn mode_of(request: &[u8]) -> Result<Mode, &'static str> {
    #[derive(serde::Deserialize)]
    struct Moded {
        mode: Mode,
    }
    serde_json::from_slice(request).map(|Moded { mode }| mode).map_err(|_| UNKNOWN)
}

#[derive(Default)]
struct Nonces(VecDeque<(DeviceId, String, Instant)>);

impl Nonces {
    fn open(&mut self, session: &DeviceId, nonce: String, deadline: Instant) {
        if self.0.len() == MAX_OPEN {
            self.0.pop_front();
        }
        self.0.push_back((session.clone(), nonce, deadline));
    }

    fn spend(&mut self, session: &DeviceId, nonce: &str, now: Instant) -> bool {
        let found = self.0.iter().position(|open| (&open.0, open.1.as_str()) == (session, nonce));
        found.and_then(|index| self.0.remove(index)).is_some_and(|(.., deadline)| now <= deadline)
    }
}

pub(super) struct Commands<R> {
    verbs: Arc<Verbs<R>>,
    /// With their names and nonces. They end with the connection.
    sessions: Vec<(DeviceId, String, Session)>,
    config: LiveConfig,
    status: Status,
    guard: Guard,
    nonces: Nonces,
    reported: Option<Instant>,
    looked_up: Option<Instant>,
    stranger_noted: Option<Instant>,
}

impl<R: Runtime> Commands<R> {
    pub(super) fn new(
        config: LiveConfig,
        status: Status,
        guard: Guard,
        workloads: Option<Handle<R>>,
    ) -> Self {
        let verbs = Arc::new(Verbs { config: config.clone(), status: status.clone(), workloads });
        Self {
            verbs,
            sessions: Vec::new(),
            config,
            status,
            guard,
            nonces: Nonces::default(),
            reported: None,
            looked_up: None,
            stranger_noted: None,
        }
    }

    pub(super) async fn run(mut self, mut connection: Connection) -> Infallible {
        loop {
            self.sessions.clear();
            let client = connection.borrow_and_update().clone();
            tokio::select! {
                Some(never) = async { self.serve(client?).await } => match never {},
                Ok(()) = connection.changed() => {}
                else => std::future::pending().await,
            }
        }
    }

    async fn serve(&mut self, client: Client) -> Option<Infallible> {
        let config = self.config.borrow().clone();
        let mut messages = client
            .subscribe(subjects::command(&config.fleet, &config.device_id, "*"))
            .await
            .ok()?;
        loop {
            let message = messages.next().await?;
            // A session is named as a device is, so it is safe in a subject.
            let Some(session) = subjects::sender(&message.subject) else { continue };
            let place = subjects::command(&config.fleet, &config.device_id, session.as_str());
            let mut subject = subjects::reply(&config.fleet, &config.device_id, session.as_str());
            let reply = self.answer(&client, &session, &place, &mut subject, &message).await;
            if let Some(reply) =
                reply.unwrap_or_else(|cause| Some(self.refuse(format!("the command {cause}"))))
            {
                client.publish(subject, serde_json::to_vec(&reply).ok()?.into()).await.ok()?;
            }
        }
    }

    /// A key's first command can overtake the list that names it.
    async fn look_up_keys(&mut self, client: &Client) {
        if self.looked_up.is_none_or(|at| at.elapsed() > LOOK_UP_EVERY) {
            let fleet = self.config.borrow().fleet.clone();
            let get = |key: &str| client.request(keys::direct_get(&fleet, key), "".into());
            // The follower reports a list that is not sound.
            let _ = get(&Key::Trust.to_string()).await.map(|list| self.guard.learn(&list));
            let _ = get(scope::KEY).await.map(|list| self.guard.learn_scopes(&list));
            self.looked_up = Some(Instant::now());
        }
    }

    async fn answer(
        &mut self,
        client: &Client,
        session: &DeviceId,
        place: &str,
        back: &mut String,
        message: &Message,
    ) -> Result<Option<Reply>, String> {
        if message.payload.len() > MAX_BYTES {
            return Err("is too large".into());
        }
        let mut admitted = self.guard.admit_command(place, message);
        if matches!(admitted, Err(Forged::Stranger(_))) {
            self.look_up_keys(client).await;
            admitted = self.guard.admit_command(place, message);
        }
        let (signer, grant) = admitted.map_err(|cause| cause.to_string())?;
        if let Some(grant) = &grant {
            *back = subjects::scoped_reply(back, &grant.name);
        }
        match serde_json::from_slice(&message.payload) {
            Ok(Request::Open { v: FORMAT, within_ms }) => {
                let nonce = random::token::<16>().map_err(|error| error.to_string())?;
                self.nonces.open(
                    session,
                    nonce.clone(),
                    Instant::now() + Duration::from_millis(within_ms).min(MAX_WAIT),
                );
                Ok(Some(Reply::Nonce(nonce)))
            }
            Ok(Request::Run { v: v @ (FORMAT | Mode::FORMAT), nonce, command }) => {
                let mode = (v == Mode::FORMAT).then(|| mode_of(&message.payload)).transpose()?;
                if !self.nonces.spend(session, &nonce, Instant::now()) {
                    return Err("was replayed, or came too late".into());
                }
                let entry =
                    AuditEntry::of_command(&command, mode).map(|one| one.by(signer.as_ref()));
                if let Some(Err(reason)) = grant.map(|one| self.permit(&one, &command, &entry)) {
                    return Ok(Some(self.refuse(reason)));
                } else if command == Command::Ping {
                    return Ok(Some(Reply::Pong {
                        agent_version: crate::sys::version().into(),
                        signer: signer.map(|name| name.to_string()),
                    }));
                }
                self.sessions.retain(|(.., session)| !session.has_ended());
                if self.sessions.len() == MAX_SESSIONS {
                    return Err(format!("must wait, since {MAX_SESSIONS} others are running"));
                }
                let mut ending = self.begin(&command, entry);
                let verbs = self.verbs.clone();
                let work = move |input, sink| async move {
                    let outcome = verbs.run(command, mode, signer, input, sink).await;
                    ending.set(&outcome);
                    outcome
                };
                let running = Session::start(client.clone(), back.clone(), work);
                self.sessions.push((session.clone(), nonce, running));
                Ok(None)
            }
            // One may well cross the end of its session.
            Ok(Request::Feed { v: FORMAT, nonce, feed }) => {
                if let Some((.., open)) =
                    self.sessions.iter().find(|open| (&open.0, &open.1) == (session, &nonce))
                {
                    open.feed(feed);
                }
                // Its turn to take that, before a burst fills its queue.
                tokio::task::yield_now().await;
                Ok(None)
            }
            _ => Err(UNKNOWN.into()),
        }
    }

    /// Whether a scoped operator may have `command` run here. A refusal is recorded.
    fn permit(
        &mut self,
        grant: &Grant,
        command: &Command,
        entry: &Option<AuditEntry>,
    ) -> Result<(), String> {
        let (config, audit) = (self.config.borrow().clone(), self.status.audit());
        if entry.is_some() && audit.is_crowded() {
            return Err(grant.refusal(
                "the audit trail takes no entry of this device, so only an admin can command it",
            ));
        }
        let labels = self.status.labels(&config).ok_or("the device has yet to read its labels")?;
        let in_scope = grant.check_device(&config.device_id, &labels);
        let is_due = in_scope.is_ok()
            || self.stranger_noted.is_none_or(|at| at.elapsed() > NOTE_STRANGER_EVERY);
        if in_scope.is_err() && is_due && entry.is_some() {
            self.stranger_noted = Some(Instant::now());
        }
        let verdict = in_scope.and(grant.check_command(command));
        if let (Err(reason), Some(entry), true) = (&verdict, entry, is_due) {
            audit.record(entry.clone().ending(&format!("refused: {reason}")));
        }
        verdict
    }

    /// A command that may outlast the agent is recorded at its start too.
    fn begin(&self, command: &Command, entry: Option<AuditEntry>) -> Ending {
        let lasts = matches!(command, Command::Exec(..) | Command::Reboot)
            || matches!(command, Command::Logs(_, query) if query.follow);
        if let Some(entry) = entry.clone().filter(|_| lasts) {
            self.status.audit().record(entry.ending("started"));
        }
        Ending::new(self.status.clone(), entry)
    }

    fn refuse(&mut self, reason: String) -> Reply {
        if self.reported.is_none_or(|at| at.elapsed() > REPORT_EVERY) {
            self.reported = Some(Instant::now());
            self.status.event(Level::Warning, "command-refused", reason.clone());
        }
        Reply::Refused(reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonce_is_good_once_in_its_own_session_until_its_deadline() {
        let (mut nonces, now, [own, other]) =
            (Nonces::default(), Instant::now(), ["a", "b"].map(|name| name.parse().unwrap()));
        ["1", "2"].into_iter().for_each(|nonce| nonces.open(&own, nonce.into(), now + MAX_WAIT));
        assert_eq!(
            [&other, &own, &own].map(|session| nonces.spend(session, "1", now)),
            [false, true, false]
        );
        assert!(!nonces.spend(&own, "2", now + MAX_WAIT * 2));
    }
}
