//! The controller between a real API server and a large fleet of devices from `load/`.

use crate::harness::*;
use crate::measure::*;
use crate::simulated::{OURS, Talker};
use serde_json::json;
use std::thread::sleep;
use std::time::Instant;

const DEPLOYMENTS: usize = 100;
/// Three heartbeats of each device.
const REST_SECONDS: f64 = 90.0;

pub fn controller() {
    let devices = std::env::var("DEVICES").map_or(10_000, |size| size.parse().unwrap());
    println!("  {devices} simulated devices, {DEPLOYMENTS} FleetDeployments");
    Namespace::new().enter(|| measure(devices));
}

/// One for each site, and one for all devices.
fn resources() -> String {
    let all = (0..DEPLOYMENTS).map(|index| {
        let mut spec = json!({ "manifest": { "probation": 0, "containers": { "app": { "image": IMAGE } } } });
        match index + 1 == DEPLOYMENTS {
            true => spec["allDevices"] = true.into(),
            false => spec["targetSelector"] = json!({ "matchLabels": { "site": index.to_string() } }),
        }
        let metadata = json!({ "name": format!("app-{index}"), "namespace": "shops" });
        json!({ "apiVersion": "fleet-agent.internal/v1alpha1", "kind": "FleetDeployment", "metadata": metadata, "spec": spec })
    });
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(all) }).to_string()
}

/// Gives the seconds that it took, which may be many.
fn time_until(mut holds: impl FnMut() -> bool) -> f64 {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < DEADLINE * 10);
        sleep(seconds(0.5));
    }
    started.elapsed().as_secs_f64()
}

/// By the API server's own count, of every kind that the controller may write but its Lease.
fn writes(kube: &Kube) -> f64 {
    let has = |line: &str, key: &str, values: &[&str]| {
        values.iter().any(|one| line.contains(&format!("{key}=\"{one}\"")))
    };
    let page = kube.ctl("get --raw /metrics").ok();
    let lines = page.lines().filter(|line| {
        line.starts_with("apiserver_request_total{")
            && has(line, "resource", &["devices", "fleetdeployments", "events"])
            && !has(line, "verb", &["GET", "LIST", "WATCH"])
    });
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// The peer is a watch by `fleetctl`, which sees the same heartbeat.
fn label(site: &Site, kube: &Kube) {
    let id = "till-00007";
    let ours = Talker::spawn(&mut kube.command(&["get", "device", id, "--watch", "--show-labels"]));
    let peer = Talker::spawn(&mut site.ctl_command(&["get", "devices", id, "--watch"]));
    let times = (0..9).map(|round| {
        sleep(seconds(3.0));
        let label = format!("round={round}");
        let mut setter = Process::spawn(&mut site.ctl_command(&["label", "device", id, &label]));
        let started = Instant::now();
        let wait = |watch: &Talker| {
            watch.lines_with(&label, 1);
            started.elapsed().as_secs_f64()
        };
        let times = [wait(&peer), wait(&ours)];
        setter.wait().ok();
        times
    });
    let (peer, ours): (Vec<_>, Vec<_>) = times.map(|[peer, ours]| (peer, ours)).unzip();
    let slowest = ours.iter().copied().fold(0.0, f64::max);
    let [peer, ours] = [peer, ours].map(median);
    report("from starting `fleetctl label` until kubectl shows it", ours, "s", Goal::AtMost(2.0));
    report("the slowest of nine", slowest, "s", Goal::None);
    report(
        "until kubectl shows it / until `fleetctl get --watch` does",
        ours / peer,
        "x",
        Goal::None,
    );
}

fn measure(devices: usize) {
    let (site, kube) = (Site::start(), Kube::start());
    let [model, login] = ["devices", "k8s"].map(|name| site.dir.join(name));
    site.ctl(&["device", "add", "model", "--out", &model]).ok();
    site.ctl(&["operator", "add", "k8s", "--out", &login]).ok();
    kube.add_namespace("shops");
    kube.add_definitions();
    kube.apply(&site.ctl(&["render", "controller", "-n", "shops", "--dir", &login]).ok());
    kube.apply(&resources());
    let mut first = kube.run_pod("shops", "fleet-controller", &[]);
    time_until(|| first.metric("reason=\"NoDevices\"") == DEPLOYMENTS as f64);
    first.process.end(Signal::TERM).ok();

    let args = ["--keys", &site.key(""), "--model", &format!("{model}/config.toml")];
    let load = Talker::spawn(command(OURS.load, &args).args(["--devices", &devices.to_string()]));
    load.lines_with(" plan ", devices);
    sleep(seconds(30.0));
    let pod = kube.run_pod("shops", "fleet-controller", &[]);
    let is_settled = || {
        pod.metric("controller_devices ") == devices as f64
            && pod.metric("devices_behind") == 0.0
            && pod.metric("reason=\"Ready\"") == DEPLOYMENTS as f64
    };
    report(
        "from its start until every device has its resource",
        time_until(is_settled),
        "s",
        Goal::None,
    );

    sleep(seconds(10.0));
    let pid = pod.process.pid();
    let (started, written, used) = (Instant::now(), writes(&kube), cpu_time(pid));
    assert!(written >= devices as f64);
    sleep(seconds(REST_SECONDS));
    let share = (cpu_time(pid) - used).div_duration_f64(started.elapsed());
    report(
        "writes while nothing changes, but for its Lease",
        writes(&kube) - written,
        "",
        Goal::AtMost(0.0),
    );
    report("idle: CPU", share * 100.0, "%", Goal::None);
    report("idle: memory", memory_mib(pid, "Rss") * 1.048_576, "MB", Goal::AtMost(200.0));
    label(&site, &kube);

    let change = r#"{"spec":{"manifest":{"probation":1}}}"#;
    let started = Instant::now();
    for name in ["app-0", "app-1"] {
        kube.ctl(&format!("-n shops patch fd {name} --type merge -p {change}")).ok();
    }
    kube.ctl("-n shops wait --for condition=Ready fd/app-0 fd/app-1 --timeout 85s").ok();
    report(
        "two changes for a site each, until both are Ready",
        started.elapsed().as_secs_f64(),
        "s",
        Goal::None,
    );
    report("memory at its peak", peak_mb(pid), "MB", Goal::AtMost(200.0));
    assert!(!pod.process.log().contains("no longer leading"));
}
