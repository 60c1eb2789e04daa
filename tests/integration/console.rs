//! `logs`, `exec`, `top` and `delete pod`: commands to a device that is online.

use crate::harness::*;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

fn quiet(name: &str, commands: &str) -> String {
    script(name, &format!("{commands}; exec sleep 999")) + "network = 'none'\n"
}

#[test]
fn logs_come_from_one_pod_or_many_with_prefixes_and_follow() {
    let rig = Rig::start();
    let (a, b) = (rig.device("a", "allow = 'exec'"), rig.device("b", ""));
    let web = quiet(
        "web",
        "echo one; sleep 0.1; echo two >&2; sleep 0.1; printf '\\033[31mred\\033[2J\\n'",
    );
    rig.deploy(&manifest(
        "shop",
        &(web + &quiet("db", "echo ready on ${device.id}") + "replicas = 2"),
    ));
    let logs = |args: &[&str]| rig.ctl(&[&["logs"], args].concat());
    assert_eq!(logs(&[&a.id, "shop/web"]).ok(), "one\ntwo\n\x1b[31mred\x1b[2J\n");
    assert_eq!(logs(&[&format!("{}/shop/db/1", a.id)]).ok(), format!("ready on {}\n", a.id));
    assert_eq!(
        logs(&[&a.id, "shop", "--tail", "1"]).ok(),
        format!("[db] ready on {0}\n[db/1] ready on {0}\n[web] \x1b[31mred\x1b[2J\n", a.id)
    );
    assert_eq!(logs(&[&a.id, "shop", "-c", "web", "--since", "1h"]).ok().lines().count(), 3);
    wait_until("the lines to age", || logs(&[&a.id, "shop/web", "--since", "1s"]).ok().is_empty());
    assert_eq!(logs(&[&a.id, "shop/web", "--tail", "0"]).ok(), "");
    assert!(logs(&[&a.id, "shop/web", "--timestamps"]).ok().starts_with("20"));
    let all = logs(&["-l", "*", "shop/db/0"]).ok();
    [&a, &b]
        .iter()
        .for_each(|device| assert_has(&all, &format!("[{0} db] ready on {0}\n", device.id)));
    logs(&[&a.id, "shop/wbe"]).fails(1, "no container of shop/wbe");
    assert_has(&logs(&[&a.id]).ok(), "INFO workload-passed: shop");

    let mut terminal = Terminal::run(&rig.nats.ctl_command(&["logs", "-l", "*", "shop/web", "-f"]));
    terminal.wait_shown(&format!("[{} web] red\\", b.id));
    let own = Process::spawn(&mut rig.nats.ctl_command(&["logs", &a.id, "-f", "--tail", "1"]));
    own.wait_stdout("workload-passed");
    rig.ctl(&["exec", &a.id, "shop/web", "--", "sh", "-c", "echo later > /proc/1/fd/1"]).ok();
    terminal.wait_shown(&format!("[{} web] later", a.id));
    own.wait_stdout("an operator ran \"sh\" in shop/web/0");
    assert!(!terminal.shown().contains('\x1b'));
    terminal.press("\x03");
    assert_eq!(terminal.wait(), Some(130));
}

fn private_kib(agent: &Agent) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", agent.pid())).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok())
        .unwrap()
}

#[test]
fn a_million_lines_reach_a_slow_reader_whole_and_in_order_and_one_that_vanishes_costs_nothing() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &(quiet("web", "seq 1000000") + "log_size = '200MiB'")));
    wait_until("the last line", || {
        rig.ctl(&["logs", &device.id, "shop", "--tail", "1"]).ok() == "1000000\n"
    });
    let (descriptors, memory) = (device.descriptors(), private_kib(&device));
    let reader = || {
        rig.nats.ctl_command(&["logs", &device.id, "shop"]).stdout(Stdio::piped()).spawn().unwrap()
    };
    let (mut slow, mut vanishing, mut brief) = (reader(), reader(), reader());
    let [mut lines, mut cut, mut few] = [&mut slow, &mut vanishing, &mut brief]
        .map(|child| BufReader::new(child.stdout.take().unwrap()).lines());
    assert_eq!([cut.next(), few.next()].map(|line| line.unwrap().unwrap()), ["1", "1"]);
    drop(few);
    assert!(brief.wait().unwrap().success(), "as `| head` ends it");
    vanishing.kill().and_then(|()| vanishing.wait()).unwrap();

    // For longer than the device waits for a reader that is gone.
    let mut beats = Wire::subscribe(&rig.nats, "fleet.default.up.info.*");
    (0..38).for_each(|_| drop(beats.next()));
    assert!(private_kib(&device) < memory + 1024, "{memory} KiB became {}", private_kib(&device));
    for expected in 1..=1_000_000 {
        assert_eq!(lines.next().unwrap().unwrap(), expected.to_string());
    }
    assert!(lines.next().is_none() && slow.wait().unwrap().success());
    wait_until("its sockets to close", || device.descriptors() <= descriptors);
}

#[test]
fn a_tail_outwaits_a_line_that_is_half_written() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &quiet("web", "true")));
    let id = &rig.podman.running("web")[0].0;
    let path = rig.podman.run(&["inspect", "--format", "{{.HostConfig.LogConfig.Path}}", id]);
    let mut log = std::fs::File::options().append(true).open(path.trim()).unwrap();
    log.write_all(b"2026-01-01T00:00:00.000000000+00:00 stdo").unwrap();
    let tail = || rig.nats.ctl_command(&["logs", &device.id, "shop", "--tail", "1"]);
    let mut waiting = Process::spawn(&mut tail());
    rig.wait_beats(&device, 2);
    log.write_all(b"ut F whole\n").unwrap();
    assert_eq!(waiting.wait().ok(), "whole\n");

    // As a power cut leaves it.
    log.write_all(b"2026-01-01T00:").unwrap();
    run(&mut tail()).fails(1, "try without --tail");
    assert_eq!(rig.ctl(&["logs", &device.id, "shop"]).ok(), "whole\n");
}

#[test]
fn exec_passes_input_output_and_status_and_only_where_it_is_allowed() {
    let rig = Rig::start();
    let (open, closed) = (rig.device("a", "allow = 'exec'"), rig.device("b", ""));
    rig.deploy(&manifest("shop", &(quiet("web", "true") + &quiet("db", "true"))));
    let exec = |device: &Device, args: &[&str]| {
        rig.nats.ctl_command(&[&["exec", &device.id], args].concat())
    };
    let outcome = run(&mut exec(
        &open,
        &["shop/web", "--", "sh", "-c", "echo out; echo err >&2; exit 7", "hunter2"],
    ));
    assert_eq!((outcome.code, &*outcome.out, &*outcome.err), (Some(7), "out\n", "err\n"));
    run(&mut exec(&closed, &["shop/web", "--", "true"])).fails(125, "add \"exec\" to `allow`");
    run(&mut exec(&open, &["shop", "--", "true"])).fails(125, "name one, as in shop/db");
    run(&mut exec(&open, &["shop/web", "-it", "--", "sh"])).fails(125, "not a terminal");
    let missing = run(&mut exec(&open, &["shop/web", "--", "nonesuch"]));
    assert!(matches!(missing.code, Some(125..)) && missing.err.contains("nonesuch"), "{missing:?}");

    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    let input = || std::fs::File::open(rig.dir.write("input", &bytes)).unwrap();
    let copied = exec(&open, &["shop/web", "-i", "--", "cat"]).stdin(input()).output().unwrap();
    assert!(
        copied.status.success() && copied.stdout == bytes,
        "{} bytes, {:?}",
        copied.stdout.len(),
        String::from_utf8_lossy(&copied.stderr)
    );
    assert_eq!(
        run(exec(&open, &["shop/web", "-i", "--", "sh", "-c", "exit 3"]).stdin(input())).code,
        Some(3)
    );

    let mut terminal = Terminal::run(&exec(&open, &["shop/web", "-it", "--", "sh"]));
    terminal.wait_shown("# ");
    let size = |expected| {
        wait_until(expected, || {
            terminal.press("stty size\r");
            terminal.shown().contains(expected)
        })
    };
    size("30 100");
    terminal.resize(40, 120);
    size("40 120");
    terminal.press("sh -c 'echo started$((1+1)); exec sleep 999'\r");
    terminal.wait_shown("started2");
    assert!(!terminal.echoes());
    terminal.press("\x03");
    terminal.wait_shown("^C");
    terminal.press("exit 5\r");
    assert_eq!((terminal.wait(), terminal.echoes()), (Some(5), true));

    let events = rig.ctl(&["get", "events"]).ok();
    assert!(
        events.contains("ran \"cat\" in shop/web/0")
            && events.contains("tried exec")
            && !events.contains("hunter2"),
        "{events}"
    );
}

#[test]
fn a_deleted_pod_is_made_anew_without_counting_as_a_crash_and_top_finds_the_busy_one() {
    let rig = Rig::start();
    let (a, b) = (rig.device("a", ""), rig.device("b", ""));
    let busy = script("busy", "while :; do :; done") + "network = 'none'\ncpus = 0.1\n";
    rig.apply(
        &manifest("shop", &(quiet("web", "true") + "replicas = 2\n" + &busy))
            .replace("probation = 1", "probation = 600"),
        &[],
    )
    .ok();
    rig.ctl(&["wait", "deployment/shop", "--for", "condition=Available"]).ok();
    let before = rig.podman.running(".shop.");
    assert_has(
        &rig.ctl(&["delete", "pod", &a.id, "shop/web/1"]).ok(),
        &format!("pod {}/shop/web/1 deleted", a.id),
    );
    let after =
        wait_for("the new one", || Some(rig.podman.running(".shop.")).filter(|all| all.len() == 6));
    assert_eq!(
        before.iter().zip(&after).map(|(old, new)| old.0 != new.0).collect::<Vec<_>>(),
        [false, false, true, false, false, false]
    );
    assert_eq!(rig.wait_state(&a, "shop", "running")["verdict"], "probation");

    let top = rig.ctl(&["top", "pods", "-o", "json"]).json();
    assert_eq!(
        (top.as_array().unwrap().len(), &top[0]["pod"], &top[1]["pod"]),
        (6, &"shop/busy/0".into(), &"shop/busy/0".into())
    );
    assert!(
        top[0]["cpu_milli"].as_u64() > Some(0)
            && top[5]["cpu_milli"] == 0
            && top[5]["memory_bytes"].as_u64() > Some(0),
        "{top}"
    );
    assert_eq!(rig.ctl(&["top", "pods", "shop", "--device", &b.id]).ok().lines().count(), 4);
    assert_has(&rig.ctl(&["top", "devices"]).ok(), &b.id);
}

#[test]
fn a_command_to_a_device_that_is_away_fails_and_never_runs_later() {
    let rig = Rig::start();
    let device = rig.device("a", "allow = ['exec', 'reboot']");
    rig.deploy(&manifest("shop", &quiet("web", "true")));
    rig.ctl(&["reboot", &device.id])
        .fails(1, "only an agent that runs under the package's system unit");
    let before = rig.podman.running(".shop.");
    let mut following = Process::spawn(&mut rig.nats.ctl_command(&["logs", &device.id, "-f"]));
    following.wait_stdout("agent-started");
    device.signal(Signal::STOP);
    rig.ctl(&["delete", "pod", &device.id, "shop"]).fails(1, "did not answer in 10s");
    for verb in
        [&["logs", &device.id][..], &["reboot", &device.id], &["delete", "pod", &device.id, "shop"]]
    {
        rig.ctl(verb).fails(1, "is offline, last heard");
    }
    rig.ctl(&["exec", &device.id, "shop", "--", "true"]).fails(125, "nothing was sent");
    following.wait().fails(1, "has gone silent");
    device.signal(Signal::CONT);
    rig.wait_beats(&device, 3);
    assert_eq!(rig.podman.running(".shop."), before);
}

#[test]
fn a_container_that_is_between_two_runs_can_be_read_and_deleted() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    rig.deploy(&manifest("job", &(script("once", "echo ran") + "restart = 'on-failure'")));
    rig.wait_workload(&device, "job", "done", |job| job["pods"][0]["state"] == "done");
    let id = || rig.podman.containers(".job.").first().map(|one| one["Id"].clone());
    let first = id().unwrap();
    // A restart passes through this state, which podman words as it does a new container's.
    rig.podman.run(&["init", first.as_str().unwrap()]);
    assert_has(&rig.ctl(&["logs", &device.id, "job"]).ok(), "ran");
    rig.ctl(&["delete", "pod", &device.id, "job"]).ok();
    assert_ne!(id(), Some(first));
}
