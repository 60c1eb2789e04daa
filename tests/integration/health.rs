use crate::harness::*;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;

#[test]
fn losing_nats_fails_readiness_but_not_liveness() {
    let mut nats = Nats::with("");
    let agent = Agent::start(&config("d", &nats.url(), ""));
    agent.wait_ready();
    nats.stop();
    assert_eq!(agent.wait_condition("nats-unreachable").0, 503);
    assert_eq!(agent.get("/healthz").0, 200);
    assert_eq!(agent.metric("condition{code=\"nats-unreachable\"}"), 1.0);
    assert_eq!(agent.metric("ready"), 0.0);
    nats.resume();
    agent.wait_ready();
    assert_eq!(agent.get("/nothing").0, 404);
}

#[test]
fn promtool_accepts_the_metrics() {
    let nats = Nats::with("");
    let agent = Agent::start(&config("d", &nats.url(), ""));
    wait_until("a heartbeat", || agent.metric("heartbeats_total") >= 1.0);
    let page = std::fs::File::open(agent.dir.write("page", agent.get("/metrics").1)).unwrap();
    run(command("promtool", &["check", "metrics"]).stdin(page)).ok();
}

#[test]
fn idle_clients_cannot_lock_a_probe_out() {
    let agent = Agent::start(&config("d", &format!("127.0.0.1:{}", free_port()), ""));
    agent.get("/healthz");
    let _idle: Vec<_> =
        (0..120).map(|_| TcpStream::connect(("127.0.0.1", agent.health)).unwrap()).collect();
    assert_eq!(http_get(agent.health, "/healthz").unwrap().0, 200);
    assert!(std::fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().count() < 90);
}

#[test]
fn a_taken_port_costs_only_the_endpoint() {
    let (nats, port, dir) = (Nats::start(), free_port(), Dir::new());
    let squatter = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let path = dir.write("config.toml", config("d", &nats.url(), ""));
    let _agent = Process::spawn(&mut command(
        AGENT,
        &["--config", &path, "--debug-addr", &format!(":{port}")],
    ));
    nats.wait_device("d", "the condition", |device| codes(device) == ["health-listen-failed"]);
    drop(squatter);
    wait_until("the endpoint", || http_get(port, "/readyz") == Some((200, "ok\n".into())));
}

#[test]
fn systemd_hears_ready_status_watchdog_reload_and_stop() {
    let (mut nats, dir) = (Nats::stopped(""), Dir::new());
    let socket = UnixDatagram::bind(dir.join("notify")).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    let expect = |text: &str| {
        wait_until(text, || {
            let mut message = [0; 4096];
            let length = socket.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..length]).contains(text)
        });
    };
    let path = dir.write("config.toml", config("d", &nats.url(), ""));
    let mut launch =
        command("sh", &["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh", AGENT, "--config", &path]);
    let agent = Process::spawn(
        launch.env("NOTIFY_SOCKET", dir.join("notify")).env("WATCHDOG_USEC", "3000000"),
    );
    expect("READY=1");
    expect("STATUS=nats-unreachable");
    expect("WATCHDOG=1");
    nats.resume();
    expect(&format!("STATUS=connected to {}", nats.url()));
    agent.signal(Signal::HUP);
    expect("RELOADING=1");
    expect("READY=1");
    agent.signal(Signal::TERM);
    expect("STOPPING=1");
}

#[test]
fn logs_come_as_json_at_the_level_asked_for() {
    let url = format!("127.0.0.1:{}", free_port());
    let mut agent = Agent::start_with(&config("d", &url, ""), |_, command| {
        command.args(["--log-format", "json"]).env("RUST_LOG", "warn");
    });
    agent.wait_log("nats-unreachable");
    for line in agent.end(Signal::INT).err.lines() {
        assert_eq!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"], "warn");
    }
}

#[test]
fn logs_carry_priorities_when_standard_error_is_the_journal() {
    let script = "JOURNAL_STREAM=$(stat -Lc %d:%i /dev/stderr) exec \"$0\" --config /nonexistent";
    assert!(run(&mut command("sh", &["-c", script, AGENT])).err.starts_with("<3>/nonexistent: "));
}
