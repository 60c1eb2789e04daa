//! Commands across devices, and containers with a schedule.

use super::*;
use crate::windows::till;

#[test]
fn a_command_across_devices_names_those_that_failed_or_were_offline() {
    let rig = Rig::start();
    let [good, bad, slow, mut away] =
        ["good", "bad", "slow", "away"].map(|name| rig.device(name, "allow = ['exec']"));
    let closed = rig.device("closed", "");
    rig.deploy(&manifest(
        "shop",
        &format!("{}env.ID = '${{device.id}}'", script("app", "exec sleep 999")),
    ));
    away.end(Signal::TERM);
    rig.nats.wait_status(&away.id, "stopped");
    let work =
        "echo one; echo two; case $ID in bad*) echo oops >&2; exit 7;; slow*) sleep 99;; esac";
    let exec = |selector: &str, flags: &[&str]| {
        rig.ctl(&[&["exec", "-l", selector, "shop"], flags, &["--", "sh", "-c", work]].concat())
    };

    let table = exec("*", &["--timeout", "8s", "--parallel", "2"]);
    table.fails(1, "1 of 5 devices ok");
    assert_has(&table.out, &format!("[{0}] one\n[{0}] two\n", good.id));
    for line in [
        format!("[{}] oops", bad.id),
        format!("{}: exited with code 7", bad.id),
        format!("failed: {} {}\n", bad.id, closed.id),
        format!("timed-out: {}\n", slow.id),
        format!("offline: {}\n", away.id),
    ] {
        assert_has(&table.err, &line);
    }
    let all: Value =
        serde_json::from_str(&exec(&format!("device-id!={}", slow.id), &["-o", "json"]).out)
            .unwrap();
    let brief =
        |one: &Value| json!([one["status"], one["exit_code"], one["stdout"], one["stderr"]]);
    assert_eq!(
        Value::from_iter(all.as_array().unwrap().iter().map(brief)),
        json!([
            ["offline", null, "", ""],
            ["failed", 7, "one\ntwo\n", "oops\n"],
            ["failed", null, "", ""],
            ["ok", 0, "one\ntwo\n", ""]
        ])
    );
    assert_has(all[2]["error"].as_str().unwrap(), "add \"exec\" to `allow`");
    exec(&format!("device-id={}", good.id), &[]).ok();
    rig.ctl(&["exec", "-l", "*", "shpo", "--", "true"])
        .fails(125, "no device that matches * has shpo");
}

#[test]
fn a_reboot_across_devices_asks_first_and_waits_for_an_update_lock() {
    let rig = Rig::start();
    let (locked, closed) = (rig.device("a", "allow = ['reboot']"), rig.device("b", ""));
    rig.deploy(&manifest(
        "shop",
        &format!(
            "{}update_lock = true",
            script("app", "touch /run/fleet/update.lock; exec sleep 999")
        ),
    ));
    rig.ctl(&["reboot", "-l", "*"]).fails(1, "nothing was rebooted; pass --yes");
    let held = rig.ctl(&["reboot", "-l", "*", "--yes", "--timeout", "3s"]);
    held.fails(1, &format!("{}: deferred: waits for the update lock of shop/app", locked.id));
    held.fails(
        1,
        &format!("0 of 2 devices rebooted\nfailed: {}\ntimed-out: {}\n", closed.id, locked.id),
    );
    let mut waiting = Process::spawn(&mut rig.nats.ctl_command(&["reboot", &locked.id]));
    waiting.wait_log("deferred");
    waiting.end(Signal::TERM).fails(1, "withdrawn");
    let ended = || rig.ctl(&["audit", "--device", &locked.id]).ok().matches("broken off").count();
    wait_until("the device to drop both requests", || ended() == 2);
    // Past the lock, it finds that there is no systemd here.
    rig.ctl(&["reboot", &locked.id, "--now"]).fails(1, "the package's system unit");
}

#[test]
fn a_schedule_runs_in_the_devices_zone_offline_too_and_neither_overlaps_nor_catches_up() {
    let mut rig = Rig::start();
    let mut device = till(&rig, true, "2040-06-01 02:59:00");
    let work =
        "echo run; until [ -e /end ]; do sleep 0.1; done; code=$(cat /end); rm /end; exit $code";
    rig.deploy(&manifest("backup", &format!("{}schedule = '0,30 3 * * *'", script("job", work))));
    let wait_pod = |rig: &Rig, words: &[&str]| {
        wait_until(&format!("{words:?} in get pods"), || {
            let pods = rig.ctl(&["get", "pods"]).out;
            words.iter().all(|word| pods.contains(word))
        })
    };
    let end = |rig: &Rig, code: u32| {
        wait_until("a run", || !rig.podman.running("job").is_empty());
        let id = rig.podman.running("job").remove(0).0;
        run(&mut rig.podman.command(&[
            "exec",
            &id,
            "sh",
            "-c",
            &format!("echo {code} > /new; mv /new /end"),
        ]));
    };
    wait_pod(&rig, &["waiting (next 2040-05-31T18:00:00Z)"]);
    assert_eq!(rig.podman.running("job"), []);

    device.dir.write("clock", "2040-06-01 03:00:00");
    wait_pod(&rig, &["running (since ", "next 2040-05-31T18:30:00Z"]);
    device.dir.write("clock", "2040-06-01 03:30:00");
    device.wait_log("skips a run, since its last one has not ended");
    end(&rig, 4);
    wait_pod(&rig, &["failed (", "exit 4; next 2040-06-01T18:00:00Z"]);
    device.wait_condition("workload-failing");

    // Two runs are missed, and the result outlasts the agent.
    device.end(Signal::TERM);
    device.dir.write("clock", "2040-06-02 12:00:00");
    device.restart();
    wait_pod(&rig, &["exit 4; next 2040-06-02T18:00:00Z"]);
    rig.nats.stop();
    device.dir.write("clock", "2040-06-03 03:00:10");
    end(&rig, 0);
    rig.nats.resume();
    wait_pod(&rig, &["done (", "exit 0; next 2040-06-02T18:30:00Z"]);
    device.wait_cleared("workload-failing");
    assert_eq!(rig.ctl(&["logs", &device.id, "backup"]).ok(), "run\nrun\n");
    assert_eq!(rig.ctl(&["get", "pods", "-o", "json"]).json()[0]["schedule"]["last_exit_code"], 0);

    rig.ctl(&["delete", "pod", &device.id, "backup"]).ok();
    wait_pod(&rig, &["running (since "]);
}

#[test]
fn a_schedule_waits_for_a_clock_that_can_be_trusted_and_says_so() {
    let rig = Rig::start();
    let device = till(&rig, false, "2040-06-01 02:59:00");
    rig.deploy(&manifest(
        "backup",
        &format!("{}schedule = '* * * * *'", script("job", "exec sleep 999")),
    ));
    device.wait_condition(
        "schedule-waiting: backup: the schedule of job waits, since the clock is not synchronised",
    );
    device.dir.write("clock", "2040-06-01 03:00:00");
    rig.wait_beats(&device, 3);
    assert_has(&rig.ctl(&["get", "pods"]).ok(), "waiting (next waits for the clock)");
    rig.ctl(&["delete", "pod", &device.id, "backup/job"]).ok();
    wait_until("a run by hand", || !rig.podman.running("job").is_empty());
    rig.podman.run(&["kill", &rig.podman.running("job")[0].0]);
    device.wait_condition("workload-failing");
    device.in_namespace("mkdir -p /run/systemd/timesync; touch /run/systemd/timesync/synchronized");
    device.wait_cleared("schedule-waiting");
    device.dir.write("clock", "2040-06-01 03:01:00");
    wait_until("a run", || !rig.podman.running("job").is_empty());
}
