//! A device mends what its host and its card do to its containers, and says what it can't.

mod containers;
mod images;
mod network;
mod status;

use crate::harness::*;

impl Rig {
    #[track_caller]
    fn wait_event(&self, text: &str) {
        wait_until(&format!("the event {text:?}"), || {
            self.ctl(&["get", "events"]).out.contains(text)
        });
    }
}

/// Waits for a condition, and for `doctor` to give it with its remedy.
#[track_caller]
fn wait_diagnosis(device: &Device, code: &str, remedy: &str) -> String {
    let (_, conditions) = device.wait_condition(code);
    let config = device.dir.join("config.toml");
    wait_until("doctor to know of it", || {
        let said = run(&mut command(AGENT, &["doctor", "--config", &config]));
        said.code == Some(1) && said.out.contains(code) && said.out.contains(remedy)
    });
    conditions
}

/// Kills a container's first process from outside.
fn kill(pid: u64) {
    sh(&format!("kill -KILL {pid}"));
}
