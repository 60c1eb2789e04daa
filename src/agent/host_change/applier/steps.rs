//! Takes a change through its steps, each of which can be done again, to its confirmation or its undoing.

use super::ledger::{Change, Ledger, Step};
use super::{files, scripts, units};
use crate::agent::host_change::handover::{CONFIRMED, HELD, Outcome};
use crate::agent::privileged::read_plain;
use crate::protocol::spec::Host;
use crate::protocol::spec::host::Confirm;
use crate::sys::kernel::boot_id;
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
const SAVE_EVERY: Duration = Duration::from_secs(30);
/// How long a reboot waits for an agent that says nothing of its update locks.
const SILENCE: Duration = Duration::from_secs(30);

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
        work.ledger.give_up();
        // The way back must be gone even if that has not made room.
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
        let has_rebooted = std::mem::replace(&mut change.boot, boot_id()) != change.boot;
        let step = match change.step {
            Step::Rebooting if has_rebooted => return self.enter(Step::Confirming),
            // An `undo` must bear being run again.
            Step::Running if !change.runs_forward() => Step::Running,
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
            Step::Running => {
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
            let Change { before, after, step, .. } = &self.change;
            let next = match step {
                Step::Writing => {
                    write(after)?;
                    if after.run.is_some() { Step::Running } else { Step::Starting }
                }
                Step::Running => {
                    run(after, if self.change.runs_forward() { "`run`" } else { "`undo`" })?;
                    Step::Starting
                }
                Step::Starting => {
                    units::bring_about(after, before)?;
                    if after.reboot { Step::Rebooting } else { Step::Confirming }
                }
                Step::Rebooting => {
                    self.ask_agent(Instant::now() + SILENCE)?;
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

    /// Tells whether the agent has said yes in time. The time starts anew while it says that a lock is held.
    fn ask_agent(&mut self, mut deadline: Instant) -> Result<bool, String> {
        let nonce = random::instance();
        self.ledger.report.pending.iter_mut().for_each(|it| it.nonce = Some(nonce.clone()));
        self.ledger.publish().map_err(|error| format!("can't write to the agent: {error}"))?;
        loop {
            // Moved aside, so that no answer is counted twice or removed unread.
            let taken = Path::new(CONFIRMED).with_added_extension("read");
            match std::fs::rename(CONFIRMED, &taken).and_then(|()| read_plain(&taken, 64)) {
                Ok(answer) if answer == nonce.as_bytes() => return Ok(true),
                Ok(answer) if answer == HELD.as_bytes() && self.change.step == Step::Rebooting => {
                    deadline = Instant::now() + SILENCE
                }
                _ if Instant::now() > deadline => return Ok(false),
                _ => sleep(POLL),
            }
        }
    }

    /// Gives how often systemd has restarted the units.
    fn check(&self, limit: Duration) -> Result<u64, String> {
        let Change { to, after, .. } = &self.change;
        after
            .check
            .iter()
            .try_for_each(|script| scripts::run("`check`", script, &to.host, limit))?;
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
        if self.change.after.confirm == Confirm::Connection && !self.ask_agent(deadline)? {
            let within = format_duration(within);
            return Err(format!("the device did not connect to NATS anew within {within}"));
        }
        let Change { to, after, drift, is_reversal, .. } = &self.change;
        if drift.is_some()
            || *is_reversal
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
        let name = if self.change.runs_forward() { "`undo`" } else { "`run`" };
        let Self { ledger, change: Change { to, before, after, drift, failure, cuts, .. } } = self;
        let written = write(&before);
        ledger.note_strays(&before);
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
        // Ending here would have it all done again, and a reboot would be the first of many.
        while let Err(error) = ledger.save() {
            tracing::warn!("can't save in {error}");
            sleep(SAVE_EVERY);
        }
        // With nothing put back, another boot would change nothing.
        let has_put_back = before.run.is_some() || files::changed(&before, &after).next().is_some();
        if before.reboot && has_put_back { reboot().map_err(io::Error::other) } else { Ok(()) }
    }
}
