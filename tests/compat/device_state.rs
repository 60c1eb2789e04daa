//! One build of the agent takes over a device from the other, with no server to ask.

use crate::harness::*;
use crate::shop::Shop;
use crate::{Build, NEW, OLD};

/// A shop on its last good version, after a later one has failed, and a second deployment.
fn used_by(build: Build) -> Shop {
    let shop = Shop::open(build, build);
    let broken = shop.manifest("two").replace("exec httpd", "exit 1; httpd");
    shop.apply(&broken, &["--wait"]).fails(1, "rolled-back");
    shop.wait_serving("one");
    shop.apply(&manifest("clock", &script("tick", "exec sleep 9999")), &["--wait"]).ok();
    shop
}

fn take_over_offline(shop: &mut Shop, build: Build) {
    let running = |shop: &Shop| shop.podman.running(".shop.");
    let ids = |shop: &Shop| Vec::from_iter(running(shop).into_iter().map(|(id, _)| id));
    let before = running(shop);
    let ids_before = ids(shop);
    assert_eq!(before.len(), 2);
    let migrations = shop.podman.exec(".shop.web.", "cat /data/log");
    shop.site.stop(Signal::TERM);
    shop.site.stop_nats(0);

    // A container that has to be started again shows when the agent has taken charge.
    shop.switch_agent(build);
    shop.podman.run(&["kill", &shop.podman.running(".clock.")[0].0]);
    shop.podman.wait_output(".clock.", "echo up", "up");
    assert_eq!(running(shop), before, "the shop was restarted");

    // As after a reboot.
    shop.till.end(Signal::KILL);
    shop.podman.run(&["stop", "--all", "--time", "0"]);
    shop.till.restart();
    shop.wait_serving("one");
    wait_until("the same containers", || ids(shop) == ids_before);
    assert_eq!(shop.podman.exec(".shop.web.", "cat /data/log"), migrations);

    // A new container's spec, files and secrets can come only from the state folder.
    shop.podman.run(&["rm", "--force", "--time", "0", &ids_before[1]]);
    shop.wait_serving("one");

    // Its enrolment still counts, and it remembers the version that failed.
    let before = running(shop);
    shop.site.start_nats(0);
    let workloads = shop.wait_online(build)["workloads"].take();
    let reported = workloads.as_array().unwrap().iter().find(|one| one["name"] == "shop").unwrap();
    assert_eq!(reported["state"], "rolled-back");
    assert_has(&shop.ctl("ping ID"), "signed by admin");
    assert_eq!(running(shop), before);
}

#[test]
fn the_new_agent_carries_on_from_the_releases_state() {
    take_over_offline(&mut used_by(OLD), NEW);
}

#[test]
fn the_released_agent_carries_on_from_the_new_state_beside_a_deployment_with_a_new_feature() {
    // `isolated` changes the firewall.
    Host::run(|_| {
        let mut shop = used_by(NEW);
        let isolated = format!("isolated = true\n{}", script("teller", "exec sleep 9999"));
        shop.apply(&manifest("bank", &isolated), &["--wait"]).ok();
        take_over_offline(&mut shop, OLD);
    });
}
