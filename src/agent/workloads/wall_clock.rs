//! Watches the update window and schedules. This is the one place where the wall clock decides
//! anything, so it must be vouched for first.

use crate::agent::LiveConfig;
use crate::config::Config;
use crate::protocol::spec::Schedule;
use crate::sys::{clock, local_time, task};
use std::time::{Duration, SystemTime};

/// Windows and schedules are given in minutes, and a clock can step at any moment.
const LOOK_EVERY: Duration = Duration::from_secs(20);
/// A clock that is put back by less than this many minutes runs nothing twice. One that is put back by
/// more was wrong.
const SET_BACK: i64 = 3 * 60;

/// Whether something vouches for the clock.
#[derive(Default)]
struct Voucher(bool);

impl Voucher {
    async fn now(&mut self, config: &Config) -> Option<SystemTime> {
        // The kernel's flag lapses after some hours offline, when the clock is still right to a second.
        self.0 = self.0
            || config.trust_clock
            || task::blocking(|| Ok(local_time::is_synchronised())).await.unwrap_or(false);
        Some(SystemTime::now()).filter(|now| self.0 && !clock::is_behind(*now))
    }
}

async fn pause(live: &mut LiveConfig, at_most: Duration) {
    let usual = live.borrow().heartbeat_interval.clamp(Duration::from_secs(1), LOOK_EVERY);
    tokio::select! {
        () = tokio::time::sleep(usual.min(at_most)) => {}
        Ok(()) = live.changed() => {}
    }
}

/// Tells, at first and at each change, why the window is closed, or none while it is open.
pub(super) async fn watch_window<F: Future>(
    mut live: LiveConfig,
    tell: impl Fn(Option<String>) -> F,
) {
    let (mut told, mut voucher) = (None, Voucher::default());
    loop {
        let config = live.borrow_and_update().clone();
        let closed = look(&config, voucher.now(&config).await);
        if told.replace(closed.clone()).as_ref() != Some(&closed) {
            tell(closed).await;
        }
        pause(&mut live, LOOK_EVERY).await;
    }
}

fn look(config: &Config, now: Option<SystemTime>) -> Option<String> {
    let windows: Vec<String> = config.update_window.iter().map(ToString::to_string).collect();
    let waits = format!("waits for the update window {}", windows.join(" or "));
    let Some(now) = now else {
        return Some(format!(
            "{waits}, but the clock is not synchronised; let NTP through, or apply with --now"
        ));
    };
    match local_time::minute_of_week(now) {
        Ok((minute, _)) if config.update_window.iter().any(|window| window.contains(minute)) => {
            None
        }
        Ok((_, zone)) => Some(format!("{waits} ({zone})")),
        Err(cause) => Some(format!("{waits}, but {cause}")),
    }
}

/// The next run, in minutes since 1970, or why there is no telling.
pub(super) type NextRun = Result<i64, String>;

/// Tells of each change to the next run, and whether the one before is due now. One that is found over
/// a minute late is skipped. `last` is the minute in which the latest began.
pub(super) async fn watch_schedule<F: Future>(
    mut live: LiveConfig,
    schedule: &Schedule,
    mut last: i64,
    tell: impl Fn(NextRun, bool) -> F,
) {
    let (mut told, mut voucher) = (None::<NextRun>, Voucher::default());
    loop {
        let config = live.borrow_and_update().clone();
        let now = voucher.now(&config).await.map(clock::since_epoch);
        let minute = now.map(|now| now.as_secs() as i64 / 60);
        let is_due = minute.is_some() && told == minute.map(Ok);
        last = minute.filter(|_| is_due).unwrap_or(last);
        let next =
            minute.ok_or_else(|| "the clock is not synchronised".to_owned()).and_then(|minute| {
                let from = if (minute..minute + SET_BACK).contains(&last) { last } else { minute };
                let zone = local_time::zone()?;
                schedule
                    .next(from, &|at| local_time::local_minute(&zone, at))
                    .ok_or("it has no next run".into())
            });
        let wait = next
            .as_ref()
            .ok()
            .zip(now)
            .map(|(next, now)| Duration::from_mins(*next as u64).saturating_sub(now));
        if told.replace(next.clone()).as_ref() != Some(&next) {
            tell(next, is_due).await;
        }
        pause(&mut live, wait.unwrap_or(LOOK_EVERY)).await;
    }
}
