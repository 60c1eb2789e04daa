//! `fleetctl rollout`.

mod display;
pub mod drive;
mod flags;
mod history;

pub use flags::Flags;

use super::confirm::Consent;
use super::output::{self, Format};
use super::{apply, deployments, progress};
use crate::control::census::Census;
use crate::control::outlook::Phase;
use crate::control::rollout::{Follower, Manner, Report, Step, Subject, lease};
use crate::control::{Target, deploy, history as revisions};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::{Plan, Side};
use crate::protocol::rollout::{Course, State};
use crate::sys::text;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use std::time::Duration;

pub const NO_DRIVER: &str = "no driver";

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
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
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
        wait: progress::Args,
        #[command(flatten)]
        consent: Consent,
    },
    /// List the latest versions, and what came of each
    History(history::Args),
    /// Make every container of a deployment anew, through its waves
    Restart {
        #[arg(value_parser = deployments::name)]
        name: DeploymentName,
        /// Don't wait for devices' update windows
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        wait: progress::Args,
        #[command(flatten)]
        rollout: Flags,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub struct Which {
    /// A deployment
    #[arg(value_parser = deployments::name)]
    name: Option<DeploymentName>,
    /// The latest upgrade of the agent
    #[arg(long)]
    agent: bool,
}

impl Which {
    async fn load(self, target: &Target) -> Result<(Census, Subject)> {
        let Some(name) = self.name else {
            let mut census = Census::take(target).await?;
            Subject::Agent.reload(&mut census).await?;
            ensure!(
                !census.upgrades.orders.is_empty(),
                "fleet {} has had no upgrade; `fleetctl upgrade` sends one",
                target.fleet
            );
            return Ok((census, Subject::Agent));
        };
        Ok((deployments::census_with(target, &name).await?, Subject::Deployment(name)))
    }
}

pub async fn run(target: &Target, command: Command) -> Result<()> {
    match command {
        Command::Status { which, watch, timeout, output } => {
            let (mut census, subject) = which.load(target).await?;
            status(&mut census, subject, if watch { timeout } else { Some(Duration::ZERO) }, output)
                .await
        }
        Command::Pause(which) => {
            let (mut census, subject) = which.load(target).await?;
            if subject.course(&census).is_none_or(|course| course.state != State::Paused) {
                step(&mut census, &subject, Step::Pause).await?;
            }
            output::print(format_args!(
                "rollout of {subject} paused; `fleetctl rollout resume {}` goes on",
                drive::argument(&subject)
            ))
        }
        Command::Resume { which, max_failures, now, timeout } => {
            let (mut census, subject) = which.load(target).await?;
            step(&mut census, &subject, Step::Resume { max_failures, now }).await?;
            if !subject.course(&census).is_some_and(Course::is_under_way) {
                return output::print(format_args!("{subject} released to every device"));
            }
            drive::run(&mut census, &[subject], true, timeout).await
        }
        Command::Undo { which, to_revision, wait, consent } => {
            let (mut census, subject) = which.load(target).await?;
            match &subject {
                Subject::Deployment(name)
                    if to_revision.is_some() || subject.course(&census).is_none() =>
                {
                    go_back(&mut census, name, to_revision, consent, &wait).await
                }
                _ => {
                    step(&mut census, &subject, Step::Undo).await?;
                    output::print(format_args!(
                        "rollout of {subject} halted; {}",
                        drive::aftermath(&mut census, &subject).await
                    ))?;
                    let Subject::Deployment(name) = subject else { return Ok(()) };
                    wait.run(&mut census, &[name], Duration::ZERO).await
                }
            }
        }
        Command::History(args) => history::run(target, args).await,
        Command::Restart { name, now, wait, rollout } => {
            let (manner, mut census) = (
                Manner { now, ..rollout.manner()? },
                deployments::census_with(target, &name).await?,
            );
            deployments::note_lost_history(
                deploy::restart(&mut census, std::slice::from_ref(&name), &manner).await?,
            );
            output::print(format_args!("deployment {name} restarted"))?;
            let probation = probation(&census, &name).await?;
            wait.see_through(&mut census, vec![name], probation).await
        }
    }
}

async fn probation(census: &Census, name: &DeploymentName) -> Result<Duration> {
    Ok(deploy::current(census, name).await?.map(|one| one.spec.probation()).unwrap_or_default())
}

async fn step(census: &mut Census, subject: &Subject, step: Step) -> Result<()> {
    let (id, state) = subject
        .course(census)
        .map(|course| (course.id, course.state))
        .with_context(|| format!("no rollout of {subject} is under way"))?;
    if subject.step(census, id, &step).await? {
        return Ok(());
    }
    match state {
        State::Halted => {
            bail!("the rollout of {subject} is halted; send a version again to start another")
        }
        State::Done | State::Staged => bail!("the rollout of {subject} is {}", state.as_str()),
        _ => bail!(
            "someone else has just changed the rollout of {subject}; see `fleetctl rollout status {}`",
            drive::argument(subject)
        ),
    }
}

/// A rollback is urgent, so it waits for no wave and no window.
async fn go_back(
    census: &mut Census,
    name: &DeploymentName,
    number: Option<u32>,
    consent: Consent,
    wait: &progress::Args,
) -> Result<()> {
    let current =
        census.plan.entry(name).with_context(|| format!("the plan has no deployment {name}"))?;
    let history = revisions::read(&census.bucket, name).await?;
    if number.is_none() {
        let further = format!(
            "to go back further, see `fleetctl rollout history {name}` and pass --to-revision"
        );
        ensure!(
            history.last_halt(current).is_none(),
            "the last rollout of {name} was halted, and so is undone already; {further}"
        );
        ensure!(
            !history.changed_only_secrets(current),
            "the last change to {name} was a secret, which only `fleetctl secret set` takes back; {further}"
        );
    }
    let revision = match number {
        Some(number) => history.revisions.iter().find(|one| one.number == number),
        None => history.before(current),
    };
    let revision = revision.with_context(|| {
        format!("{name} has no such version to go back to; see `fleetctl rollout history {name}`")
    })?;
    let old = deploy::version(census, name, &revision.entry).await?;
    let mut old = old.with_context(|| {
        format!("the spec of revision {} is gone from the server", revision.number)
    })?;
    old.policy = current.policy.clone();
    for secret in old.spec.secrets() {
        ensure!(
            crate::control::secrets::exists(&census.bucket, &census.plan, secret).await?,
            "revision {} uses the secret {secret}, which is gone; set it first",
            revision.number
        );
    }
    let manner =
        Manner { waves: Some(Vec::new()), supersede: true, now: true, ..Manner::default() };
    let preview = deploy::preview(census, old).await?;
    apply::enact(
        census,
        vec![preview],
        &manner,
        &format!("undo to {}", revision.number),
        consent,
        wait,
    )
    .await
}

async fn status(
    census: &mut Census,
    subject: Subject,
    timeout: Option<Duration>,
    format: Format,
) -> Result<()> {
    let halt = match &subject {
        Subject::Deployment(name) => {
            let history = revisions::read(&census.bucket, name).await?;
            census.plan.entry(name).and_then(|entry| history.last_halt(entry)).map(String::from)
        }
        Subject::Agent => census.upgrades.orders.last().and_then(|order| order.halted.clone()),
    };
    if format == Format::Json {
        let report =
            Follower::new(census, &subject, false).await?.map(|follower| as_json(&follower.report));
        let state = if halt.is_some() { State::Halted } else { State::Done };
        let mut report = report.unwrap_or(json!({ "name": subject.to_string(), "state": state }));
        report["halt_reason"] = json!(halt);
        return output::json(&report);
    }
    match (&subject, halt) {
        (_, Some(reason)) => {
            bail!("the last rollout of {subject} was halted: {}", text::escape(&reason))
        }
        (Subject::Deployment(name), _)
            if subject.course(census).is_none_or(|course| course.state == State::Staged) =>
        {
            let probation = probation(census, name).await?;
            progress::Args::until(timeout).run(census, std::slice::from_ref(name), probation).await
        }
        _ => drive::run(census, &[subject], false, timeout).await,
    }
}

fn as_json(report: &Report) -> Value {
    let waves = report.waves.iter().map(|wave| {
        let devices = wave.devices.iter().map(|(id, outlook)| {
            let (passed, failed) = (outlook.phase == Phase::Done, outlook.phase == Phase::Failed);
            json!({ "device_id": id, "state": outlook.state, "passed": passed, "failed": failed, "reason": outlook.reason })
        });
        json!({ "wave": wave.wave, "begun": wave.has_begun, "devices": Value::from_iter(devices) })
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

/// `wave 1/3, no driver`, for a listing.
pub async fn brief(census: &Census, course: &Course) -> Result<String, crate::control::Error> {
    let wave = format!(
        "wave {}/{}",
        course.gates.last().map_or(0, |gate| gate.wave + 1),
        course.policy.waves.len()
    );
    Ok(match course.state {
        State::Staged | State::Done => course.state.as_str().into(),
        State::Running if lease::is_held(census, course.id).await? => wave,
        State::Running => format!("{wave}, {NO_DRIVER}"),
        state => format!("{wave}, {}", state.as_str()),
    })
}

/// For a dry run, whose `plan` is not the census's.
pub fn show_first_wave(census: &Census, plan: &Plan, name: &DeploymentName) -> Result<()> {
    let Some(entry) =
        plan.entry(name).filter(|entry| entry.course().is_some_and(Course::is_under_way))
    else {
        return Ok(());
    };
    let first: Vec<_> = census
        .members()
        .filter(|member| member.side(name, Some(entry)) == Side::Latest)
        .map(|member| member.id())
        .collect();
    output::print(format_args!("the first wave would be {}", output::devices(&first)))
}
