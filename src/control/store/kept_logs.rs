//! The stream of the logs that devices send for deployments with `keep_logs`.

use super::connection::Connection;
use super::stream_reader::{StreamEntry, StreamReader, Update};
use super::streams;
use super::target::Target;
use crate::control::error::StoreError;
use crate::control::error::code::STREAM_NOT_FOUND;
use crate::protocol::command::Pods;
use crate::protocol::names::DeviceId;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) async fn make_stream(target: &Target) -> Result<(), StoreError> {
    Connection::connect(target)
        .await?
        .create_stream(&streams::logs(&target.fleet, target.replicas))
        .await
}

#[derive(Debug, PartialEq)]
pub(crate) struct Line {
    /// By the device's clock.
    pub time: SystemTime,
    pub text: Vec<u8>,
    /// It is no line of the container's, but stands for this many that were dropped.
    pub dropped: u64,
}

/// One device's lines.
#[derive(Default)]
pub(crate) struct Kept {
    /// By `CONTAINER/REPLICA`.
    pub pods: BTreeMap<String, Vec<Line>>,
    /// By the server's clock.
    pub now: Option<SystemTime>,
    /// The highest number so far of each pod's each series.
    reached: BTreeMap<(String, u64), u64>,
}

fn number(word: Option<&[u8]>) -> Option<u64> {
    str::from_utf8(word?).ok()?.parse().ok()
}

impl Kept {
    /// Stops at whatever no agent would have sent.
    fn take(&mut self, body: &[u8], wanted: &Pods) -> Option<()> {
        let mut lines = body.strip_suffix(b"\n")?.split(|byte| *byte == b'\n');
        let (pod, series) =
            str::from_utf8(lines.next()?).ok()?.strip_prefix("1 ")?.split_once(' ')?;
        let Pods { deployment, container, replica } = pod.parse().ok()?;
        let (container, replica) = container
            .zip(replica)
            .filter(|(name, at)| deployment == wanted.deployment && wanted.covers(name, *at))?;
        let (pod, series) = (format!("{container}/{replica}"), series.parse().ok()?);
        let kept = self.pods.entry(pod.clone()).or_default();
        for line in lines {
            let mut words = line.splitn(3, |byte| *byte == b' ');
            let (count, millis, text) =
                (number(words.next())?, number(words.next())?, words.next());
            let time = UNIX_EPOCH.checked_add(Duration::from_millis(millis))?;
            // What came before the first that is stored has expired, and was not dropped.
            let reached =
                self.reached.entry((pod.clone(), series)).or_insert(count.checked_sub(1)?);
            let Some(skipped) = count.checked_sub(*reached).and_then(|ahead| ahead.checked_sub(1))
            else {
                continue;
            };
            *reached = count;
            match (skipped + u64::from(text.is_none()), kept.last_mut()) {
                (0, _) => {}
                (dropped, Some(last)) if last.dropped > 0 => {
                    last.dropped = last.dropped.saturating_add(dropped)
                }
                (dropped, _) => kept.push(Line { time, text: Vec::new(), dropped }),
            }
            kept.extend(text.map(|text| Line { time, text: text.into(), dropped: 0 }));
        }
        Some(())
    }
}

pub(crate) async fn read(
    target: &Target,
    device: &DeviceId,
    wanted: &Pods,
) -> Result<Kept, StoreError> {
    let (mut reader, mut kept) = (StreamReader::of_logs(target, device), Kept::default());
    loop {
        match reader.next().await {
            Update::Item(StreamEntry::Message(message)) => drop(kept.take(&message.body, wanted)),
            Update::Item(StreamEntry::Now(now)) => kept.now = Some(now),
            Update::Item(_) => {}
            Update::Lost(error) if !error.is_api(STREAM_NOT_FOUND) => return Err(error),
            Update::Lost(_) | Update::CaughtUp => return Ok(kept),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_came_twice_count_once_and_gaps_are_counted() {
        let mut kept = Kept::default();
        for body in [
            "1 shop/web/0 7\n41 0 a\n42 0 b\n",
            "1 shop/web/0 7\n42 0 b\n43 0 \n50 0\n",
            "1 other/web/0 7\n51 0 not this\n",
            "1 shop/web/0 7\n60 0 c\n",
            "1 shop/web/0 9\n1 0 d\nnonsense\n2 0 e\n",
            "1 shop/web/0 8\n0 0 f\n",
        ] {
            kept.take(body.as_bytes(), &"shop".parse().unwrap());
        }
        let shown = kept.pods["web/0"]
            .iter()
            .map(|line| (str::from_utf8(&line.text).unwrap(), line.dropped));
        assert_eq!(
            Vec::from_iter(shown),
            [("a", 0), ("b", 0), ("", 0), ("", 16), ("c", 0), ("d", 0)]
        );
    }
}
