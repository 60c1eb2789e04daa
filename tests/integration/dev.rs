use crate::harness::*;

#[test]
fn the_demo_fleet_follows_its_own_suggestions_and_leaves_nothing_behind() {
    let temporary = Dir::new();
    let mut dev = Process::spawn(command(FLEETCTL, &["dev"]).env("TMPDIR", temporary.path()));
    dev.wait_stdout("Ctrl-C");
    let printed = dev.stdout();
    assert_eq!(printed.matches("online").count(), 3);

    let suggestions = printed.lines().filter(|line| {
        line.starts_with("  ") && !line.contains("--watch") && !line.contains("port-forward")
    });
    let script = suggestions.collect::<Vec<_>>().join("\n");
    let shown = run(&mut command("sh", &["-ec", &script])).ok();
    for expected in [
        "Device:       demo-1",
        "Hello from demo-1 in paris",
        "2 rolled-back",
        "health,web.http",
        "HTTP/1.0 200 OK",
    ] {
        assert_has(&shown, expected);
    }

    let page = printed
        .split_once("See it at http://127.0.0.1:")
        .unwrap()
        .1
        .split('/')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    wait_until("the page's data", || {
        get_with(page, "/v1/service/web", &[]).is_some_and(|(_, all)| all.contains("demo-1"))
    });

    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", dev.pid())).unwrap();
    assert_eq!(children.split_whitespace().count(), 6);
    dev.end(Signal::INT).ok();
    assert!(
        children.split_whitespace().all(|pid| !std::path::Path::new("/proc").join(pid).exists())
    );
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[test]
fn without_podman_the_demo_says_so_and_goes_on() {
    let mut dev =
        Process::spawn(command(FLEETCTL, &["dev", "--devices", "1"]).env("PATH", "/nowhere"));
    dev.wait_stdout("Ctrl-C");
    assert_has(&dev.end(Signal::INT).err, "no containers in this demo");
}
