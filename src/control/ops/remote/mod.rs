//! Commands that a device answers itself: logs, exec, restarts of pods, usage, volumes and reboots.
//! A device that is offline is never sent one.

mod copy;
mod jobs;
mod logs;

pub(crate) use jobs::{Ending, Job, Outcome, Pace, Task};
pub(crate) use logs::{LogSource, logs};

use super::lookup;
use super::observer::{Event, Observer, cancelled, notify};
use crate::control::error::{ErrorKind, OpError, OpResult, Remedy};
use crate::control::state::snapshot::ignores_scopes;
use crate::control::state::view::Device;
use crate::control::state::watch::FleetWatch;
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::command::{self, Pieces};
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::command::{Command, Exec, Input, Mode, Pods, Reply, Usage};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::horizon;
use crate::protocol::selector::Selector;
use crate::sys::text;
use futures_util::{FutureExt, StreamExt, stream};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::Instant;

/// Devices that are asked at once.
const AT_ONCE: usize = 64;
/// Of several devices' failures.
const MAX_LINES: usize = 20;

/// The online devices that a command is for.
pub(crate) struct Remote {
    bucket: Bucket,
    watch: FleetWatch,
    ids: Vec<DeviceId>,
    /// Those that it would be for too, if they were online.
    offline: Vec<DeviceId>,
}

/// One device, which must be online, or every online device that matches.
pub(crate) enum Scope {
    Device(DeviceId),
    Matching(Selector),
}

/// The answers of the devices that gave one, in order, and the failures of the others.
pub(crate) struct Answers<T> {
    pub answers: Vec<(DeviceId, T)>,
    failures: Vec<OpError>,
}

impl<T> Answers<T> {
    /// Fails with a line for each device that did.
    pub(crate) fn check(mut self) -> OpResult<()> {
        if self.failures.len() <= 1 {
            return self.failures.pop().map_or(Ok(()), Err);
        }
        let mut lines: Vec<_> =
            self.failures.iter().take(MAX_LINES).map(OpError::to_string).collect();
        if self.failures.len() > MAX_LINES {
            lines.push(format!("and {} more", self.failures.len() - MAX_LINES));
        }
        Err(ErrorKind::Failed.because(lines.join("\n")))
    }
}

impl Remote {
    async fn open(target: &Target, only: Option<&DeviceId>) -> OpResult<Self> {
        let (watch, bucket) =
            tokio::try_join!(FleetWatch::load(target, only), Bucket::open(target))?;
        if bucket.grant.is_none() {
            bucket.require_writer()?;
        }
        Ok(Self { bucket, watch, ids: Vec::from_iter(only.cloned()), offline: Vec::new() })
    }

    fn is_in_scope(&self, device: &Device) -> bool {
        self.bucket.grant.as_ref().is_none_or(|grant| grant.selector.matches(&device.info.labels))
    }

    /// A device that ignores scoped operators would leave them waiting. One from version 0.1 records
    /// nothing, so the command is recorded for it. The device judges the rest.
    async fn before(&self, id: &DeviceId, command: &Command, mode: Option<Mode>) -> OpResult<()> {
        let Some(device) = self.watch.view.device(id) else { return Ok(()) };
        match (ignores_scopes(device), &self.bucket.grant) {
            (Some(cause), Some(_)) => {
                return Err(ErrorKind::Forbidden.because(format!("{id}: {cause}")));
            }
            _ if device.extras.held.is_none() && mode.is_some() => {
                let version = &device.info.agent_version;
                return Err(ErrorKind::Invalid.because(format!(
                    "{id}: its agent, {version}, is too old for this; upgrade it to 0.2.0"
                )));
            }
            (Some(_), None) if device.extras.held.is_none() => {
                let entry =
                    AuditEntry::of_command(command, None).map(|one| one.on([id]).ending("sent"));
                audit::record(&self.bucket, entry).await;
            }
            _ => {}
        }
        Ok(())
    }

    async fn lines_of(&self, id: &DeviceId, command: Command) -> anyhow::Result<Vec<String>> {
        self.before(id, &command, None).await?;
        command::lines(&self.bucket, id, command).await
    }

    async fn stream(
        &self,
        id: &DeviceId,
        (command, mode): (Command, Option<Mode>),
        input: Option<mpsc::Receiver<Input>>,
        output: &Pieces,
    ) -> anyhow::Result<Option<i32>> {
        Box::pin(self.before(id, &command, mode)).await?;
        Box::pin(command::stream_as(&self.bucket, id, (command, mode), input, output)).await
    }

    /// Fails unless the device is online.
    pub(crate) async fn one(target: &Target, id: &DeviceId) -> OpResult<Self> {
        let remote = Self::find(target, &Scope::Device(id.clone()), |_| true).await?;
        if remote.offline.is_empty() { Ok(remote) } else { Err(remote.unreachable(id)) }
    }

    fn unreachable(&self, id: &DeviceId) -> OpError {
        ErrorKind::Unavailable.because(format!("{id} is {}; nothing was sent", self.absence(id)))
    }

    /// `offline, last heard 5m ago`.
    fn absence(&self, id: &DeviceId) -> String {
        let words = self.watch.view.device(id).map(|device| {
            let now = self.watch.now();
            let age = text::span(now.duration_since(device.last_seen).unwrap_or_default());
            format!("{}, last heard {age} ago", device.liveness(now).as_str())
        });
        words.unwrap_or_default()
    }

    /// As [`Self::find`], for a command that passes over offline devices.
    async fn of(
        target: &Target,
        scope: &Scope,
        wanted: impl Fn(&Device) -> bool,
        observer: &mut impl Observer,
    ) -> OpResult<Self> {
        if let Scope::Device(id) = scope {
            return Self::one(target, id).await;
        }
        let remote = Self::find(target, scope, wanted).await?;
        if !remote.offline.is_empty() {
            notify(observer, Event::SkippedOffline(&remote.offline))?;
        }
        Ok(remote)
    }

    /// Of the devices that a selector picks, only those that are `wanted` count.
    async fn find(
        target: &Target,
        scope: &Scope,
        wanted: impl Fn(&Device) -> bool,
    ) -> OpResult<Self> {
        let selector = match scope {
            Scope::Matching(selector) => selector,
            Scope::Device(id) => {
                let mut remote = Self::open(target, Some(id)).await?;
                if remote.watch.view.device(id).is_none() {
                    return Err(lookup::unknown_device(target, id).await);
                } else if remote.watch.online(id).is_none() {
                    remote.offline = std::mem::take(&mut remote.ids);
                }
                return Ok(remote);
            }
        };
        let remote = Self::open(target, None).await?;
        let matching =
            || remote.watch.view.devices().filter(|one| selector.matches(&one.info.labels));
        if matching().next().is_none() {
            return Err(lookup::no_match(selector));
        } else if let Some(grant) = &remote.bucket.grant
            && !matching().any(|device| remote.is_in_scope(device))
        {
            let cause = grant.refusal(format_args!("the devices {selector} are outside the scope"));
            return Err(ErrorKind::Forbidden.because(cause));
        }
        let (ids, offline): (Vec<_>, Vec<_>) = matching()
            .filter(|device| wanted(device) && remote.is_in_scope(device))
            .map(|device| device.info.device_id.clone())
            .partition(|id| remote.watch.online(id).is_some());
        Ok(Self { ids, offline, ..remote })
    }

    /// Asks each device, a few at a time.
    async fn each<'a, T, F: Future<Output = anyhow::Result<T>>>(
        &'a self,
        ask: impl Fn(&'a DeviceId) -> F,
    ) -> Answers<T> {
        let mut asked = stream::iter(&self.ids)
            .map(|id| ask(id).map(move |outcome| (id, outcome)))
            .buffer_unordered(AT_ONCE);
        let mut all = Answers { answers: Vec::new(), failures: Vec::new() };
        while let Some((id, outcome)) = asked.next().await {
            match outcome {
                Ok(answer) => all.answers.push((id.clone(), answer)),
                Err(error) => all.failures.push(error.into()),
            }
        }
        all.answers.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }

    async fn lines(&self, command: Command) -> Answers<Vec<String>> {
        self.each(|id| self.lines_of(id, command.clone())).await
    }

    /// Runs a command in a container of the one device, and gives its exit code. Closing `output`
    /// ends the command, and gives none.
    pub(crate) async fn exec(
        &self,
        pods: Pods,
        exec: Exec,
        input: mpsc::Receiver<Input>,
        output: &Pieces,
    ) -> OpResult<Option<i32>> {
        Ok(self
            .stream(&self.ids[0], (Command::Exec(pods, exec), None), Some(input), output)
            .await?)
    }
}

pub(crate) struct Pong {
    pub round_trip: Duration,
    pub agent_version: String,
    /// Whose signature the device found on the command, if it checks them.
    pub signer: Option<String>,
}

/// `timeout` is for each of the device's two answers.
pub(crate) async fn ping(target: &Target, id: &DeviceId, timeout: Duration) -> OpResult<Pong> {
    let remote = Remote::one(target, id).await?;
    remote.before(id, &Command::Ping, None).await?;
    let started = Instant::now();
    match command::send(&remote.bucket, id, Command::Ping, timeout).await? {
        Reply::Pong { agent_version, signer } => {
            Ok(Pong { round_trip: started.elapsed(), agent_version, signer })
        }
        _ => Err(command::out_of_turn(id)),
    }
}

/// Has the device remove pods and make them anew. Gives their names, each starting with its id.
pub(crate) async fn recreate(target: &Target, id: &DeviceId, pods: Pods) -> OpResult<Vec<String>> {
    let remote = Remote::one(target, id).await?;
    let deleted = remote.lines_of(id, Command::Recreate(pods)).await?;
    Ok(deleted.iter().map(|pod| format!("{id}/{pod}")).collect())
}

/// Has each online device in the operator's scope make a deployment's pods anew, one device after
/// another, and stops at the first that fails. It needs no change to the plan. `done` is told of each.
pub(crate) async fn recreate_in_turn(
    target: &Target,
    name: &DeploymentName,
    done: impl Fn(&DeviceId) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<()> {
    let pods = Pods { deployment: name.clone(), container: None, replica: None };
    let everywhere = Scope::Matching(Selector::default());
    let remote = Remote::of(target, &everywhere, |one| pod_count(one, &pods) > 0, observer).await?;
    if remote.ids.is_empty() {
        let cause = format!("no online device in the scope has a pod of {name}");
        let cause =
            remote.bucket.grant.as_ref().map_or(cause.clone(), |grant| grant.refusal(cause));
        return Err(ErrorKind::NotFound.because(cause));
    }
    for id in &remote.ids {
        remote.lines_of(id, Command::Recreate(pods.clone())).await?;
        done(id).map_err(cancelled)?;
    }
    Ok(())
}

/// What each pod uses now, of one deployment or of all.
pub(crate) async fn usage(
    target: &Target,
    scope: &Scope,
    only: Option<&DeploymentName>,
    observer: &mut impl Observer,
) -> OpResult<Answers<Usage>> {
    let is_wanted = |name: &DeploymentName| only.is_none_or(|only| only == name);
    let has_pods = |device: &Device| {
        device.info.workloads.iter().any(|one| is_wanted(&one.name) && !one.pods.is_empty())
    };
    let Answers { answers, failures } =
        Remote::of(target, scope, has_pods, observer).await?.lines(Command::Stats).await;
    let all = answers.iter().flat_map(|(id, lines)| {
        lines
            .iter()
            .filter_map(|line| Some((id.clone(), serde_json::from_str::<Usage>(line).ok()?)))
    });
    Ok(Answers {
        answers: all.filter(|(_, usage)| is_wanted(&usage.pod.deployment)).collect(),
        failures,
    })
}

fn pod_count(device: &Device, pods: &Pods) -> usize {
    let workloads = device.info.workloads.iter().filter(|one| one.name == pods.deployment);
    workloads.flat_map(|one| &one.pods).filter(|pod| pods.covers(&pod.name, pod.replica)).count()
}

/// Lists the volumes that a deployment has left behind. Without a scope, it must have been deleted.
pub(crate) async fn volumes(
    target: &Target,
    name: &DeploymentName,
    scope: Option<Scope>,
    observer: &mut impl Observer,
) -> OpResult<Answers<Vec<String>>> {
    Ok(find_volumes(target, name, scope, observer).await?.1)
}

async fn find_volumes(
    target: &Target,
    name: &DeploymentName,
    scope: Option<Scope>,
    observer: &mut impl Observer,
) -> OpResult<(Remote, Answers<Vec<String>>)> {
    let is_everywhere = scope.is_none();
    let scope = scope.unwrap_or(Scope::Matching(Selector::default()));
    let remote = Remote::of(target, &scope, |device| !device.info.no_runtime, observer).await?;
    let plan = remote.bucket.plan().await?;
    // A name whose tombstone has been dropped can't be told from one that never was.
    if !plan.deployments.contains_key(name) && horizon(&plan.deployments) == 0 {
        return Err(
            ErrorKind::NotFound.because(format!("the plan has no word of a deployment {name}"))
        );
    } else if is_everywhere && plan.entry(name).is_some() {
        let error = ErrorKind::Conflict.because(format!("{name} is not deleted"));
        return Err(error.with(Remedy::DeleteDeploymentFirst(name.clone())));
    }
    let mut found = remote.lines(Command::Volumes(name.clone())).await;
    found.answers.retain(|(_, volumes)| !volumes.is_empty());
    Ok((remote, found))
}

/// Erases what [`volumes`] lists, once `approve` has seen it, and gives what was erased.
pub(crate) async fn delete_volumes(
    target: &Target,
    name: &DeploymentName,
    scope: Option<Scope>,
    approve: impl FnOnce(&[(DeviceId, Vec<String>)]) -> anyhow::Result<()>,
    observer: &mut impl Observer,
) -> OpResult<Answers<Vec<String>>> {
    let (mut remote, mut found) = find_volumes(target, name, scope, observer).await?;
    if let Some(grant) = &remote.bucket.grant {
        let verdict = grant.check_command(&Command::RemoveVolumes(name.clone()));
        verdict.map_err(|cause| ErrorKind::Forbidden.because(cause))?;
    }
    if !found.answers.is_empty() {
        approve(&found.answers).map_err(cancelled)?;
        remote.ids = found.answers.into_iter().map(|(id, _)| id).collect();
        let removed = remote.lines(Command::RemoveVolumes(name.clone())).await;
        found.answers = removed.answers;
        found.failures.extend(removed.failures);
    }
    Ok(found)
}
