//! Probation, and the way back from a bad release.

use crate::harness::*;
use std::net::TcpListener;

fn on_probation(seconds: u32, containers: &str) -> String {
    manifest("shop", containers).replace("probation = 1", &format!("probation = {seconds}"))
}

#[test]
fn each_kind_of_bad_release_is_undone_with_its_reason_and_left_alone_until_the_next_apply() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "good")));
    let crash = on_probation(60, &script("web", "echo first words; echo no database >&2; exit 3"));
    let no_program = on_probation(
        60,
        &format!("[containers.web]\nimage = \"{IMAGE}\"\ncommand = \"/bin/set-up-iptables\""),
    );
    let hungry = on_probation(60, &(script("web", "exec tail /dev/zero") + "memory = \"8m\""));
    let deaf = on_probation(
        1,
        &(script("web", "exec sleep 999") + "health = { http = \"/\", port = 80 }"),
    );
    for (release, reason) in [
        (&no_program, "/bin/set-up-iptables"),
        (&hungry, " memory"),
        (&deaf, "web is unhealthy: GET / on port 80: Connection refused"),
        (&crash, "web exited with code 3; last output: first words | no database"),
    ] {
        let outcome = rig.apply(release, &["--wait"]);
        outcome.fails(1, &format!("({}): rolled-back: ", device.id));
        outcome.fails(1, reason);
        wait_page(port, "good");
    }

    let tries = || rig.ctl(&["get", "events"]).ok().matches("first words").count();
    rig.reboot(&mut device);
    wait_page(port, "good");
    assert_eq!(rig.wait_reason(&device, "shop", "no database")["verdict"], "failed");
    rig.wait_beats(&device, 3);
    assert_eq!(tries(), 1);
    rig.apply(&crash, &["--wait"]).fails(1, "to be tried again");
    wait_until("a second try", || tries() == 2);
    wait_page(port, "good");
}

#[test]
fn a_reboot_restarts_probation_and_the_way_back_needs_no_server() {
    let (mut rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "good")));
    rig.apply(&on_probation(600, &web(port, "doubtful")), &[]).ok();
    wait_page(port, "doubtful");

    rig.nats.stop();
    rig.reboot(&mut device);
    wait_page(port, "doubtful");
    rig.podman.run(&["kill", &rig.podman.running(".shop.")[0].0]);
    wait_page(port, "good");

    rig.nats.resume();
    rig.wait_state(&device, "shop", "rolled-back");
    assert_has(&rig.ctl(&["get", "events"]).ok(), "workload-rolled-back");
}

#[test]
fn a_bad_secret_or_variable_is_undone_and_no_secret_is_ever_shown() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    let id = device.id.as_str();
    let serve = "echo using $KEY; test ${KEY%%-*} != bad; test ${var.mode} != broken; printf %s $KEY/${var.mode} > /www/index.html; exec httpd -f -h /www";
    let app = on_probation(
        3,
        &format!(
            "{}ports = [\"127.0.0.1:{port}:80\"]\nsecrets = {{ KEY = \"key\" }}",
            script("web", serve)
        ),
    );
    rig.apply(&app, &[]).fails(1, "app.toml:9: there is no secret key");
    rig.ctl(&["secret", "set", "key", "--from-file", &rig.dir.write("key", "good-s3cret\r\n")])
        .ok();
    rig.apply(&app, &["--wait"]).fails(1, "the variable mode is not set");
    rig.ctl(&["var", "set", id, "mode=fast"]).ok();
    wait_page(port, "good-s3cret/fast");
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");

    assert_has(&rig.ctl(&["secret", "set", "key", "bad-s3cret"]).ok(), "used by shop");
    rig.wait_reason(&device, "shop", "last output: using <hidden>");
    wait_page(port, "good-s3cret/fast");

    rig.ctl(&["secret", "set", "key", "own-s3cret", "--device", id]).ok();
    wait_page(port, "own-s3cret/fast");
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
    rig.ctl(&["var", "set", "-l", "*", "mode=broken"]).ok();
    rig.wait_state(&device, "shop", "rolled-back");
    wait_page(port, "own-s3cret/fast");

    let commands = [
        "get events",
        "get deployments -o json",
        "get pods -o wide",
        "get devices -o json",
        "describe deployment shop",
        "secret list",
        "secret list -o json",
    ];
    let shown = commands.map(|line| rig.ctl(&line.split(' ').collect::<Vec<_>>()).ok()).concat();
    assert!(
        !(shown + &device.log() + &rig.ctl(&["describe", "device", id]).ok()).contains("s3cret")
    );
    rig.ctl(&["secret", "delete", "key"]).fails(1, "key is used by shop");
}

#[test]
fn a_taken_port_is_not_the_releases_fault() {
    let (rig, old, new) = (Rig::start(), free_port(), free_port());
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(old, "old")));
    let squatter = TcpListener::bind(("127.0.0.1", new)).unwrap();
    rig.apply(&manifest("shop", &web(new, "new")), &[]).ok();
    let stuck = rig.wait_reason(&device, "shop", "address already in use; free the port");
    assert_eq!((&stuck["state"], &stuck["verdict"]), (&"retrying".into(), &"pending".into()));
    // Long enough for it to be made anew as well.
    rig.wait_beats(&device, 8);
    drop(squatter);
    wait_page(new, "new");
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");
}

#[test]
fn a_missing_path_volume_or_device_is_retried_while_the_old_version_serves() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "allow = [\"host-paths\", \"devices\"]");
    rig.deploy(&manifest("shop", &web(port, "old")));
    let usb = rig.dir.join("usb");
    for (setting, reason) in [
        ("devices = [\"/dev/ttyABSENT\"]".to_owned(), "plug the device in"),
        ("volumes = [\"absent:/data:existing\"]".to_owned(), "there is no volume absent"),
        (format!("volumes = [\"{usb}:/data\"]"), "create that path on the device"),
    ] {
        rig.apply(&manifest("shop", &(web(port, "new") + &setting)), &[]).ok();
        assert_eq!(rig.wait_reason(&device, "shop", reason)["state"], "retrying");
        wait_page(port, "old");
    }
    std::fs::create_dir(usb).unwrap();
    wait_page(port, "new");
}

#[test]
fn a_first_version_that_crashes_keeps_trying_and_its_fix_takes_over() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    rig.apply(&on_probation(60, &script("web", "exit 1")), &["--wait"])
        .fails(1, "degraded: web exited with code 1");
    rig.wait_workload(&device, "shop", "looping", |one| {
        one["pods"][0]["restarts"].as_u64() >= Some(3)
    });
    rig.deploy(&manifest("shop", &web(port, "fixed")));
    wait_page(port, "fixed");
}
