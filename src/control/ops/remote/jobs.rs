//! One command on many devices, a few at a time, with what came of it on each.

use super::{Remote, Scope};
use crate::control::error::{ErrorKind, OpResult};
use crate::control::ops::observer::cancelled;
use crate::control::state::view::Device;
use crate::control::state::watch::FleetWatch;
use crate::control::store::target::Target;
use crate::protocol::command::{Command, Exec, Mode, Piece, Pods};
use crate::protocol::names::DeviceId;
use crate::protocol::permission::Permission;
use crate::sys::text;
use futures_util::{FutureExt, StreamExt, stream};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

/// Of each of a device's two outputs. All are held until the device has ended.
const MAX_OUTPUT_BYTES: usize = 256 * 1024;

pub(crate) enum Task {
    Exec(Pods, Vec<String>),
    /// With `now`, no update lock holds it. With `waits`, it is over only once the device is back.
    Reboot {
        now: bool,
        waits: bool,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub parallel: usize,
    /// For each device.
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Ending {
    Exited(i32),
    Failed(String),
    TimedOut(String),
    Offline(String),
    Interrupted,
    /// The job ended before its turn.
    Skipped,
}

pub(crate) struct Outcome {
    pub device: DeviceId,
    pub ending: Ending,
    /// Standard output, and standard error.
    pub output: [Vec<u8>; 2],
    pub is_cut: bool,
    pub took: Duration,
}

impl Outcome {
    fn new(device: &DeviceId, ending: Ending) -> Self {
        Self {
            device: device.clone(),
            ending,
            output: Default::default(),
            is_cut: false,
            took: Duration::ZERO,
        }
    }
}

pub(crate) struct Job {
    remote: Remote,
    task: Task,
}

impl Job {
    pub(crate) async fn prepare(target: &Target, scope: &Scope, task: Task) -> OpResult<Self> {
        let is_wanted = |device: &Device| match &task {
            Task::Exec(pods, _) => {
                device.info.workloads.iter().any(|one| one.name == pods.deployment)
            }
            Task::Reboot { .. } => true,
        };
        let remote = match scope {
            Scope::Device(id) => Remote::one(target, id).await?,
            Scope::Matching(_) => Remote::find(target, scope, is_wanted).await?,
        };
        if let Some(grant) = &remote.bucket.grant {
            grant
                .check_command(&task.command().0)
                .map_err(|cause| ErrorKind::Forbidden.because(cause))?;
        }
        if let (Task::Exec(pods, _), Scope::Matching(selector), [], []) =
            (&task, scope, &remote.ids[..], &remote.offline[..])
        {
            return Err(ErrorKind::NotFound
                .because(format!("no device that matches {selector} has {}", pods.deployment)));
        }
        Ok(Self { remote, task })
    }

    /// Those that are online, and whose config lacks `word`.
    pub(crate) fn lacking(&self, word: Permission) -> Vec<&DeviceId> {
        let allows = |id| {
            self.remote
                .watch
                .view
                .device(id)
                .is_some_and(|one| one.info.allow.iter().any(|it| it == word.word()))
        };
        self.remote.ids.iter().filter(|id| !allows(id)).collect()
    }

    pub(crate) fn online(&self) -> &[DeviceId] {
        &self.remote.ids
    }

    /// Tells of each device as it ends, and of what a reboot waits for. Once a device has not come back
    /// from its reboot, no further one begins. At `stop`, the commands that are under way are withdrawn too.
    pub(crate) async fn run(
        &self,
        pace: Pace,
        stop: impl Future<Output = ()>,
        waits: impl Fn(&DeviceId, &str),
        mut ended: impl FnMut(Outcome) -> anyhow::Result<()>,
    ) -> OpResult<()> {
        let is_halted = std::cell::Cell::new(false);
        let stop = stop.shared();
        let each = stream::iter(&self.remote.ids).map(|id| async {
            if is_halted.get() || stop.clone().now_or_never().is_some() {
                return Outcome::new(id, Ending::Skipped);
            }
            let began = Instant::now();
            let end = async {
                tokio::select! {
                    () = sleep(pace.timeout) => {}
                    () = stop.clone() => {}
                }
            };
            let end = end.shared();
            let mut outcome = self.on(id, end.clone(), &waits).await;
            if matches!(
                (&self.task, &outcome.ending),
                (Task::Reboot { waits: true, .. }, Ending::Exited(0))
            ) {
                outcome.ending = tokio::select! {
                    back = self.until_back(id, began) => match back {
                        Ok(()) => Ending::Exited(0),
                        Err(error) => Ending::Failed(format!("its return can't be seen: {error}")),
                    },
                    () = end => Ending::TimedOut("it has not come back from its reboot".into()),
                };
                is_halted.set(is_halted.get() || outcome.ending != Ending::Exited(0));
            }
            if matches!(outcome.ending, Ending::TimedOut(_)) && stop.peek().is_some() {
                outcome.ending = Ending::Interrupted;
            }
            Outcome { took: began.elapsed(), ..outcome }
        });
        let mut each = each.buffer_unordered(pace.parallel);
        while let Some(outcome) = each.next().await {
            ended(outcome).map_err(cancelled)?;
        }
        let mut offline = self.remote.offline.iter();
        offline
            .try_for_each(|id| ended(Outcome::new(id, Ending::Offline(self.remote.absence(id)))))
            .map_err(cancelled)
    }

    async fn on(
        &self,
        id: &DeviceId,
        end: impl Future<Output = ()>,
        waits: impl Fn(&DeviceId, &str),
    ) -> Outcome {
        let (mut outcome, mut wait) = (Outcome::new(id, Ending::Skipped), None);
        let (output, mut pieces) = mpsc::channel::<(DeviceId, Piece)>(1);
        let (command, mode) = self.task.command();
        // An agent of version 0.1 has no locks.
        let mode = mode.filter(|_| {
            self.remote.watch.view.device(id).is_some_and(|one| one.extras.held.is_some())
        });
        let running = async move { self.remote.stream(id, (command, mode), None, &output).await };
        let reading = async {
            let mut end = std::pin::pin!(end);
            loop {
                let piece = tokio::select! {
                    biased;
                    // That ends the command.
                    () = &mut end => None,
                    piece = pieces.recv() => piece,
                };
                let Some((_, Piece { stderr, data, .. })) = piece else { return pieces.close() };
                if let Task::Reboot { .. } = self.task {
                    waits(id, wait.insert(String::from_utf8_lossy(&data.0).trim().to_owned()));
                    continue;
                }
                let kept = &mut outcome.output[usize::from(stderr)];
                kept.extend(data.0);
                outcome.is_cut |= kept.len() > MAX_OUTPUT_BYTES;
                kept.truncate(MAX_OUTPUT_BYTES);
            }
        };
        let (ending, ()) = tokio::join!(running, reading);
        outcome.ending = match ending {
            Ok(Some(code)) => Ending::Exited(code),
            Ok(None) => Ending::TimedOut(
                wait.map_or("it had not ended, and may still run".into(), |wait| {
                    format!("it was not rebooted, and {wait}")
                }),
            ),
            Err(error) => {
                let words = text::chain(error.as_ref());
                let own =
                    words.strip_prefix(id.as_str()).and_then(|rest| rest.strip_prefix([':', ' ']));
                Ending::Failed(own.unwrap_or(&words).trim_start().into())
            }
        };
        outcome
    }

    /// Resolves at a heartbeat of a later boot.
    async fn until_back(&self, id: &DeviceId, asked: Instant) -> OpResult<()> {
        let before = self.remote.watch.view.device(id).map(|one| &one.info.instance);
        let mut watch = FleetWatch::load(self.remote.bucket.target(), Some(id)).await?;
        let is_back = |now: &Device| {
            Some(&now.info.instance) != before
                && now.info.usage.uptime_s <= asked.elapsed().as_secs()
        };
        while !watch.online(id).is_some_and(is_back) {
            watch.next().await;
        }
        Ok(())
    }
}

impl Task {
    fn command(&self) -> (Command, Option<Mode>) {
        match self {
            Self::Exec(pods, argv) => {
                (Command::Exec(pods.clone(), Exec { argv: argv.clone(), ..Exec::default() }), None)
            }
            Self::Reboot { now, .. } => (Command::Reboot, now.then_some(Mode::Now)),
        }
    }
}
