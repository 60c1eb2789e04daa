//! Half an hour of heartbeats ten times a second and of constant change, to show what leaks.

use crate::harness::*;
use crate::measure::*;
use std::thread::sleep;
use std::time::{Duration, Instant};

const LENGTH: Duration = Duration::from_mins(30);
const COSTS: [(&str, &str); 3] = [("private memory", "KiB"), ("descriptors", ""), ("tasks", "")];

fn costs(process: &Process, health: u16) -> [f64; 3] {
    let page = http_get(health, "/metrics").unwrap().1;
    let tasks = page.lines().find_map(|line| line.strip_prefix("fleet_")?.split_once("_tasks "));
    let memory = memory_mib(process.pid(), "Anonymous") * 1024.0;
    [memory, process.descriptors() as f64, tasks.unwrap().1.parse().unwrap()]
}

/// The agent and the hub are never restarted. All around them is.
pub fn soak() {
    let page = free_port();
    let (mut site, mut podman) = (Site::serving(&[&format!("--http={page}")]), Podman::serving());
    let id = format!("a-{}", podman.mark);
    let settings = format!(
        "[agent]\nheartbeat_interval = '100ms'\nstate_dir = 'state'\n[runtime]\nsocket = {:?}",
        podman.socket()
    );
    let echo = format!("--target=echo=127.0.0.1:{}", echo_service());
    let agent = site.add(&id, &settings, &["--allow=exec", &echo]);
    let mut neighbour = site.add("b", &QUICK.replace("= 1", "= '100ms'"), &[]);
    let (started, mut samples) = (Instant::now(), Vec::new());
    while started.elapsed() < LENGTH {
        let round = samples.len();
        let (name, web) =
            (format!("app{}", round % 8), script("web", "echo up; exec httpd -f -h /www"));
        for version in [1, 2] {
            let checked = format!(
                "{web}env = {{ V = '{round}.{version}' }}\nhealth = {{ http = '/', port = 80 }}"
            );
            site.ctl(&[
                "apply",
                "--wait",
                "-f",
                &site.dir.write("app.toml", manifest(&name, &checked)),
            ])
            .ok();
        }
        site.ctl(&["label", "device", &id, &format!("round={round}")]).ok();
        site.ctl(&["logs", &id, &name]).ok();
        site.ctl(&["exec", &id, &name, "--", "true"]).ok();
        let (_forward, port) = site.port_forward(&id, "echo");
        assert!((0..50).all(|_| echoes(&visit(port))));
        assert_eq!(get_with(page, "/v1/services", &[]).unwrap().0, 200);
        podman.run(&["kill", "--all"]);
        neighbour.restart();
        site.ctl(&["delete", "deployment", &name, "--yes", "--wait"]).ok();
        if round % 4 == 3 {
            podman.kill_service();
            site.stop_nats(0);
            site.start_nats(0);
            podman.serve();
            agent.wait_ready();
            site.wait_device(&id, "online", |device| device["status"] == "online");
        }
        drop(_forward);
        sleep(seconds(3.0));
        samples.push([costs(&agent, agent.health), costs(site.process(), site.health)]);
        if round % 12 == 0 {
            let [agent, hub] = samples[round].map(|costs| costs[0]);
            println!("  after {:.0?}: the agent has {agent} KiB, the hub {hub}", started.elapsed());
        }
    }
    report(
        "rounds of changes, commands, visitors and crashes",
        samples.len() as f64,
        "",
        Goal::None,
    );
    report("the agent's heartbeats", agent.metric("heartbeats_total"), "", Goal::None);
    // The first third fills the caches.
    let thirds: Vec<_> = samples.rchunks(samples.len() / 3).collect();
    for (process, who) in ["the agent", "the hub"].into_iter().enumerate() {
        for (cost, (what, unit)) in COSTS.into_iter().enumerate() {
            let [last, middle] =
                [0, 1].map(|at| median(thirds[at].iter().map(|one| one[process][cost]).collect()));
            report(&format!("{who}: {what}, in the last third"), last, unit, Goal::None);
            report("  against the middle third", last / middle, "x", Goal::AtMost(1.05));
        }
    }
}
