//! Tells systemd that the agent is up, what it is doing, and that it isn't wedged.
//! Without `NOTIFY_SOCKET` none of this does anything.

use crate::agent::Status;
use crate::agent::status::State;
use crate::sys::task::Task;
use sd_notify::NotifyState;

/// Ready means started, not connected: a device that boots offline has work to do.
pub(super) fn start(status: Status) -> Vec<Task> {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return Vec::new();
    }
    send(&[NotifyState::Ready]);
    vec![Task::spawn(show_status(status.clone())), Task::spawn(feed_watchdog(status))]
}

pub(super) fn reloading<T>(reload: impl FnOnce() -> T) -> T {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        send(&[NotifyState::Reloading, now]);
    }
    let outcome = reload();
    send(&[NotifyState::Ready]);
    outcome
}

pub(super) fn stopping() {
    send(&[NotifyState::Stopping]);
}

/// Leaves the reason where `systemctl status` shows it.
pub(super) fn gave_up(reason: &str) {
    send(&[NotifyState::Status(reason)]);
}

async fn show_status(status: Status) {
    let mut changes = status.changes();
    let mut shown = String::new();
    loop {
        let line = status_line(&changes.borrow_and_update());
        if line != shown {
            send(&[NotifyState::Status(&line)]);
            shown = line;
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

fn status_line(state: &State) -> String {
    let connected = state.server.iter().map(|server| format!("connected to {server}"));
    let tunnel = (state.tunnel == Some(true)).then(|| "tunnel up".into());
    connected
        .chain(tunnel)
        .chain(state.failures())
        .chain(state.warnings())
        .collect::<Vec<_>>()
        .join(" | ")
}

async fn feed_watchdog(status: Status) {
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    loop {
        if !status.is_wedged() {
            send(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(deadline / 3).await;
    }
}

fn send(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("can't notify systemd: {error}");
    }
}
