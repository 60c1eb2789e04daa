//! One build's installer goes on from the upgrade ledger that the other wrote.

use crate::harness::upgrade::{REQUEST, device, install, ledger, package, wait_request};
use crate::harness::*;
use crate::json::{Compare, assert_kept};
use crate::{Build, NEW, OLD};

fn hand_over(first: Build, second: Build) {
    let (site, dir) = (Site::made_by(second.fleetctl, &[]), Dir::new());
    let agent = device(&site, first.agent);
    let requests = ["9.0.0", "9.1.0"].map(|version| {
        let package = package(&dir, version);
        let mut driver =
            Process::spawn(&mut site.ctl_command(&["upgrade", &package, "-l", "*", "--supersede"]));
        let request = wait_request(&agent).to_string();
        assert_eq!(install(&agent), "");
        driver.wait().fails(1, &format!("{version} does not run on this device"));
        request
    });
    let mut written = ledger(&agent);
    assert_eq!(written["last"]["to"], "9.1.0");

    agent.signal(Signal::STOP);
    agent.in_namespace(&format!("cp {} usr/bin", second.agent));
    // An installer asks this of the program that is to take its place.
    agent.dir.write("request", &requests[1]);
    agent.in_namespace(
        "usr/bin/fleet-agent install-upgrade --rehearse --config config.toml < request",
    );

    // Only the ledger tells it that both orders are spent.
    let refusals = ["older than one that this device has seen", "that order has been dealt with"];
    for (request, refusal) in requests.iter().zip(refusals) {
        agent.dir.write(REQUEST, request);
        assert_has(&install(&agent), refusal);
    }
    let rewritten = ledger(&agent);
    written["refusal"] = rewritten["refusal"].clone();
    assert_kept("ledger", &written, &rewritten, Compare::Values);
}

#[test]
fn the_new_installer_keeps_to_the_releases_ledger() {
    hand_over(OLD, NEW);
}

#[test]
fn the_released_installer_keeps_to_the_new_ledger() {
    hand_over(NEW, OLD);
}
