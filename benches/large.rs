//! A fleet of 100,000, nearly all of which share one connection to a real server.

use crate::harness::*;
use crate::measure::*;
use crate::simulated::*;
use std::thread::sleep;
use std::time::Instant;

const DEVICES: usize = 100_000;
/// Ten for each site.
const AGENTS: usize = 990;

pub fn large() {
    println!(
        "  {DEVICES} devices. {AGENTS} are simulated agents, and the others repeat what those publish, over one connection."
    );
    Namespace::new().enter(|| {
        let mut fleet = Simulated::start(OURS, DEPLOYMENTS);
        let load = fleet.load(AGENTS, &["--echoed-to", &DEVICES.to_string()]);
        load.last_of(" plan ", AGENTS);
        let admin = fleet.site.admin();
        let info =
            |stream: &str| admin.ask_json(&format!("$JS.API.STREAM.INFO.{stream}_default"), "");
        // By then the server has four heartbeats of each.
        sleep(seconds(100.0));
        wait_until("all heartbeats", || info("FLEET_INFO")["state"]["messages"] == 4 * DEVICES);
        let pids = [fleet.site.process().pid(), fleet.site.server(0).pid()];
        let [hub, server] = cpu_percent(pids, seconds(60.0));
        report("the hub, idle: CPU", hub, "%", Goal::None);
        report("nats-server, idle: CPU", server, "%", Goal::None);

        let [time, memory] = fleet.list(DEVICES);
        report("get devices -l", time, "s", Goal::AtMost(3.0));
        report("get devices -l: memory at its peak", memory, "MB", Goal::AtMost(300.0));
        for (words, text, count) in [
            ("get devices", " online ", DEVICES),
            ("get deployments", "app-", DEPLOYMENTS),
            ("get events", "till-", 100),
        ] {
            let [time, memory] = fleet.time(words, text, count, 1);
            report(words, time, "s", Goal::None);
            report(&format!("{words}: memory at its peak"), memory, "MB", Goal::None);
        }
        page(fleet.http);
        report(
            "apply --wait of a new version on every device",
            fleet.change_all(DEVICES),
            "s",
            Goal::None,
        );
        report("the hub: memory at its peak", peak_mb(pids[0]), "MB", Goal::AtMost(1000.0));
        report("nats-server: memory at its peak", peak_mb(pids[1]), "MB", Goal::None);
        for (what, stream) in [("heartbeats", "FLEET_INFO"), ("events", "FLEET_EVENTS")] {
            report(
                &format!("stored {what}"),
                info(stream)["state"]["bytes"].as_f64().unwrap() / 1e6,
                "MB",
                Goal::None,
            );
        }
        fleet.site.stop(Signal::KILL);
        fleet.site.resume();
        timed("a restarted hub, until it has read the fleet", || {
            fleet.site.process().wait_log("fleet default loaded")
        });
    });
}

fn timed(what: &str, work: impl FnOnce()) {
    let started = Instant::now();
    work();
    report(what, started.elapsed().as_secs_f64(), "s", Goal::None);
}

fn page(port: u16) {
    let browser = Browser::start();
    timed("the page, until its headline", || {
        browser.open(&format!("http://127.0.0.1:{port}/"));
        browser.wait_text("Nothing is wrong with 100,000 devices");
    });
    browser.eval("void new PerformanceObserver((all) => all.getEntries().forEach((one) => window.longest = Math.max(window.longest ?? 0, one.duration))).observe({ type: 'longtask' })");
    sleep(seconds(15.0));
    report(
        "its longest pause while it follows the fleet",
        browser.eval("(window.longest ?? 0) / 1000").as_f64().unwrap(),
        "s",
        Goal::None,
    );
    let is_at =
        |section: &str| browser.count(&format!("nav a[aria-current][href='#/{section}']")) == 1;
    let views: [(&str, &str, &dyn Fn() -> bool); 4] = [
        ("a search by a selector", "#/?q=site%3D7", &|| {
            browser.text().contains("50 of 1,011 devices")
        }),
        ("one device", "#/device/till-54321", &|| browser.text().contains("Inventory")),
        ("the deployments", "#/deployments", &|| is_at("deployments")),
        ("the events", "#/events", &|| is_at("events")),
    ];
    for (what, address, is_shown) in views {
        timed(what, || {
            browser.eval(&format!("location.hash = {address:?}"));
            wait_until(what, is_shown);
        });
    }
    drop(browser);
    timed("/metrics", || {
        drop(
            run(&mut command("curl", &["-sfo/dev/null", &format!("127.0.0.1:{port}/metrics")]))
                .ok(),
        )
    });
}
