//! Watches the update window. This is the one place where the wall clock decides anything, so it
//! must be vouched for first.

use crate::agent::LiveConfig;
use crate::config::Config;
use crate::sys::{clock, local_time, task};
use std::time::{Duration, SystemTime};

/// Windows are given in minutes, and a clock can step at any moment.
const LOOK_EVERY: Duration = Duration::from_secs(20);

/// Tells, at first and at each change, why the window is closed, or none while it is open.
pub(super) async fn watch<F: Future>(mut live: LiveConfig, tell: impl Fn(Option<String>) -> F) {
    let (mut told, mut synchronised) = (None, false);
    loop {
        let config = live.borrow_and_update().clone();
        // The kernel's flag lapses after some hours offline, when the clock is still right to a second.
        synchronised = synchronised
            || config.trust_clock
            || task::blocking(|| Ok(local_time::is_synchronised())).await.unwrap_or(false);
        let closed = look(&config, SystemTime::now(), synchronised);
        if told.replace(closed.clone()).as_ref() != Some(&closed) {
            tell(closed).await;
        }
        tokio::select! {
            () = tokio::time::sleep(config.heartbeat_interval.clamp(Duration::from_secs(1), LOOK_EVERY)) => {}
            Ok(()) = live.changed() => {}
        }
    }
}

fn look(config: &Config, now: SystemTime, synchronised: bool) -> Option<String> {
    let windows: Vec<String> = config.update_window.iter().map(ToString::to_string).collect();
    let waits = format!("waits for the update window {}", windows.join(" or "));
    if !synchronised || clock::is_behind(now) {
        return Some(format!(
            "{waits}, but the clock is not synchronised; let NTP through, or apply with --now"
        ));
    }
    match local_time::minute_of_week(now) {
        Ok((minute, _)) if config.update_window.iter().any(|window| window.contains(minute)) => {
            None
        }
        Ok((_, zone)) => Some(format!("{waits} ({zone})")),
        Err(cause) => Some(format!("{waits}, but {cause}")),
    }
}
