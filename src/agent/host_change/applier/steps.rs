//! Takes a change through its steps, each of which can be done again, to its confirmation or its undoing.

use super::ledger::{Change, Ledger, Step, boot};
use super::{files, scripts, units};
use crate::agent::host_change::handover::{CONFIRMED, Outcome};
use crate::agent::privileged::read_plain;
use crate::protocol::spec::Host;
use crate::protocol::spec::host::Confirm;
use crate::sys::random;
use humantime::format_duration;
use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// A change that takes the device down with it looks like a power cut, so those are counted.
const MAX_CUTS: u32 = 3;
const POLL: Duration = Duration::from_millis(100);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// For the agent to tell of a reboot.
const NOTICE: Duration = Duration::from_secs(2);
const SHUTDOWN: Duration = Duration::from_mins(10);

struct Work<'a> {
    ledger: &'a mut Ledger,
    change: Change,
}

pub(super) fn carry_on(ledger: &mut Ledger, is_resumed: bool) -> io::Result<()> {
    let Some(change) = ledger.change.clone() else { return Ok(()) };
    let mut work = Work { ledger, change };
    let resumed = if is_resumed { work.resume() } else { Ok(()) };
    if work.change.step != Step::Undoing {
        let Err(cause) = resumed.and_then(|()| work.go_on()) else { return work.hold() };
        if work.change.step == Step::Writing {
            work.change.before.run = None;
        }
        (work.change.failure, work.change.cuts) = (cause, 0);
        // The disk may be full, and the way back must be gone all the same.
        let _ = work.enter(Step::Undoing);
    }
    work.undo()
}

/// The first half of the way to `goal`. A unit stops while it still has its files.
fn write(goal: &Host) -> Result<(), String> {
    let stopped = units::switch_off(goal);
    files::put_all(goal).and(stopped).and(units::reload(goal))
}

fn run(goal: &Host, name: &str) -> Result<(), String> {
    goal.run.iter().try_for_each(|script| scripts::run(name, script, goal, goal.confirm_within()))
}

fn reboot() -> Result<(), String> {
    sleep(NOTICE);
    scripts::systemctl(&["reboot"], SHUTDOWN).map(drop)
}

impl Work<'_> {
    fn enter(&mut self, step: Step) -> Result<(), String> {
        // What `systemctl enable` or a script has written must be on disk before the ledger says so.
        rustix::fs::sync();
        self.change.step = step;
        self.ledger.change = Some(self.change.clone());
        self.ledger.save().map_err(|error| format!("can't save in {error}"))
    }

    fn resume(&mut self) -> Result<(), String> {
        let change = &mut self.change;
        let has_rebooted = std::mem::replace(&mut change.boot, boot()) != change.boot;
        let step = match change.step {
            Step::Rebooting if has_rebooted => return self.enter(Step::Confirming),
            Step::Running if change.after.check.is_some() => {
                self.ledger.note(
                    &change.to,
                    Outcome::Interrupted,
                    "`run` was interrupted, and its `check` decides",
                );
                change.before.reboot = change.after.reboot;
                change.after.reboot &= !has_rebooted;
                Step::Starting
            }
            // The way to a removal is an `undo`, which must bear being run again.
            Step::Running if change.to.host.run.is_some() => {
                return Err(
                    "`run` was interrupted, and there is no `check` to tell how far it got".into(),
                );
            }
            step => step,
        };
        change.cuts += 1;
        if change.cuts > MAX_CUTS && step != Step::Undoing {
            return Err(format!("it was cut short {} times", change.cuts));
        }
        self.enter(step)
    }

    fn go_on(&mut self) -> Result<(), String> {
        loop {
            let Change { to, before, after, step, .. } = &self.change;
            let next = match step {
                Step::Writing => {
                    write(after)?;
                    if after.run.is_some() { Step::Running } else { Step::Starting }
                }
                Step::Running => {
                    run(after, if to.host.run.is_some() { "`run`" } else { "`undo`" })?;
                    Step::Starting
                }
                Step::Starting => {
                    units::bring_about(after, before)?;
                    if after.reboot { Step::Rebooting } else { Step::Confirming }
                }
                Step::Rebooting => {
                    reboot()?;
                    sleep(SHUTDOWN);
                    return Err("the device did not reboot".into());
                }
                Step::Confirming | Step::Undoing => return self.confirm(),
            };
            self.change.before.reboot |= next == Step::Rebooting;
            self.enter(next)?;
        }
    }

    /// Gives how often systemd has restarted the units.
    fn check(&self, limit: Duration) -> Result<u64, String> {
        let Change { to, after, .. } = &self.change;
        after.check.iter().try_for_each(|script| scripts::run("`check`", script, after, limit))?;
        units::check(&to.host)
    }

    fn confirm(&mut self) -> Result<(), String> {
        let within = self.change.after.confirm_within();
        let deadline = Instant::now() + within;
        let left = || deadline.saturating_duration_since(Instant::now());
        let restarts = loop {
            match self.check(left().max(CHECK_EVERY)) {
                Ok(restarts) => break restarts,
                Err(cause) if left() <= CHECK_EVERY => return Err(cause),
                Err(_) => sleep(CHECK_EVERY),
            }
        };
        if self.change.after.confirm == Confirm::Connection {
            let nonce = random::instance();
            self.ledger.report.pending.iter_mut().for_each(|it| it.nonce = Some(nonce.clone()));
            self.ledger
                .publish()
                .map_err(|error| format!("can't ask the agent to connect: {error}"))?;
            while !read_plain(Path::new(CONFIRMED), 64).is_ok_and(|it| it == nonce.as_bytes()) {
                if left().is_zero() {
                    return Err(format!(
                        "the device did not connect to NATS anew within {}",
                        format_duration(within)
                    ));
                }
                sleep(POLL);
            }
        }
        let Change { to, after, drift, .. } = &self.change;
        if drift.is_some()
            || to.probation_s == 0
            || (to.host.units.is_empty() && after.check.is_none())
        {
            return Ok(());
        }
        let end = Instant::now() + Duration::from_secs(to.probation_s);
        while Instant::now() < end {
            sleep(CHECK_EVERY.min(end - Instant::now()));
            if units::check(&to.host)? > restarts {
                return Err("one of its units crashed on probation".into());
            }
        }
        self.check(within).map(drop)
    }

    fn hold(self) -> io::Result<()> {
        let Self { ledger, change } = self;
        let (outcome, words) = match &change.drift {
            Some(drift) => {
                (Outcome::Mended, format!("{drift} had changed, and is as it should be again"))
            }
            None if change.to.digest.is_empty() => {
                (Outcome::Changed, "what it replaced on the host is back".into())
            }
            None => (Outcome::Changed, "its change to the host is confirmed".into()),
        };
        if change.drift.is_none() {
            ledger.hold(&change);
        }
        ledger.note(&change.to, outcome, &words);
        ledger.close();
        ledger.save()
    }

    /// Goes as far back as it can, whatever fails on the way.
    fn undo(self) -> io::Result<()> {
        let Self { ledger, change: Change { to, before, after, drift, failure, cuts, .. } } = self;
        let written = write(&before);
        let name = if to.host.run.is_some() { "`undo`" } else { "`run`" };
        let ran =
            if cuts > MAX_CUTS { Err(format!("{name} was cut short")) } else { run(&before, name) };
        let words = match written.and(ran).and(units::bring_about(&before, &after)) {
            Ok(()) => failure,
            Err(cause) => format!("{failure}. Undoing it failed too: {cause}"),
        };
        rustix::fs::sync();
        match (drift, ledger.report.each.iter_mut().find(|one| one.name == to.name)) {
            (Some(drift), Some(standing)) => standing.drift = Some((drift, words)),
            _ => ledger.note(&to, Outcome::Undone, &words),
        }
        ledger.close();
        ledger.save()?;
        // With nothing put back, another boot would change nothing.
        let has_put_back = before.run.is_some() || files::changed(&before, &after).next().is_some();
        if before.reboot && has_put_back { reboot().map_err(io::Error::other) } else { Ok(()) }
    }
}
