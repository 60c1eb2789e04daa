use crate::harness::*;

#[test]
fn the_demo_fleet_follows_its_own_suggestions_and_leaves_nothing_behind() {
    let temporary = Dir::new();
    let mut dev = Process::spawn(command(FLEETCTL, &["dev"]).env("TMPDIR", temporary.path()));
    dev.wait_stdout("Ctrl-C");
    let printed = dev.stdout();
    assert_eq!(printed.matches("online").count(), 3);

    let suggestions =
        printed.lines().filter(|line| line.starts_with("  ") && !line.contains("--watch"));
    let script = suggestions.collect::<Vec<_>>().join("\n");
    assert_has(&run(&mut command("sh", &["-ec", &script])).ok(), "Device:       demo-1");

    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", dev.pid())).unwrap();
    assert_eq!(children.split_whitespace().count(), 4);
    dev.end(Signal::INT).ok();
    assert!(
        children.split_whitespace().all(|pid| !std::path::Path::new("/proc").join(pid).exists())
    );
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}
