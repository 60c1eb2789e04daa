//! What `sync_interval: always` costs a server that hears 10,000 devices. It needs `NATS_SERVER` 2.10 or later.

use crate::harness::*;
use crate::measure::*;
use serde_json::json;
use std::time::{Duration, Instant};

const DEVICES: u32 = 10_000;
const INTERVAL: Duration = Duration::from_secs(30);

fn beat(wire: &mut Wire, number: u32) {
    wire.beat(&format!("d{number}"), json!({ "no_runtime": true, "padding": "x".repeat(700) }));
}

fn measure(setting: &str) -> [f64; 4] {
    let nats = Nats::with(&format!("jetstream {{\nstore_dir: store\n{setting}\n}}"));
    nats.devices();
    let (mut wire, login) = (Wire::connect(&nats), nats.login());
    let stored =
        || login.ask_json("$JS.API.STREAM.INFO.FLEET_INFO_default", "")["state"]["last_seq"].take();
    // The fifth round replaces the first, as every later one does.
    let bursts = (1..=5).map(|round| {
        let started = Instant::now();
        (0..DEVICES).for_each(|number| beat(&mut wire, number));
        while stored() != round * DEVICES {
            assert!(started.elapsed() < DEADLINE, "heartbeats were dropped");
            std::thread::sleep(seconds(0.02));
        }
        started.elapsed().as_secs_f64()
    });
    let burst = Vec::from_iter(bursts)[4];
    let (started, cpu, written) = (Instant::now(), cpu_time(nats.pid()), bytes_written(nats.pid()));
    let mut writes = Vec::new();
    for number in 0..DEVICES {
        std::thread::sleep((INTERVAL * number / DEVICES).saturating_sub(started.elapsed()));
        beat(&mut wire, number);
        if number % 100 == 0 {
            let asked = Instant::now();
            login.ask("$KV.fleet_default.head", "x");
            writes.push(asked.elapsed().as_secs_f64() * 1e3);
        }
    }
    let share = (cpu_time(nats.pid()) - cpu).div_duration_f64(started.elapsed()) * 100.0;
    let rate = (bytes_written(nats.pid()) - written) / started.elapsed().as_secs_f64() / 1e6;
    [share, rate, median(writes), burst]
}

pub fn cost() {
    let program = std::env::var("NATS_SERVER").unwrap_or("nats-server".into());
    if run(&mut command(&program, &["-v"])).ok().contains("v2.9.") {
        return println!("not measured: set NATS_SERVER to a build of 2.10 or later");
    }
    let [lazy, synced] = ["", "sync_interval: always"].map(measure);
    let figures = [
        ("CPU", "%"),
        ("written", "MB/s"),
        ("a write of the bucket", "ms"),
        ("all report at once", "s"),
    ];
    for (index, (what, unit)) in figures.into_iter().enumerate() {
        report(&format!("{what}, by default"), lazy[index], unit, Goal::None);
        report(&format!("{what}, synced"), synced[index], unit, Goal::None);
    }
}
