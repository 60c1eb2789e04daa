//! Logs, from the devices that are online, and from the server for those that are not.

use super::{Remote, Scope, pod_count};
use crate::control::error::{ErrorKind, OpError, OpResult};
use crate::control::ops::observer::{Event, Observer, notify};
use crate::control::state::view::Device;
use crate::control::store::audit;
use crate::control::store::command::Pieces;
use crate::control::store::kept_logs::{self, Line};
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::command::{Command, LogQuery, Mode, Piece, Pods};
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Blob;
use crate::sys::clock;
use futures_util::future::join_all;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogSource {
    /// The device's own, unless it is offline and the server keeps them.
    Best,
    /// The last lines of the container that died last.
    Previous,
    /// What the server keeps, whether or not the device is online.
    Kept,
}

/// The logs of some pods, or else of the agent itself, ready to be read.
pub(crate) struct Logs {
    remote: Remote,
    pods: Option<Pods>,
    mode: Option<Mode>,
    /// The devices whose lines come from the server.
    pub kept: Vec<DeviceId>,
}

/// Finds the devices that have the pods.
pub(crate) async fn logs(
    target: &Target,
    scope: &Scope,
    pods: Option<Pods>,
    source: LogSource,
    observer: &mut impl Observer,
) -> OpResult<Logs> {
    let has_pods = |device: &Device| {
        let has_failed = |pods: &Pods| {
            source == LogSource::Previous
                && device.info.workloads.iter().any(|one| one.name == pods.deployment)
        };
        source == LogSource::Kept
            || pods.as_ref().is_none_or(|pods| pod_count(device, pods) > 0 || has_failed(pods))
    };
    let mut remote = Remote::find(target, scope, has_pods).await?;
    let mut kept = Vec::new();
    if source == LogSource::Kept {
        remote.bucket.require_writer()?;
        kept.append(&mut remote.ids);
        kept.append(&mut remote.offline);
    } else if source == LogSource::Best
        && !remote.offline.is_empty()
        && remote.keeps_logs(pods.as_ref()).await?
    {
        kept.append(&mut remote.offline);
    }
    match scope {
        Scope::Device(id) if !remote.offline.is_empty() => return Err(remote.unreachable(id)),
        _ if !remote.offline.is_empty() => {
            notify(observer, Event::SkippedOffline(&remote.offline))?
        }
        _ => {}
    }
    if let (Scope::Matching(selector), [], []) = (scope, &remote.ids[..], &kept[..]) {
        let what = pods.map_or("an agent".into(), |pods| format!("a pod of {pods}"));
        return Err(ErrorKind::NotFound
            .because(format!("no online device that matches {selector} has {what}")));
    }
    Ok(Logs { remote, pods, mode: (source == LogSource::Previous).then_some(Mode::Previous), kept })
}

impl Remote {
    /// The server can't hold a reader to a scope's labels, so kept logs are for admins.
    async fn keeps_logs(&self, pods: Option<&Pods>) -> OpResult<bool> {
        let Some(pods) = pods.filter(|_| self.bucket.grant.is_none()) else { return Ok(false) };
        let plan = self.bucket.plan().await?;
        for version in plan.entry(&pods.deployment).iter().flat_map(|entry| entry.versions()) {
            if self.bucket.spec(&version.spec).await?.is_some_and(|spec| spec.keep_logs.is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn printed(Line { time, text, dropped }: &Line, query: &LogQuery) -> Vec<u8> {
    let stamp = if query.timestamps { clock::rfc3339_millis(*time) + " " } else { String::new() };
    let note = match dropped {
        0 => String::new(),
        1 => "fleet-agent: 1 line was dropped here, past the rate of keep_logs".into(),
        _ => format!("fleet-agent: {dropped} lines were dropped here, past the rate of keep_logs"),
    };
    [stamp.as_bytes(), note.as_bytes(), text, b"\n"].concat()
}

impl Logs {
    pub(crate) fn device_count(&self) -> usize {
        self.remote.ids.len()
    }

    /// Whether some device has more than one of the pods.
    pub(crate) fn has_several_pods(&self) -> bool {
        let devices = || self.remote.watch.view.devices();
        self.pods.as_ref().is_some_and(|pods| devices().any(|one| pod_count(one, pods) > 1))
    }

    async fn read_one(
        &self,
        id: &DeviceId,
        query: &LogQuery,
        output: &Pieces,
    ) -> anyhow::Result<()> {
        let command = Command::Logs(self.pods.clone(), query.clone());
        self.remote.stream(id, (command, self.mode), None, output).await.map(drop)
    }

    /// No device can record this reading, so it is recorded here.
    async fn read_kept(&self, query: &LogQuery, output: &Pieces) -> OpResult<()> {
        let Some(pods) = self.pods.as_ref().filter(|_| !self.kept.is_empty()) else {
            return Ok(());
        };
        let entry = AuditEntry::new("logs", &format!("{pods}, as kept")).on(&self.kept);
        audit::record(
            &self.remote.bucket,
            [AuditEntry { deployment: pods.deployment.to_string(), ..entry }],
        )
        .await;
        let mut has_any = !self.remote.ids.is_empty();
        for id in &self.kept {
            let kept = kept_logs::read(self.remote.bucket.target(), id, pods).await?;
            let since = query
                .since_s
                .zip(kept.now)
                .and_then(|(ago, now)| now.checked_sub(Duration::from_secs(ago.into())));
            for (pod, lines) in &kept.pods {
                has_any = true;
                let from = query.tail.map_or(0, |tail| lines.len().saturating_sub(tail as usize));
                let wanted = lines[from..].iter().filter(|line| Some(line.time) >= since);
                let data = Blob(wanted.flat_map(|line| printed(line, query)).collect());
                if output
                    .send((id.clone(), Piece { pod: pod.clone(), stderr: false, data }))
                    .await
                    .is_err()
                {
                    return Ok(());
                }
            }
        }
        let devices = crate::sys::text::counted(&self.kept, "device");
        has_any.then_some(()).ok_or_else(|| {
            ErrorKind::NotFound
                .because(format!("the server keeps no line of {pods} from {devices}; that takes keep_logs in the manifest"))
        })
    }

    /// Reads from a few devices at a time, and tells of failures at the end.
    pub(crate) async fn read(&self, query: &LogQuery, output: &Pieces) -> OpResult<()> {
        self.read_kept(query, output).await?;
        self.remote.each(|id| self.read_one(id, query, output)).await.check()
    }

    /// Reads from every device at once, tells of each failure as it happens, and gives their number.
    pub(crate) async fn follow(
        &self,
        query: &LogQuery,
        output: &Pieces,
        failed: impl Fn(OpError),
    ) -> usize {
        let kept = self.read_kept(query, output).await.map_err(&failed);
        let follow =
            async |id| self.read_one(id, query, output).await.map_err(|error| failed(error.into()));
        let outcomes = join_all(self.remote.ids.iter().map(follow)).await;
        outcomes.iter().chain([&kept]).filter(|outcome| outcome.is_err()).count()
    }
}
