//! Update locks.

use super::*;

const TAKE: &str = "touch /run/fleet/update.lock";

fn shop(port: u16, page: &str, max_wait: &str) -> String {
    manifest(
        "shop",
        &format!(
            "{}user = '1000'\nupdate_lock = {{ max_wait = '{max_wait}' }}",
            web(port, page).replace("/www", "/dev/shm")
        ),
    )
}

#[test]
fn a_swap_waits_for_the_lock_until_it_is_let_go_or_overruled_or_its_container_stops() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&shop(port, "1", "1h"));
    let hold = |page, max_wait, old| {
        rig.podman.exec("web", TAKE);
        rig.apply(&shop(port, page, max_wait), &[]).ok();
        assert_eq!(
            rig.wait_reason(&device, "shop", "waits for the update lock of shop/web")["state"],
            "deferred"
        );
        wait_page(port, old);
    };
    let arrive = |page| {
        wait_page(port, page);
        rig.ctl(&["rollout", "status", "shop"]).ok();
    };
    hold("2", "1h", "1");
    rig.podman.exec("web", "rm /run/fleet/update.lock");
    arrive("2");

    hold("3", "1h", "2");
    rig.apply(&shop(port, "3", "1h"), &["--now"]).ok();
    arrive("3");

    hold("4", "3s", "3");
    rig.podman.run(&["kill", &rig.podman.running("web")[0].0]);
    arrive("4");

    // The wait is that of the version which has the lock.
    hold("5", "1h", "4");
    arrive("5");
    device.wait_log("update-lock-expired");

    // A crash is mended at once, and its lock is gone. A restart of the agent leaves one as it is.
    rig.podman.exec("web", TAKE);
    rig.podman.run(&["kill", &rig.podman.running("web")[0].0]);
    rig.podman.wait_output("web", "ls -A /run/fleet; echo end", "end");
    assert_eq!(rig.podman.exec("web", "ls -A /run/fleet"), "");
    hold("6", "1h", "5");
    device.restart();
    rig.wait_beats(&device, 3);
    rig.wait_state(&device, "shop", "deferred");
    wait_page(port, "5");
}

#[test]
fn a_program_that_keeps_taking_its_lock_is_never_stopped_while_it_has_it() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    // Each sale takes longer than the gap before the next, and the container is killed without notice.
    let till = |version: u32| {
        let sell = format!(
            "while sleep 0.1; do if {TAKE}; then echo begin >> /data/sales; sleep 0.3; echo end >> /data/sales; rm /run/fleet/update.lock; fi; done # {version}"
        );
        manifest(
            "shop",
            &format!("{}volumes = ['data:/data']\nupdate_lock = true", script("till", &sell)),
        )
    };
    for version in 0..5 {
        // `--wait` also ends when the device holds the change back for the lock.
        rig.deploy(&till(version));
        rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
    }
    let sales = rig.podman.exec("till", "cat /data/sales");
    assert!(sales.matches("end").count() >= 5 && !sales.contains("begin\nbegin"), "{sales}");
}

#[test]
fn an_undo_waits_for_the_lock_whatever_has_failed_before() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    rig.deploy(&shop(port, "1", "1h"));
    rig.apply(&manifest("shop", &script("web", "exit 1")), &["--wait"]).fails(1, "code 1");
    rig.deploy(&shop(port, "3", "1h"));
    rig.apply(&shop(port, "4", "1h").replace("probation = 1", "probation = 600"), &[]).ok();
    wait_page(port, "4");
    rig.podman.exec("web", TAKE);
    rig.ctl(&["rollout", "undo", "shop"]).ok();
    rig.wait_reason(&device, "shop", "waits for the update lock");
    rig.podman.exec("web", "rm /run/fleet/update.lock");
    wait_page(port, "3");
    assert_has(&rig.ctl(&["describe", "deployment", "shop"]).ok(), "attempt 5");
}
