//! A device that takes upgrades, and its installer, without systemd.

use super::*;
use serde_json::Value;

const SETTINGS: &str = "[agent]\nheartbeat_interval = 1\nruntime_enabled = false\nstate_dir = 'state'\nallow = 'upgrade'\n";

/// A package whose program is a megabyte that doesn't compress, and doesn't run.
pub fn package(dir: &Dir, version: &str) -> String {
    dir.write(
        "tree/bin/fleet-agent",
        std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect::<Vec<_>>(),
    );
    let path = dir.join(&format!(
        "fleet-agent_{version}_{}.tar.gz",
        if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
    ));
    run(&mut command("tar", &["-czf", &path, "-C", &dir.join(""), "tree"])).ok();
    path
}

/// An agent with the folders that its unit would give it. They outlast a restart.
pub fn device(site: &Site, program: &str) -> Agent {
    let agent = site.add_with("pi", SETTINGS, &[], |dir, launch| {
        let script = format!(
            "cd {:?}; mkdir -p run/fleet-agent lib/fleet-agent-upgrade usr/bin usr/lib/systemd/system; cp -n {program} usr/bin
            mount --bind run /run; mount --bind lib /var/lib; exec \"$@\"",
            dir.path()
        );
        let mut wrapped = command("unshare", &["--mount", "sh", "-ec", &script, "sh", program]);
        wrapped.args(launch.get_args()).env("RUNTIME_DIRECTORY", "/run/fleet-agent");
        *launch = wrapped;
    });
    site.wait_device("pi", "online", |device| device["status"] == "online");
    agent
}

pub const REQUEST: &str = "run/fleet-agent/upgrade-request";

pub fn wait_request(agent: &Agent) -> Value {
    wait_for("the request", || {
        serde_json::from_slice(&std::fs::read(agent.dir.join(REQUEST)).ok()?).ok()
    })
}

/// Runs the installer, and gives why it refused.
pub fn install(agent: &Agent) -> String {
    agent.in_namespace("usr/bin/fleet-agent --config config.toml install-upgrade");
    ledger(agent)["refusal"].as_str().unwrap_or_default().into()
}

pub fn ledger(agent: &Agent) -> Value {
    let file = agent.dir.read("lib/fleet-agent-upgrade/ledger.json");
    serde_json::from_str::<Value>(&file).unwrap()["state"].take()
}
