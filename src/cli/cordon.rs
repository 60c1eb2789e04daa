//! `fleetctl drain`, `pause`, `uncordon` and `reboot`.

use super::confirm::Consent;
use super::remote::Remote;
use super::{devices, output};
use crate::control::census::Census;
use crate::control::goal::{DeviceGoal, Goal};
use crate::control::view::Liveness;
use crate::control::{Target, command, records};
use crate::protocol::command::Command;
use crate::protocol::names::DeviceId;
use crate::protocol::record::Setting;
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Context, Result, ensure};
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_name = "ID", required_unless_present = "selector")]
    ids: Vec<DeviceId>,
    /// Every device that has these labels now
    #[arg(short = 'l', long, conflicts_with = "ids")]
    selector: Option<Selector>,
    /// How long to wait for those that are online; 0 doesn't
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = text::duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Drain,
    Pause,
    Uncordon,
}

impl Verb {
    /// Tells devices, and waits for those that are online. Gives the others.
    pub async fn apply(
        self,
        census: &mut Census,
        ids: &[DeviceId],
        timeout: Duration,
    ) -> Result<Vec<DeviceId>> {
        let (settings, goal): (&[_], _) = match self {
            Self::Drain => (&[Setting::Drained(true)], DeviceGoal::Drained),
            Self::Pause => (&[Setting::Paused(true)], DeviceGoal::Paused),
            Self::Uncordon => {
                (&[Setting::Drained(false), Setting::Paused(false)], DeviceGoal::Uncordoned)
            }
        };
        records::edit_all(&census.bucket, ids, settings).await?;
        let (online, away) = ids.iter().cloned().partition(|id| {
            census.find(id).is_some_and(|member| member.liveness == Liveness::Online)
        });
        if !timeout.is_zero() {
            Goal::Devices(online, goal)
                .wait(census, timeout)
                .await
                .context("the order stands, but not every device has carried it out")?;
        }
        Ok(away)
    }
}

pub async fn run(target: &Target, verb: Verb, args: Args) -> Result<()> {
    let mut census = Census::take(target).await?;
    if let Some(id) = args.ids.iter().find(|id| census.find(id).is_none() && verb != Verb::Uncordon)
    {
        return Err(devices::unknown(target, id).await);
    }
    let mut ids = args.ids;
    if let Some(selector) = &args.selector {
        ids.extend(
            census
                .members()
                .filter(|member| selector.matches(&member.labels))
                .map(|member| member.id().clone()),
        );
        ensure!(!ids.is_empty(), "no device matches {selector}");
        let loss = (verb == Verb::Drain)
            .then(|| format!("This stops every container on {}.", output::devices(&ids)));
        args.consent.require(loss.as_slice())?;
    }
    let away = verb.apply(&mut census, &ids, args.timeout).await?;
    if !away.is_empty() {
        output::note(format_args!(
            "note: this reaches {} when back online",
            output::devices(&away)
        ));
    }
    let done = match verb {
        Verb::Drain => "drained",
        Verb::Pause => "paused",
        Verb::Uncordon => "uncordoned",
    };
    output::print(format_args!("{done} {}", output::devices(&ids)))
}

pub async fn reboot(target: &Target, id: &DeviceId) -> Result<()> {
    command::lines(&Remote::one(target, id).await?.bucket, id, Command::Reboot).await?;
    output::print(format_args!("{id} is rebooting"))
}
