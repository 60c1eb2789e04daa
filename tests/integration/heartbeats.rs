use crate::harness::*;
use serde_json::json;

const HARMONY: &str = include_str!("../fixtures/harmony.toml");
const INFO: &str = "fleet.default.up.info.*";

#[test]
fn harmonys_config_works_in_a_read_only_container_which_reports_its_own_limits() {
    let nats = Nats::with(&format!("{JETSTREAM}\nauthorization {{ user: device, password: dev }}"));
    let (podman, image) = (Podman::new(), Dir::new());
    image.write("etc/fleet-agent/config.toml", HARMONY.replace("4222", &nats.port.to_string()));
    let mut args = vec!["run", "-d", "--read-only", "--network=host", "--memory=64m", "--cpus=0.5"];
    let binary = format!("-v={AGENT}:/fleet-agent:ro");
    let libraries =
        ["/lib", "/lib64"].into_iter().filter(|path| std::path::Path::new(path).exists());
    let libraries: Vec<String> = libraries.map(|path| format!("-v={path}:{path}:ro")).collect();
    args.extend(libraries.iter().map(String::as_str));
    args.extend([&binary, "--rootfs", image.path().to_str().unwrap(), "/fleet-agent"]);
    podman.run(&args);

    let url = nats.url().replace("//", "//device:dev@");
    let device = wait_for("the device", || {
        nats.ctl(&["--server", &url, "get", "devices", "-o", "json"]).json().get(0).cloned()
    });
    assert_eq!(
        (&device["device_id"], &device["status"]),
        (&json!("vm-device-00"), &json!("online"))
    );
    assert_eq!(device["labels"]["e2e"], "true");
    assert_eq!(device["interval_s"], 30);
    assert_eq!(device["conditions"], json!([]));
    assert_eq!(
        (&device["inventory"]["memory_mib"], &device["inventory"]["cpus"]),
        (&json!(64), &json!(0.5))
    );
    assert!(device["usage"]["memory_mib"].as_u64().unwrap() < 64);
}

#[test]
fn any_client_can_read_heartbeats_from_a_server_without_jetstream() {
    let nats = Nats::with("");
    let mut wire = Wire::subscribe(&nats, "fleet.default.up.info.plain");
    let mut agent = Agent::start(&config("plain", &nats.url(), "[labels]\nexample.com = \"x\""));

    let first = wire.next();
    let uname = |flag| run(&mut command("uname", &[flag])).ok().trim().to_owned();
    assert_eq!(first["inventory"]["kernel"], uname("-r"));
    assert_eq!(first["inventory"]["arch"], uname("-m"));
    assert_eq!(first["inventory"]["hostname"], uname("-n"));
    assert_eq!(first["labels"]["example.com"], "x");
    assert_eq!(first["labels"]["device-id"], "plain");
    assert_eq!(first["state"], "running");
    for measure in ["memory_mib", "disk_mib"] {
        let total = first["inventory"][measure].as_u64().unwrap();
        assert!((1..=total).contains(&first["usage"][measure].as_u64().unwrap()), "{first}");
    }
    let later = wire.next_where(|beat| beat["usage"]["cpu_percent"].is_number());
    assert_eq!(later["instance"], first["instance"]);

    let listing = nats.ctl(&["get", "devices"]);
    assert_has(&listing.err, "no JetStream");
    assert_has(&listing.ok(), "plain    online");

    agent.end(Signal::TERM).ok();
    wire.next_where(|beat| beat["state"] == "stopping");
    assert!(!agent.dir.path().join("state").exists());
}

#[test]
fn the_first_listing_shows_devices_that_were_already_running() {
    let mut nats = Nats::start();
    let agent = Agent::start(&slow_config("early", &nats.url(), ""));
    agent.wait_ready();
    nats.wait_status("early", "online");
    nats.wipe();
    wait_until("a second connection", || agent.metric("nats_connects_total") == 2.0);
    nats.wait_status("early", "online");
}

#[test]
fn a_device_goes_from_online_to_stopped_or_offline() {
    let nats = Nats::start();
    let mut agent = Agent::start(&config("d", &nats.url(), ""));
    nats.wait_status("d", "online");
    agent.end(Signal::TERM).ok();
    nats.wait_status("d", "stopped");
    agent.restart();
    nats.wait_status("d", "online");
    agent.end(Signal::KILL);
    nats.wait_status("d", "offline");
}

#[test]
fn a_change_is_sent_promptly_and_no_change_is_not() {
    let nats = Nats::start();
    let mut wire = Wire::subscribe(&nats, INFO);
    let agent = Agent::start(&slow_config("d", &nats.url(), "[labels]\nstep = 0"));
    wire.next();
    agent
        .dir
        .write("config.toml", slow_config("d", &nats.url(), "# a comment\n[labels]\nstep = 0"));
    for _ in 0..3 {
        agent.signal(Signal::HUP);
        agent.get("/healthz");
    }
    agent.dir.write("config.toml", slow_config("d", &nats.url(), "[labels]\nstep = 1"));
    assert_eq!(wire.next()["labels"]["step"], "1");
}

#[test]
fn a_flood_of_roll_calls_is_throttled() {
    let nats = Nats::start();
    let mut wire = Wire::subscribe(&nats, INFO);
    let started = std::time::Instant::now();
    let _agent = Agent::start(&slow_config("d", &nats.url(), ""));
    wire.next();
    for _ in 0..200 {
        wire.publish("fleet.default.down.rollcall", "");
        std::thread::sleep(seconds(0.005));
    }
    wire.next();
    assert!(wire.drain().len() as u64 <= 3 + started.elapsed().as_secs());
}

#[test]
fn a_full_or_read_only_disk_is_a_condition_and_heartbeats_go_on() {
    let nats = Nats::start();
    let mount = "mkdir state; mount -t tmpfs -o size=8m none state";
    let agent = Agent::start_in_namespace(&config("d", &nats.url(), ""), mount);
    let healthy = nats.wait_status("d", "online");
    assert_eq!((codes(&healthy), &healthy["inventory"]["disk_mib"]), (vec![], &json!(8)));
    agent.in_namespace("head -c 8M /dev/zero > state/filler");
    nats.wait_device("d", "disk-low", |device| codes(device) == ["disk-low"]);
    assert_eq!(agent.wait_condition("warning disk-low").0, 200);
    agent.in_namespace("rm state/filler; mount -o remount,ro state");
    nats.wait_device("d", "disk-read-only", |device| codes(device) == ["disk-read-only"]);
    agent.in_namespace("mount -o remount,rw state");
    nats.wait_device("d", "no condition", |device| codes(device).is_empty());
}

#[test]
fn a_pis_serial_model_heat_and_undervoltage_reach_the_operator() {
    let nats = Nats::start();
    let board = "mount -t tmpfs none /sys; mkdir -p /sys/firmware/devicetree/base /sys/class/hwmon/hwmon0 /sys/class/hwmon/hwmon1
        printf '10000000a1b2c3d4\\0' > /sys/firmware/devicetree/base/serial-number
        printf 'Raspberry Pi 4\\0' > /sys/firmware/devicetree/base/model
        (cd /sys/class/hwmon; echo cpu_thermal > hwmon0/name; echo 61320 > hwmon0/temp1_input
         echo rpi_volt > hwmon1/name; echo 1 > hwmon1/in0_lcrit_alarm)";
    let _agent = Agent::start_in_namespace(
        &config("", &nats.url(), "").replace("device_id = \"\"", ""),
        board,
    );
    let device = nats.wait_status("board-10000000a1b2c3d4", "online");
    assert_eq!(device["inventory"]["model"], "Raspberry Pi 4");
    assert_eq!(device["usage"]["temperature_c"], 61.3);
    assert_eq!(codes(&device), ["undervoltage"]);
}

#[test]
fn an_idle_agent_writes_and_logs_nothing() {
    let nats = Nats::start();
    let mut wire = Wire::subscribe(&nats, INFO);
    let agent = Agent::start_in_namespace(&config("d", &nats.url(), ""), NO_ACCESS_TIMES);
    agent.wait_log("connected to");
    let written = || (agent.bytes_written(), agent.log());
    wire.next();
    let before = written();
    (0..4).for_each(|_| drop(wire.next()));
    assert_eq!(written(), before);
    assert_eq!(std::fs::read_dir(agent.dir.path()).unwrap().count(), 1);
}

#[test]
fn a_cloned_card_is_flagged_and_a_restart_is_not() {
    let nats = Nats::start();
    let mut original = Agent::start(&config("twin", &nats.url(), ""));
    let first = nats.wait_status("twin", "online");
    original.restart();
    let second = nats.wait_device("twin", "a new instance", |d| d["instance"] != first["instance"]);
    assert_eq!(second["duplicate_id"], false);

    let mut clone = Agent::start(&config("twin", &nats.url(), ""));
    nats.wait_device("twin", "the flag", |device| device["duplicate_id"] == true);
    wait_until("the flag in the table", || {
        nats.ctl(&["get", "devices"]).ok().contains("duplicate-id")
    });
    clone.end(Signal::TERM).ok();
    nats.wait_device("twin", "no flag", |d| d["duplicate_id"] == false && d["status"] == "online");
}
