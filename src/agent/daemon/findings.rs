//! Leaves the workloads' conditions where `doctor`, which is another process, can read them.

use crate::agent::Status;
use crate::config::Config;
use crate::protocol::condition::Condition;
use crate::sys::task;
use std::fs;
use std::path::PathBuf;

const NAME: &str = "conditions";
/// The system unit's folder in memory, which takes a write when the card doesn't.
const RUNTIME_FOLDER: &str = "/run/fleet-agent";

fn places(config: &Config) -> [PathBuf; 2] {
    let in_memory = format!("{RUNTIME_FOLDER}/{NAME}.{}.{}", config.fleet, config.device_id);
    [in_memory.into(), config.own_state_dir().join(NAME)]
}

pub(super) fn publish(config: &Config, status: Status) -> impl Future<Output = ()> + use<> {
    let [in_memory, on_card] = places(config);
    let is_packaged = in_memory.to_str().is_some_and(crate::agent::systemd::is_watched);
    let path = if is_packaged { in_memory } else { on_card };
    async move {
        let (mut changes, mut written) = (status.changes(), None);
        loop {
            let now: Vec<Condition> = changes.borrow_and_update().host_conditions().collect();
            if written.replace(now.clone()).as_ref() != Some(&now) {
                let path = path.clone();
                // The heartbeat has them in any case.
                let _ = task::blocking(move || match now.is_empty() {
                    true => fs::remove_file(path),
                    false => fs::write(path, serde_json::to_vec(&now)?),
                })
                .await;
            }
            let _ = changes.changed().await;
        }
    }
}

pub(super) fn read(config: &Config) -> Vec<Condition> {
    let read = |path| serde_json::from_slice(&fs::read(path).ok()?).ok();
    places(config).into_iter().find_map(read).unwrap_or_default()
}
