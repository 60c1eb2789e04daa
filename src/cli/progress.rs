//! `--wait`: follows devices until each has done what the plan says, or failed to.

use super::outage::Outage;
use super::output;
use super::rollout::drive;
use crate::control::census::Census;
use crate::control::outlook::{self, Outlook, Phase};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::sys::signals::Signals;
use crate::sys::text;
use anyhow::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;
use tokio::time::Instant;

/// On top of the probation, unless a timeout is given.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(15);
/// How long a device may keep retrying before that counts as a failure.
const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Counts change all the time in a large fleet, and a log needs only some of them.
const PRINT_EVERY: Duration = Duration::from_secs(1);
const MAX_REASONS: usize = 20;

#[derive(Debug, clap::Args)]
#[group(id = "waiting")]
pub struct Args {
    /// Wait until every online device has done it, and fail with the reasons of those that can't
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long [default: the probation and 15m, and for a rollout never]
    #[arg(long, value_name = "DURATION", value_parser = text::duration)]
    timeout: Option<Duration>,
}

impl Args {
    pub fn until(timeout: Option<Duration>) -> Self {
        Self { wait: true, timeout }
    }

    /// Drives those of `names` that have a rollout under way, and waits for the others if asked to.
    pub async fn see_through(
        &self,
        census: &mut Census,
        names: Vec<DeploymentName>,
        probation: Duration,
    ) -> Result<()> {
        let (rolling, others) = drive::divide(census, names);
        drive::run(census, &rolling, true, self.timeout).await?;
        self.run(census, &others, probation).await
    }

    pub async fn run(
        &self,
        census: &mut Census,
        names: &[DeploymentName],
        probation: Duration,
    ) -> Result<()> {
        if !self.wait && self.timeout.is_none() {
            return Ok(());
        }
        let timeout =
            self.timeout.unwrap_or(probation + DEFAULT_TIMEOUT).min(Duration::from_hours(24 * 365));
        let (deadline, mut outage) = (Instant::now() + timeout, Outage::default());
        // Once a rollout has caught them, signals no longer end the process by themselves.
        let mut signals = Signals::catch()?;
        let mut followed: Vec<Followed> = names.iter().map(Followed::new).collect();
        loop {
            let began = Instant::now();
            // While we are cut off, silence says nothing about the devices.
            if !outage.is_on() {
                followed.iter_mut().try_for_each(|one| one.look(census))?;
            }
            if followed.iter().all(Followed::is_settled) || Instant::now() >= deadline {
                return conclude(&followed, census);
            }
            // A look at a large fleet takes long, and must leave most of the time for listening.
            let pause = LOOK_EVERY.max(began.elapsed() * 5);
            tokio::select! {
                () = census.watch.follow_for(pause, |update| drop(outage.filter(update))) => {}
                _ = signals.next() => bail!("stopped waiting; devices carry on"),
            }
        }
    }
}

struct Followed<'a> {
    name: &'a DeploymentName,
    outlooks: BTreeMap<DeviceId, Outlook>,
    seen_online: BTreeSet<DeviceId>,
    struggling_since: BTreeMap<DeviceId, Instant>,
    printed: Option<(String, Instant)>,
}

/// `2 running, 1 pulling`.
pub fn tally<'a>(outlooks: impl IntoIterator<Item = &'a Outlook>) -> String {
    let mut counts = BTreeMap::new();
    for outlook in outlooks {
        *counts.entry((std::cmp::Reverse(outlook.phase), &outlook.state)).or_insert(0) += 1;
    }
    counts
        .iter()
        .map(|((_, state), count)| format!("{count} {state}"))
        .collect::<Vec<_>>()
        .join(", ")
}

impl<'a> Followed<'a> {
    fn new(name: &'a DeploymentName) -> Self {
        let (outlooks, seen_online, struggling_since) = Default::default();
        Self { name, outlooks, seen_online, struggling_since, printed: None }
    }

    fn look(&mut self, census: &Census) -> Result<()> {
        self.outlooks = outlook::survey(census, self.name)
            .map(|(member, outlook)| (member.id().clone(), outlook))
            .collect();
        for (id, outlook) in &mut self.outlooks {
            if outlook.phase != Phase::Offline {
                self.seen_online.insert(id.clone());
            } else if self.seen_online.contains(id) && outlook.state == "offline" {
                (outlook.phase, outlook.reason) =
                    (Phase::Failed, Some("it went silent meanwhile".into()));
            }
            if outlook.phase != Phase::Struggling {
                self.struggling_since.remove(id);
            } else if self.struggling_since.entry(id.clone()).or_insert_with(Instant::now).elapsed()
                > PATIENCE
            {
                outlook.phase = Phase::Failed;
            }
        }
        let line = Some(tally(self.outlooks.values()))
            .filter(|line| !line.is_empty())
            .unwrap_or("on no device".into());
        let due = |(shown, at): &(String, Instant)| {
            *shown != line && (at.elapsed() > PRINT_EVERY || self.is_settled())
        };
        if self.printed.as_ref().is_none_or(due) {
            output::print(format_args!("{}: {line}", self.name))?;
            self.printed = Some((line, Instant::now()));
        }
        Ok(())
    }

    fn is_settled(&self) -> bool {
        self.outlooks
            .values()
            .all(|outlook| !matches!(outlook.phase, Phase::Working | Phase::Struggling))
    }
}

/// A line for each reason, with its devices.
pub fn reasons<'a>(
    what: &dyn Display,
    outlooks: impl Iterator<Item = (&'a DeviceId, &'a Outlook)>,
) -> Vec<String> {
    let mut by_reason: BTreeMap<String, Vec<&DeviceId>> = BTreeMap::new();
    for (id, Outlook { phase, state, reason, .. }) in outlooks {
        let state = if *phase == Phase::Failed {
            state.clone()
        } else {
            format!("still {state} when time ran out")
        };
        by_reason
            .entry(reason.as_ref().map(|reason| format!("{state}: {reason}")).unwrap_or(state))
            .or_default()
            .push(id);
    }
    let lines = by_reason.iter().map(|(reason, ids)| {
        format!("{what} on {}: {}", output::devices(ids), text::escape(reason))
    });
    let rest =
        (by_reason.len() > MAX_REASONS).then(|| "`fleetctl get events` shows the rest".into());
    lines.take(MAX_REASONS).chain(rest).collect()
}

fn conclude(followed: &[Followed<'_>], census: &Census) -> Result<()> {
    let mut failures = Vec::new();
    for Followed { name, outlooks, .. } in followed {
        let ids = |phase| {
            outlooks
                .iter()
                .filter(|(_, outlook)| outlook.phase == phase)
                .map(|(id, _)| id)
                .collect::<Vec<_>>()
        };
        let offline = ids(Phase::Offline);
        if !offline.is_empty() {
            output::note(format_args!(
                "note: {name} reaches {} when back online",
                output::devices(&offline)
            ));
        }
        let deferred: Vec<_> =
            ids(Phase::Held).into_iter().filter(|id| outlooks[*id].state == "deferred").collect();
        if !deferred.is_empty() {
            output::note(format_args!(
                "note: {name} waits for the update window on {}",
                output::devices(&deferred)
            ));
        }
        if census.plan.entry(name).is_some() && offline.len() == outlooks.len() {
            failures.push(format!("{name} runs nowhere yet: it selects no online device"));
        }
        let unfinished = outlooks.iter().filter(|(_, outlook)| {
            !matches!(outlook.phase, Phase::Done | Phase::Held | Phase::Offline)
        });
        failures.extend(reasons(name, unfinished));
    }
    if !failures.is_empty() {
        bail!("{}", failures.join("\n"));
    }
    Ok(())
}
