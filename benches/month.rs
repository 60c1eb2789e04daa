//! What an idle device sends and receives, set up as `fleetctl init` and `device add` do it: TLS,
//! signatures, a tunnel and one container.

use crate::harness::*;
use crate::heartbeat::own_copy;
use crate::measure::*;
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

/// Six metered heartbeats, and the hourly check of the plan.
const WINDOW: Duration = Duration::from_hours(1);
const MONTH: Duration = Duration::from_hours(30 * 24);

/// It only waits and counts bytes, so it can run beside the other suites.
pub fn begin() -> JoinHandle<[f64; 2]> {
    let (site, podman) = (Site::start(), Podman::serving());
    let agents = [false, true].map(|metered| {
        let settings = format!(
            "[agent]\nmetered = {metered}\nstate_dir = 'state'\n[runtime]\nsocket = {:?}",
            podman.socket()
        );
        let agent = site.add_with(&format!("{metered}-{}", podman.mark), &settings, &[], own_copy);
        agent.wait_ready();
        agent
    });
    let app = site.dir.write("app.toml", manifest("web", &script("web", "exec httpd -f")));
    site.ctl(&["apply", "--wait", "-f", &app]).ok();
    std::thread::spawn(move || {
        let spent = || {
            agents.each_ref().map(|agent| {
                wire_bytes(agent.pid(), site.ports[0]) + wire_bytes(agent.pid(), site.port)
            })
        };
        // Half a heartbeat on, so that jitter doesn't decide how many the window holds.
        sleep(WINDOW / 12);
        let (started, before) = (Instant::now(), spent());
        sleep(WINDOW);
        let (after, share) = (spent(), started.elapsed().div_duration_f64(MONTH));
        // A socket's counters go with it.
        for counter in ["nats_connects_total", "tunnel_connects_total"] {
            assert!(agents.iter().all(|agent| agent.metric(counter) == 1.0), "{counter}");
        }
        drop((agents, podman));
        [0, 1].map(|at| (after[at] - before[at]) / share / 1e6)
    })
}

pub fn finish(counting: JoinHandle<[f64; 2]>) {
    let [usual, metered] = counting.join().unwrap();
    report("30 days at the defaults, from one hour", usual, "MB", Goal::None);
    report("the same with metered = true", metered, "MB", Goal::AtMost(8.0));
}
