//! `make hot-code`: lists the functions that an idle agent runs, for the linker to put side by side.

use crate::harness::*;
use crate::simulated::{OURS, Simulated};
use std::collections::BTreeSet;
use std::thread::sleep;

const LIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cross/hot-code.txt");

/// The agent must have its symbols. At a heartbeat a second, its rarer chores come round within a minute.
pub fn record() {
    let (mut fleet, podman, dir) = (Simulated::start(OURS, 1), Podman::serving(), Dir::new());
    let settings = format!(
        "[agent]\nheartbeat_interval = 1\nstate_dir = 'state'\n[runtime]\nsocket = {:?}\n[tunnel]\nping_interval = 2",
        podman.socket()
    );
    let counts = dir.join("counts");
    let agent = fleet.site.add_with(&format!("a-{}", podman.mark), &settings, &[], |_, launch| {
        let output = format!("--callgrind-out-file={counts}");
        let mut traced = command(
            "valgrind",
            &["--tool=callgrind", "--demangle=no", "--compress-strings=no", &output, AGENT],
        );
        traced.args(launch.get_args());
        *launch = traced;
    });
    agent.wait_ready();
    let app = manifest(
        "web",
        &format!("{}health = {{ http = '/', port = 80 }}", web(free_port(), "hello")),
    );
    fleet.site.ctl(&["apply", "--wait", "-f", &dir.write("app.toml", app)]).ok();
    let control =
        |flag| run(&mut command("callgrind_control", &[flag, &agent.pid().to_string()])).ok();
    sleep(seconds(25.0));
    control("--zero");
    let for_others = fleet.manifest(0);
    fleet.site.ctl(&["apply", "-f", &for_others]).ok();
    agent.wait_ready();
    sleep(seconds(65.0));
    control("--dump");
    let counts = std::fs::read_to_string(format!("{counts}.1")).unwrap();
    let names = BTreeSet::from_iter(
        counts.lines().filter_map(|line| line.strip_prefix("fn=")).filter_map(pattern),
    );
    assert!(names.len() > 100, "the agent has no symbols");
    std::fs::write(LIST, String::from_iter(names.iter().map(|name| format!("{name}\n")))).unwrap();
    println!("  {} functions are in {LIST}", names.len());
}

/// The symbol of a C function, or of a Rust function with `*` for the hash that changes with each build.
fn pattern(symbol: &str) -> Option<String> {
    match symbol.rsplit_once("17h").filter(|_| symbol.starts_with("_ZN")) {
        Some((stem, _)) => Some(format!("{stem}17h*")),
        None => {
            let is_plain = symbol.chars().all(|one| one.is_ascii_alphanumeric() || one == '_');
            (is_plain && !symbol.starts_with("0x")).then(|| symbol.into())
        }
    }
}
