//! Follows the upgrade orders, fetches a release, and hands it to the installer.

use super::chunks::Chunks;
use super::decision::{self, Decision};
use super::handover::{self, CONFIRMED, Ledger, Outcome, REQUEST, Request};
use crate::agent::link::Connection;
use crate::agent::pace::Pace;
use crate::agent::plan::Readings;
use crate::agent::privileged::Signed;
use crate::agent::source::{Answer, Source};
use crate::agent::trust::Guard;
use crate::agent::{LiveConfig, Status, systemd};
use crate::net::backoff::Backoff;
use crate::protocol::condition::Code;
use crate::protocol::event::Level;
use crate::protocol::keys::Key;
use crate::protocol::labels::Labels;
use crate::protocol::permission::Permission;
use crate::protocol::stored::Stored;
use crate::protocol::upgrade::{BlobHash, Release, Upgrade, UpgradeState, UpgradeStatus, Upgrades};
use crate::sys::{self, atomic, task, text};
use futures_util::StreamExt;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const RETRY: Backoff = Backoff { first: Duration::from_secs(2), cap: Duration::from_hours(1) };
const POLL: Duration = Duration::from_millis(250);
const INSTALLER_PATIENCE: Duration = Duration::from_mins(2);

pub(crate) struct Downloader {
    pub config: LiveConfig,
    pub status: Status,
    pub guard: Guard,
    pub readings: Readings,
    pub(in crate::agent) pace: Pace,
}

/// The newest orders that were sound, and the labels to judge them by.
#[derive(Clone, Default, PartialEq)]
struct Word {
    upgrades: Upgrades,
    signed: Option<Signed>,
    /// None while the device is paused.
    labels: Option<Labels>,
}

/// Why a download or a handover failed, for now.
type Setback = (UpgradeState, String);

fn passing(cause: impl ToString) -> Setback {
    (UpgradeState::Retrying, cause.to_string())
}

fn refusal(cause: impl ToString) -> Setback {
    (UpgradeState::Refused, cause.to_string())
}

impl Downloader {
    pub(crate) async fn run(mut self, mut connection: Connection) -> Infallible {
        let (word, mut config) = (watch::Sender::default(), self.config.clone());
        // The first heartbeat must have this, or a driver would think that the device takes no part.
        let ledger = Ledger::load();
        match &ledger.last {
            Some(last)
                if handover::is_on_trial() || ledger.next_try(last.order, last.undo).is_some() =>
            {
                self.report(last.order, UpgradeState::Installing, None);
            }
            _ => self.status.set_upgrade(ledger.status(sys::version())),
        }
        loop {
            // Only a connection that lasts counts for a trial.
            let _ = handover::is_on_trial().then(|| std::fs::remove_file(CONFIRMED));
            let allowed = config.borrow_and_update().allow.contains(&Permission::Upgrade);
            if !allowed {
                self.status.set_upgrade(None);
                self.status.set(Code::UpgradeInvalid, None);
            }
            let (client, fleet) =
                (connection.borrow_and_update().clone(), config.borrow().fleet.clone());
            let source = client.filter(|_| allowed).map(|client| Source {
                client,
                fleet,
                guard: self.guard.clone(),
            });
            tokio::select! {
                Some(never) = async { Some(self.listen(source.as_ref()?, &word).await) } => return never,
                Some(never) = async { Some(self.obey(source.as_ref()?, word.subscribe()).await) } => return never,
                // What was read on the last connection may be old by now.
                Ok(()) = connection.changed() => self.readings.mark_unchanged(),
                Ok(()) = async { config.wait_for(|new| new.allow.contains(&Permission::Upgrade) != allowed).await.map(drop) } => {}
                else => std::future::pending().await,
            }
        }
    }

    async fn listen(&self, source: &Source, word: &watch::Sender<Word>) -> Infallible {
        let mut readings = self.readings.clone();
        let mut pushes = source.subscribe(&Key::Upgrades).await;
        // The record comes first, or orders would be judged by old labels.
        let _ = readings.changed().await;
        let (mut silences, mut pushed, mut is_first) = (0u32, None, true);
        loop {
            let labels = readings.borrow_and_update().clone();
            let asked = match pushed.take() {
                Some(message) => Ok(message),
                None => source.ask(&Key::Upgrades).await,
            };
            let signed = asked.as_ref().ok().map(Signed::of);
            let read = match asked
                .map_or_else(|answer| answer, |message| source.open(&Key::Upgrades, message))
            {
                Answer::Value(bytes, _) => {
                    Upgrades::decode(&bytes).map_err(|cause| cause.to_string())
                }
                Answer::Absent => Ok(Upgrades::default()),
                failure => Err(failure.required().err().unwrap_or_default()),
            };
            self.status.set(
                Code::UpgradeInvalid,
                read.as_ref().err().map(|cause| format!("the list of upgrades {cause}")),
            );
            silences = if read.is_ok() { 0 } else { silences.saturating_add(1) };
            if let Ok(upgrades) = read {
                let upgrades = self.remember(upgrades).await;
                word.send_if_modified(|word| {
                    let before =
                        (word.upgrades.generation, std::mem::replace(&mut word.labels, labels));
                    if upgrades.generation >= word.upgrades.generation {
                        (word.upgrades, word.signed) = (upgrades, signed);
                    }
                    std::mem::take(&mut is_first)
                        || (before.0, &before.1) != (word.upgrades.generation, &word.labels)
                });
            }
            tokio::select! {
                Some(message) = async { pushes.as_mut()?.next().await } => pushed = Some(message),
                Ok(()) = readings.changed() => {}
                () = task::until((silences > 0).then(|| Instant::now() + RETRY.delay(silences))) => {}
            }
        }
    }

    /// Keeps the highest generation on disk, or a restored backup could revive an order that was halted.
    /// An older list counts as an empty one.
    async fn remember(&self, upgrades: Upgrades) -> Upgrades {
        let (folder, generation) = (self.config.borrow().own_state_dir(), upgrades.generation);
        let seen = task::blocking(move || {
            let path = folder.join("upgrades-seen");
            let seen = text::read(&path).ok().and_then(|seen| seen.parse().ok()).unwrap_or(0u64);
            if generation > seen {
                atomic::private_folder(&folder).and_then(|()| {
                    atomic::write(&path, generation.to_string().as_bytes(), atomic::PRIVATE)
                })?;
            }
            Ok(seen)
        });
        // A full disk must not keep a halt from being heard.
        let seen = seen.await.unwrap_or(0);
        self.status.hold(seen.max(generation));
        if generation >= seen { upgrades } else { Upgrades::default() }
    }

    /// Starts only once this connection has brought a sound word.
    async fn obey(&self, source: &Source, mut words: watch::Receiver<Word>) -> Infallible {
        let _ = words.changed().await;
        loop {
            let word = words.borrow_and_update().clone();
            tokio::select! {
                never = self.carry_out(source, &word) => return never,
                Ok(()) = words.changed() => {}
            }
        }
    }

    async fn carry_out(&self, source: &Source, word: &Word) -> Infallible {
        let config = self.config.borrow().clone();
        let (chunks, mut setbacks) = (Chunks::of(&config), 0u32);
        loop {
            self.sit_out_trial().await;
            let ledger = Ledger::load();
            let (order, undo) = match decision::choose(
                &word.upgrades,
                &ledger,
                &config.device_id,
                word.labels.as_ref(),
                sys::version(),
            ) {
                Decision::Install(order) => (order, false),
                Decision::Undo(order) => (order, true),
                Decision::Rest(status) => {
                    self.status.set_upgrade(status);
                    let had_any = task::blocking(move || Ok(chunks.clear())).await.unwrap_or(false);
                    // The folder may also be of an order that was halted before it was tried.
                    let is_latest =
                        |order| word.upgrades.orders.iter().all(|other| other.course.id <= order);
                    if let Some(last) = ledger.last.filter(|last| had_any && is_latest(last.order))
                    {
                        let UpgradeStatus { state, reason, .. } = last.status();
                        let level = if reason.is_some() { Level::Warning } else { Level::Info };
                        self.status.event(
                            level,
                            &format!("upgrade-{state}"),
                            reason.unwrap_or(format!("from {} to {}", last.from, last.to)),
                        );
                    }
                    return std::future::pending().await;
                }
            };
            if let Err((state, reason)) = self.deliver(source, word, order, undo, &chunks).await {
                if setbacks == 0 {
                    self.status.event(Level::Warning, &format!("upgrade-{state}"), reason.clone());
                }
                self.report(order.course.id, state, Some(reason));
                sleep(if state == UpgradeState::Refused {
                    RETRY.cap
                } else {
                    RETRY.delay(setbacks)
                })
                .await;
                setbacks = setbacks.saturating_add(1);
            }
        }
    }

    fn report(&self, order: u64, state: UpgradeState, reason: Option<String>) {
        self.status.set_upgrade(Some(UpgradeStatus { order, state, reason }));
    }

    async fn sit_out_trial(&self) {
        while handover::is_on_trial() {
            if let Some(last) = Ledger::load()
                .last
                .filter(|last| last.outcome == Outcome::Begun && last.to == sys::version())
            {
                // If this fails, so should the trial.
                let _ = std::fs::write(CONFIRMED, "");
                self.report(last.order, UpgradeState::Probation, None);
            }
            sleep(POLL).await;
        }
    }

    async fn deliver(
        &self,
        source: &Source,
        word: &Word,
        order: &Upgrade,
        undo: bool,
        chunks: &Chunks,
    ) -> Result<(), Setback> {
        let (id, request) = (order.course.id, Path::new(REQUEST));
        if !self.guard.is_on() {
            return Err(refusal(
                "an upgrade must be signed, and this device has no [trust] root_keys to check that by",
            ));
        } else if !systemd::is_watched(REQUEST) {
            return Err(refusal(
                "only an agent that runs under the package's system unit can be upgraded",
            ));
        }
        let folder = chunks.clone();
        task::blocking(move || folder.open())
            .await
            .map_err(|error| passing(format!("can't save the release: {error}")))?;
        if !undo {
            self.download(source, order, chunks).await?;
        }
        let trust = source
            .ask(&Key::Trust)
            .await
            .map_err(|_| passing("the server does not give the list of signing keys"))?;
        let upgrades = word.signed.clone().ok_or(passing("the order is gone"))?;
        let body = serde_json::to_vec(&Request { order: id, trust: Signed::of(&trust), upgrades })
            .map_err(passing)?;
        let pending = systemd::Pending(REQUEST);
        atomic::write(request, &body, atomic::PRIVATE).map_err(passing)?;
        self.report(id, UpgradeState::Installing, None);
        if !pending.is_taken_within(INSTALLER_PATIENCE).await {
            return Err(passing(
                "the installer does not answer; see `systemctl status fleet-agent-upgrade.path fleet-agent-upgrade`",
            ));
        }
        match Ledger::load() {
            Ledger { refusal: Some(cause), .. } => Err(refusal(cause)),
            ledger if handover::is_on_trial() || ledger.next_try(id, undo).is_none() => Ok(()),
            _ => Err(passing(
                "the installer could not finish; see `journalctl -u fleet-agent-upgrade`",
            )),
        }
    }

    async fn download(
        &self,
        source: &Source,
        order: &Upgrade,
        chunks: &Chunks,
    ) -> Result<(), Setback> {
        let hash = super::own_release(order).map_err(refusal)?;
        let release = Release::decode(&fetch(source, hash, chunks).await?.0)
            .map_err(|cause| refusal(format!("the release {cause}")))?;
        let (folder, wanted) =
            (chunks.clone(), [&release.chunks[..], std::slice::from_ref(hash)].concat());
        task::blocking(move || {
            folder.keep_only(&wanted);
            Ok(())
        })
        .await
        .map_err(passing)?;
        for (index, hash) in release.chunks.iter().enumerate() {
            tokio::time::sleep_until(self.pace.ready_at()).await;
            if let (chunk, true) = fetch(source, hash, chunks).await? {
                self.pace.spend(chunk.len());
                // Each change is a heartbeat.
                let percent = index * 4 / release.chunks.len() * 25;
                self.report(
                    order.course.id,
                    UpgradeState::Downloading,
                    Some(format!("{percent}%")),
                );
            }
        }
        Ok(())
    }
}

/// From the folder if it is there, or else into it. Tells whether it came just now.
async fn fetch(
    source: &Source,
    hash: &BlobHash,
    chunks: &Chunks,
) -> Result<(Vec<u8>, bool), Setback> {
    let (folder, name) = (chunks.clone(), hash.clone());
    if let Ok(Some(bytes)) = task::blocking(move || Ok(folder.read(&name).ok())).await {
        return Ok((bytes, false));
    }
    let bytes = match source.get(&Key::Blob(hash.clone())).await {
        Answer::Value(bytes, _) if BlobHash::of(&bytes) == *hash => bytes,
        Answer::Value(..) => {
            return Err(refusal(
                "a part of the release on the server does not match its hash; send the upgrade again",
            ));
        }
        Answer::Absent => {
            return Err(passing(
                "a part of the release is not on the server; send the upgrade again",
            ));
        }
        _ => return Err(passing("the server does not answer for the release")),
    };
    let (folder, name) = (chunks.clone(), hash.clone());
    let saved = task::blocking(move || folder.write(&name, &bytes).map(|()| (bytes, true))).await;
    saved.map_err(|error| passing(format!("can't save the release: {error}")))
}
