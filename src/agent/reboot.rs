//! Reboots the device. The sandboxed agent asks, and `fleet-agent-reboot.service` does it.

use super::systemd::{self, Pending};
use crate::config::Source;
use crate::protocol::permission::Permission;
use std::io;
use std::time::Duration;

const REQUEST: &str = "/run/fleet-agent/reboot-request";
const PATIENCE: Duration = Duration::from_secs(15);
/// For the agent to answer the operator.
const NOTICE: Duration = Duration::from_secs(1);

pub(super) async fn request() -> Result<(), String> {
    if !systemd::is_watched(REQUEST) {
        return Err(
            "only an agent that runs under the package's system unit can reboot its device".into(),
        );
    }
    let pending = Pending(REQUEST);
    std::fs::write(REQUEST, "").map_err(|error| format!("{REQUEST}: {error}"))?;
    match pending.is_taken_within(PATIENCE).await {
        true => Ok(()),
        false => Err(
            "nothing came of it; see `systemctl status fleet-agent-reboot.path fleet-agent-reboot`"
                .into(),
        ),
    }
}

/// As root, so it reads the config for itself. A request that it refuses is left to run out.
pub(super) fn obey(source: &Source) -> io::Result<()> {
    if !source.load().is_ok_and(|config| config.allow.contains(&Permission::Reboot)) {
        std::thread::sleep(PATIENCE * 2);
        systemd::take_request(REQUEST);
        return Err(io::Error::other("the config has a mistake, or does not allow a reboot"));
    }
    // Unless the agent has withdrawn it.
    std::fs::remove_file(REQUEST).inspect_err(|_| systemd::take_request(REQUEST))?;
    std::thread::sleep(NOTICE);
    systemd::systemctl(&["reboot"]).map(drop)
}
