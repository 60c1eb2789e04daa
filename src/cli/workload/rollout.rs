//! `fleetctl rollout`.

use super::{apply, history};
use crate::cli::flags::rollout::RolloutFlags;
use crate::cli::flags::wait::WaitFlags;
use crate::cli::flags::words;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::failure::rollout_argument;
use crate::cli::ui::outcome;
use crate::cli::ui::output::{self, Format};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::rollout::{Status, Undone};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::rollout::report::RolloutReport;
use crate::control::rollout::subject::RolloutSubject;
use crate::control::state::status::{DeploymentStatus, Phase};
use crate::control::store::target::{Rights, Target};
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::rollout::State;
use crate::sys::text;
use anyhow::{Result, bail};
use serde_json::{Value, json};
use std::time::Duration;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Follow the latest change to its end, and fail if that isn't reached
    Status {
        #[command(flatten)]
        which: Which,
        /// With false, show how it stands and stop
        #[arg(short, long, default_value_t = true, num_args = 0..=1, require_equals = true, default_missing_value = "true", action = clap::ArgAction::Set)]
        watch: bool,
        /// Stop following after this long
        #[arg(long, value_name = "DURATION", value_parser = text::duration)]
        timeout: Option<Duration>,
        /// With json, show how it stands and stop
        #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = output::no_listing())]
        output: Format,
    },
    /// Begin no further wave. A driver that is still running halts on failures as before
    Pause(Which),
    /// Drive a rollout that is paused or staged, or whose driver has gone
    Resume {
        #[command(flatten)]
        which: Which,
        /// Tolerate this many failures from now on
        #[arg(long, value_name = "N")]
        max_failures: Option<u32>,
        /// Don't wait for devices' update windows
        #[arg(long, conflicts_with = "agent")]
        now: bool,
        /// Stop driving after this long
        #[arg(long, value_name = "DURATION", value_parser = text::duration)]
        timeout: Option<Duration>,
    },
    /// Halt the rollout, or if there is none, put the version before back on every device at once
    Undo {
        #[command(flatten)]
        which: Which,
        /// One that `rollout history` lists
        #[arg(long, value_name = "N", conflicts_with = "agent")]
        to_revision: Option<u32>,
        #[command(flatten)]
        wait: WaitFlags,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the latest versions, and what came of each
    History {
        #[command(flatten)]
        which: Which,
        /// Print this one's manifest
        #[arg(long, value_name = "N", conflicts_with = "agent")]
        revision: Option<u32>,
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Make every container of a deployment anew, through its waves
    Restart {
        #[arg(value_parser = words::deployment)]
        name: DeploymentName,
        /// Don't wait for devices' update windows
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        wait: WaitFlags,
        #[command(flatten)]
        rollout: RolloutFlags,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub struct Which {
    /// A deployment
    #[arg(value_parser = words::deployment)]
    name: Option<DeploymentName>,
    /// The latest upgrade of the agent
    #[arg(long)]
    agent: bool,
}

impl Which {
    fn subject(self) -> RolloutSubject {
        self.name.map_or(RolloutSubject::Agent, RolloutSubject::Deployment)
    }
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<()> {
    let terminal = &mut Terminal::default();
    match command {
        Command::Status { which, watch, timeout, output } => {
            let timeout = if watch { timeout } else { Some(Duration::ZERO) };
            status(target, &which.subject(), timeout, output).await
        }
        Command::Pause(which) => {
            let subject = which.subject();
            ops::rollout::pause(target, &subject, terminal).await?;
            let argument = rollout_argument(subject.deployment());
            output::print(format_args!(
                "rollout of {subject} paused; `fleetctl rollout resume {argument}` goes on"
            ))
        }
        Command::Resume { which, max_failures, now, timeout } => {
            let subject = which.subject();
            match ops::rollout::resume(target, &subject, max_failures, now, terminal).await? {
                Some(pending) => {
                    outcome::conclude(ops::wait::drive(pending, timeout, terminal).await?)
                }
                None => output::print(format_args!("{subject} released to every device")),
            }
        }
        Command::Undo { which, to_revision, wait, consent } => {
            let subject = which.subject();
            let terminal = &mut Terminal::new(consent);
            match ops::rollout::undo(target, &subject, to_revision, terminal).await? {
                Undone::WentBack(applied) => apply::finish(applied, &wait, terminal).await,
                Undone::Halted(aftermath, pending) => {
                    output::print(format_args!(
                        "rollout of {subject} halted; {}",
                        outcome::aftermath(&aftermath)
                    ))?;
                    wait.finish(pending, terminal).await
                }
            }
        }
        Command::History { which, revision, output } => match which.name {
            Some(name) => history::versions(target, &name, revision, output).await,
            None => history::upgrades(target, output).await,
        },
        // Waves are in the plan, and the refusal of those says so.
        Command::Restart { name, rollout, .. }
            if matches!(target.rights(), Rights::Support(_))
                && rollout.options()?.policy(&Default::default()).waves.is_empty() =>
        {
            let done =
                |id: &DeviceId| output::print(format_args!("deployment {name} restarted on {id}"));
            Ok(ops::remote::recreate_in_turn(target, &name, done, terminal).await?)
        }
        Command::Restart { name, now, wait, rollout } => {
            let options = RolloutOptions { now, ..rollout.options()? };
            let pending = ops::deploy::restart(target, &name, &options, terminal).await?;
            output::print(format_args!("deployment {name} restarted"))?;
            wait.finish(pending, terminal).await
        }
    }
}

async fn status(
    target: &Target,
    subject: &RolloutSubject,
    timeout: Option<Duration>,
    format: Format,
) -> Result<()> {
    let terminal = &mut Terminal::default();
    let Status { halt_reason, report, pending } =
        ops::rollout::status(target, subject, terminal).await?;
    if format == Format::Json {
        let state = if halt_reason.is_some() { State::Halted } else { State::Done };
        let mut object =
            report.as_ref().map_or(json!({ "name": subject.to_string(), "state": state }), as_json);
        object["halt_reason"] = json!(halt_reason);
        return output::json(&object);
    } else if let Some(reason) = halt_reason {
        bail!("the last rollout of {subject} was halted: {}", text::escape(&reason));
    }
    outcome::conclude(ops::wait::settle(pending, timeout, terminal).await?)
}

fn as_json(report: &RolloutReport) -> Value {
    let device = |(id, status): &(DeviceId, DeploymentStatus)| {
        json!({
            "device_id": id,
            "state": status.state.to_string(),
            "passed": status.phase == Phase::Done,
            "failed": status.phase == Phase::Failed,
            "reason": status.reason,
        })
    };
    let waves = report.waves.iter().map(|wave| {
        let devices = Value::from_iter(wave.devices.iter().map(device));
        json!({ "wave": wave.wave, "begun": wave.has_begun, "devices": devices })
    });
    json!({
        "name": report.subject.to_string(),
        "id": report.id,
        "state": report.state,
        "driven": report.is_driven,
        "max_failures": report.max_failures,
        "waves": Value::from_iter(waves),
        "unreached": report.unreached,
    })
}
