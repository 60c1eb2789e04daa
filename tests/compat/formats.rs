//! Files that pin a format, and the agent's config.

use crate::harness::*;
use crate::json::{Compare, assert_kept};
use crate::{Build, NEW, OLD, RELEASED_SOURCE};
use serde_json::Value;

/// The tests that read them prove nothing about the release once a file has been made to fit.
#[test]
fn the_releases_golden_files_are_unchanged() {
    let released = format!("{RELEASED_SOURCE}/tests/fixtures");
    let files = run(command("find", &["-type", "f"]).current_dir(&released)).ok();
    assert_has(&files, "upgrade-ledger-v1.json");
    for file in files.lines() {
        let current = format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR"));
        run(&mut command("cmp", &[&format!("{released}/{file}"), &current])).ok();
    }
}

#[test]
fn a_config_with_the_releases_keys_means_what_it_did() {
    let site = Hub::initialised(
        OLD.fleetctl,
        "127.0.0.1",
        &[],
        &[],
        &["--nats-port", &free_port().to_string()],
    );
    site.identity("till");
    site.dir.write("till/config.d/more.toml", include_str!("config.toml"));
    let understood = |build: Build| -> Value {
        let config = site.dir.join("till/config.toml");
        toml::from_str(&run(&mut command(build.agent, &["check", "--config", &config])).ok())
            .unwrap()
    };
    let old = understood(OLD);
    assert_eq!(old["agent"]["advertise_address"], "till.test");
    assert_kept("config", &old, &understood(NEW), Compare::Values);
}
