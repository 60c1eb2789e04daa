//! Drives or watches rollouts for a command, and says how each ended.

use super::display::Display;
use crate::cli::{output, progress};
use crate::control::census::Census;
use crate::control::outlook::{self, Phase};
use crate::control::rollout::{self, Ending, Follower, Report, Subject, lease};
use crate::protocol::names::DeploymentName;
use crate::protocol::rollout::State;
use crate::sys::signals::Signals;
use anyhow::{Result, bail};
use std::time::Duration;
use tokio::time::Instant;

/// How long a halt waits to see devices back on the stable version.
const RETURN_WAIT: Duration = Duration::from_secs(30);

/// How a `rollout` command names it.
pub fn argument(subject: &Subject) -> &str {
    match subject {
        Subject::Deployment(name) => name.as_str(),
        Subject::Agent => "--agent",
    }
}

/// Those of `names` that have a rollout under way, and the others.
pub fn divide(census: &Census, names: Vec<DeploymentName>) -> (Vec<Subject>, Vec<DeploymentName>) {
    let is_rolling = |name: &DeploymentName| {
        census
            .plan
            .entry(name)
            .and_then(|entry| entry.course())
            .is_some_and(|course| course.is_under_way())
    };
    let (rolling, others): (Vec<_>, _) = names.into_iter().partition(is_rolling);
    (rolling.into_iter().map(Subject::Deployment).collect(), others)
}

/// Fails unless every rollout gets to its end. One who only watches stops when nobody drives.
pub async fn run(
    census: &mut Census,
    subjects: &[Subject],
    drives: bool,
    timeout: Option<Duration>,
) -> Result<()> {
    let mut followers = Vec::new();
    for subject in subjects {
        followers.extend(Follower::new(census, subject, drives).await?);
    }
    if followers.is_empty() {
        return Ok(());
    }
    let (mut display, mut signals, started, mut was_cut_off) =
        (Display::new(), Signals::catch()?, Instant::now(), false);
    let following = rollout::follow(census, &mut followers, |followers, outage| {
        match (outage, std::mem::replace(&mut was_cut_off, outage.is_some())) {
            (Some(error), false) => display.note(format_args!("note: {error}; trying again")),
            (None, true) => display.note("note: connected again"),
            _ => {}
        }
        followers
            .iter()
            .enumerate()
            .try_for_each(|(place, one)| display.show(place, &one.report, false))?;
        let is_moving =
            followers.iter().any(|one| one.report.ending.is_none() && one.report.is_driven);
        anyhow::Ok(is_moving && timeout.is_none_or(|timeout| started.elapsed() < timeout))
    });
    tokio::select! {
        followed = following => followed?,
        _ = signals.next() => {}
    }
    followers
        .iter()
        .enumerate()
        .try_for_each(|(place, one)| display.show(place, &one.report, true))?;
    drop(display);
    let mut failures = Vec::new();
    for Follower { report, .. } in &followers {
        if drives && report.ending.is_none() && !was_cut_off {
            // It would lapse by itself.
            let _ = lease::end(&census.bucket, report.id).await;
        }
        tokio::select! {
            lines = conclude(census, report, drives) => failures.extend(lines?),
            _ = signals.next() => bail!("interrupted"),
        }
    }
    if !failures.is_empty() {
        bail!("{}", failures.join("\n"));
    }
    Ok(())
}

/// Drives the deployment's rollout, if one is under way, and prints nothing.
pub async fn quietly(census: &mut Census, name: &DeploymentName, timeout: Duration) -> Result<()> {
    let Some(subject) = divide(census, vec![name.clone()]).0.pop() else { return Ok(()) };
    let (mut followers, started) =
        (Vec::from_iter(Follower::new(census, &subject, true).await?), Instant::now());
    rollout::follow(census, &mut followers, |_, _| anyhow::Ok(started.elapsed() < timeout)).await?;
    match followers.first().filter(|one| one.report.ending != Some(Ending::Done)) {
        Some(Follower { report, .. }) => {
            bail!("{}", conclude(census, report, true).await?.join("\n"))
        }
        None => Ok(()),
    }
}

/// Prints good news, and gives the bad.
async fn conclude(census: &mut Census, report: &Report, drives: bool) -> Result<Vec<String>> {
    let (subject, argument) = (&report.subject, argument(&report.subject));
    let mut lines = progress::reasons(
        subject,
        report.in_phase(Phase::Failed).map(|(id, outlook)| (id, outlook)),
    );
    let wave = format!(
        "wave {}/{}",
        report.waves.iter().filter(|wave| wave.has_begun).count(),
        report.waves.len()
    );
    lines.push(match (report.ending, report.state) {
        (Some(Ending::Done), _) => {
            lines.iter().for_each(|line| output::note(format_args!("warning: {line}")));
            let offline: Vec<_> = report.in_phase(Phase::Offline).map(|(id, _)| id).collect();
            if !offline.is_empty() {
                output::note(format_args!("note: {subject} reaches {} when back online or uncordoned", output::devices(&offline)));
            }
            output::print(format_args!("{subject} rolled out to {}", output::count(report.in_phase(Phase::Done).count(), "device")))?;
            return Ok(Vec::new());
        }
        (Some(Ending::Halted), _) => format!("the rollout of {subject} is halted in {wave}; {}", aftermath(census, subject).await),
        (Some(Ending::Taken), _) => format!("the rollout of {subject} was halted or replaced; see `fleetctl rollout history {argument}`"),
        (None, State::Staged) => format!("{subject} is staged; `fleetctl rollout resume {argument}` releases it"),
        (None, State::Running) if report.is_driven && !drives => format!("the rollout of {subject} is still in {wave}"),
        (None, State::Paused) => format!("the rollout of {subject} is paused in {wave}; `fleetctl rollout resume {argument}` goes on"),
        (None, _) => format!("the rollout of {subject} waits in {wave} with no driver; `fleetctl rollout resume {argument}` goes on"),
    });
    Ok(lines)
}

/// Waits a little for a halt to take effect, and says what it does.
pub async fn aftermath(census: &mut Census, subject: &Subject) -> String {
    let Subject::Deployment(name) = subject else {
        return "devices that took it go back to their previous agent".into();
    };
    let Some(spec) = census
        .plan
        .entry(name)
        .filter(|entry| entry.rollout.is_none())
        .map(|entry| entry.spec.short().to_owned())
    else {
        return "there is no stable version to go back to, so devices keep what they have".into();
    };
    let deadline = Instant::now() + RETURN_WAIT;
    let lags = |census: &Census| {
        outlook::survey(census, name).any(|(_, outlook)| {
            outlook.phase == Phase::Working && !(outlook.serving && outlook.state == "on-probation")
        })
    };
    while lags(census) && Instant::now() < deadline {
        census.watch.follow_for(Duration::from_millis(100), drop).await;
    }
    format!(
        "devices {} spec {spec}",
        if lags(census) { "are going back to" } else { "that are online are back on" }
    )
}
