//! Finding the devices that a command is for. One that is offline is never sent anything.

use super::{devices, output};
use crate::control::Target;
use crate::control::bucket::Bucket;
use crate::control::view::{Device, Liveness};
use crate::control::watch::FleetWatch;
use crate::protocol::command::Pods;
use crate::protocol::names::DeviceId;
use crate::protocol::selector::Selector;
use anyhow::{Error, Result, bail, ensure};
use futures_util::{FutureExt, StreamExt, stream};

/// Devices that are asked at once.
const AT_ONCE: usize = 64;

pub struct Remote {
    pub bucket: Bucket,
    pub watch: FleetWatch,
    /// All online.
    pub ids: Vec<DeviceId>,
}

/// `ID [PODS]`, or the two as one word with a slash between, as `observe` names a pod.
pub fn place(words: &[String]) -> Result<(DeviceId, Option<Pods>)> {
    let joined = words.join("/");
    let (id, pods) = joined.split_once('/').map_or((&*joined, None), |(id, pods)| (id, Some(pods)));
    Ok((id.parse().map_err(Error::msg)?, pods.map(str::parse).transpose().map_err(Error::msg)?))
}

impl Remote {
    pub async fn one(target: &Target, id: &DeviceId) -> Result<Self> {
        let (watch, bucket) =
            tokio::try_join!(FleetWatch::load(target, Some(id)), Bucket::open(target))?;
        bucket.require_writer()?;
        let Some(device) = watch.view.device(id) else {
            return Err(devices::unknown(target, id).await);
        };
        match device.liveness(watch.now()) {
            Liveness::Online => Ok(Self { bucket, watch, ids: vec![id.clone()] }),
            other => bail!(
                "{id} is {}, last heard {} ago; nothing was sent",
                other.as_str(),
                output::age(device.last_seen, watch.now())
            ),
        }
    }

    /// Those that `selector` picks and that are `wanted`.
    pub async fn many(
        target: &Target,
        selector: &Selector,
        wanted: impl Fn(&Device) -> bool,
    ) -> Result<Self> {
        let (watch, bucket) =
            tokio::try_join!(FleetWatch::load(target, None), Bucket::open(target))?;
        bucket.require_writer()?;
        let selected: Vec<_> =
            watch.view.devices().filter(|device| selector.matches(&device.info.labels)).collect();
        ensure!(!selected.is_empty(), "no device matches {selector}");
        let (online, offline): (Vec<_>, _) = selected
            .into_iter()
            .filter(|device| wanted(device))
            .partition(|device| device.liveness(watch.now()) == Liveness::Online);
        let [ids, offline] = [online, offline].map(|devices| {
            devices.iter().map(|device| device.info.device_id.clone()).collect::<Vec<_>>()
        });
        if !offline.is_empty() {
            output::note(format_args!(
                "note: nothing was sent to those offline: {}",
                output::devices(&offline)
            ));
        }
        Ok(Self { bucket, watch, ids })
    }

    /// Asks each device, a few at a time. Gives the answers in order, and a failure for all the rest.
    pub async fn each<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        ask: impl Fn(&'a DeviceId) -> F,
    ) -> (Vec<(&'a DeviceId, T)>, Result<()>) {
        let asked = stream::iter(&self.ids)
            .map(|id| ask(id).map(move |outcome| (id, outcome)))
            .buffer_unordered(AT_ONCE);
        let (mut answers, mut failures) = (Vec::new(), Vec::new());
        for (id, outcome) in asked.collect::<Vec<_>>().await {
            outcome.map_or_else(|error| failures.push(error), |answer| answers.push((id, answer)));
        }
        answers.sort_by_key(|(id, _)| *id);
        (answers, all_of(failures))
    }
}

/// One error with a line for each, if there are any.
pub fn all_of(mut failures: Vec<Error>) -> Result<()> {
    const SHOWN: usize = 20;
    if failures.len() <= 1 {
        return failures.pop().map_or(Ok(()), Err);
    }
    let lines = failures.iter().take(SHOWN).map(|error| format!("{error:#}"));
    let rest = (failures.len() > SHOWN).then(|| format!("and {} more", failures.len() - SHOWN));
    bail!("{}", lines.chain(rest).collect::<Vec<_>>().join("\n"))
}
