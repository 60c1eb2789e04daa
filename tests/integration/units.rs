//! The systemd units as files. `tests/shipped` runs them.

use crate::harness::*;

const UNITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/systemd");

#[test]
fn systemd_finds_nothing_wrong_with_any_unit() {
    let dir = Dir::new();
    // It looks for the programs where they would be installed.
    let script = format!(
        "mount -t tmpfs none /usr/local/bin; ln -s {AGENT} {FLEETCTL} /usr/local/bin
        systemd-analyze verify --man=no {UNITS}/*.service {UNITS}/*.socket {UNITS}/*.path
        XDG_RUNTIME_DIR=$PWD systemd-analyze verify --man=no --user {UNITS}/user/*.service"
    );
    let outcome =
        run(command("unshare", &["--mount", "sh", "-ec", &script]).current_dir(dir.path()));
    // An unknown key is only a warning.
    assert!(!outcome.err.contains("fleet-"), "{}", outcome.err);
    outcome.ok();
}

#[test]
fn the_sandboxes_are_tight_and_the_agent_waits_for_no_network() {
    for unit in ["fleet-agent", "fleet-hub"] {
        run(&mut command(
            "systemd-analyze",
            &["security", "--offline=yes", "--threshold=20", &format!("{UNITS}/{unit}.service")],
        ))
        .ok();
    }
    let unit = std::fs::read_to_string(format!("{UNITS}/fleet-agent.service")).unwrap();
    assert!(unit.lines().all(|line| !line.contains(".target") || line.starts_with("WantedBy")));
}

#[test]
fn the_packaged_example_is_a_valid_config() {
    let example = include_str!("../../packaging/config.toml");
    let filled_in = ["device_id", "[credentials]", "nats_", "site"]
        .iter()
        .fold(example.to_owned(), |text, start| {
            text.replace(&format!("\n# {start}"), &format!("\n{start}"))
        });
    assert_has(&examine("check", &filled_in).ok(), "nats_user = \"device\"");
}
