//! What passes through the tunnel, by the gateway's own listener and by `port-forward`.

use crate::harness::*;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

/// A device with one target, reached in one hop and in two.
struct Ways {
    forwarder: Process,
    agent: Agent,
    hub: Hub,
    ports: [u16; 2],
}

fn ways_to(service: u16) -> Ways {
    let direct = free_port();
    let hub = Hub::start(&[(direct, "a/app")]);
    let agent = hub.device("a", &[("app", service)]);
    let (forwarder, relayed) = hub.port_forward("a", "app");
    Ways { forwarder, agent, hub, ports: [direct, relayed] }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}

fn reset(stream: TcpStream) {
    socket2::SockRef::from(&stream).set_linger(Some(seconds(0.0))).unwrap();
}

/// Sends for ever if the first byte says so, in pieces of that size, and otherwise echoes.
fn flood_or_echo() -> u16 {
    service(|mut stream| {
        let mut first = [0];
        stream.peek(&mut first)?;
        let piece = match first {
            [b'L'] => vec![7; 65536],
            [b'T'] => vec![7; 3],
            _ => return io::copy(&mut &stream, &mut &stream).map(drop),
        };
        loop {
            stream.write_all(&piece)?;
        }
    })
}

#[test]
fn large_transfers_are_byte_exact_both_ways_at_once_and_audited() {
    let (ways, sent) = (ways_to(echo_service()), noise(48 << 20));
    for port in ways.ports {
        let (stream, mut received) = (visit(port), Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap()
            });
            (&stream).read_to_end(&mut received).unwrap();
        });
        assert!(received == sent, "{} of {} bytes", received.len(), sent.len());
    }
    let audit = format!("device=a target=app to_device={0} from_device={0}", sent.len());
    wait_until("both audit lines", || ways.hub.process().log().matches(&audit).count() == 2);
    assert_has(&ways.hub.process().log(), "stream who=admin@127.0.0.1:");
    assert_eq!(ways.agent.metric("tunnel_received_bytes_total"), 2.0 * sent.len() as f64);
}

#[test]
fn either_side_can_finish_first_and_still_hear_the_other() {
    let (heard, hearing) = std::sync::mpsc::channel();
    let ways = ways_to(service(move |mut stream| {
        let mut request = vec![0];
        stream.read_exact(&mut request)?;
        if request == b"S" {
            stream.shutdown(Shutdown::Write)?;
        }
        stream.read_to_end(&mut request)?;
        heard.send(request.len()).unwrap();
        thread::sleep(seconds(0.2));
        stream.write_all(b"late answer")
    }));
    for port in ways.ports {
        let mut stream = visit(port);
        stream.write_all(b"Visitor first").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(
            (io::read_to_string(&stream).unwrap(), hearing.recv_timeout(DEADLINE).unwrap()),
            ("late answer".into(), 13)
        );

        let mut stream = visit(port);
        stream.write_all(b"S").unwrap();
        assert_eq!(io::read_to_string(&stream).unwrap(), "");
        stream.write_all(&noise(9 << 20)).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(hearing.recv_timeout(DEADLINE).unwrap(), 1 + (9 << 20));
    }
    let script =
        format!("(printf S; sleep 1; head -c 9000000 /dev/zero) | {FLEETCTL} connect a app");
    run(command("sh", &["-c", &script]).env("FLEETCTL_HOME", ways.hub.dir.path())).ok();
    assert_eq!(hearing.recv_timeout(DEADLINE).unwrap(), 9_000_001);
}

#[test]
fn connect_succeeds_only_once_the_gateway_has_all_of_its_input() {
    let (heard, hearing) = std::sync::mpsc::channel();
    let ways = ways_to(service(move |mut stream| {
        stream.write_all(b"go on").and_then(|()| stream.shutdown(Shutdown::Write))?;
        heard.send(io::read_to_string(stream)?).map_err(io::Error::other)
    }));
    let upload_to_a_frozen_gateway = |then: Signal| {
        let (input, mut typed) = io::pipe().unwrap();
        let mut connect =
            Process::spawn(ways.hub.ctl_command(&["connect", "a", "app"]).stdin(input));
        connect.wait_stdout("go on");
        ways.hub.process().signal(Signal::STOP);
        typed.write_all(b"the end").map(|()| drop(typed)).unwrap();
        thread::sleep(seconds(1.0));
        assert!(connect.is_running(), "it left its input in a socket's buffer");
        ways.hub.process().signal(then);
        connect.wait()
    };
    upload_to_a_frozen_gateway(Signal::CONT).ok();
    assert_eq!(hearing.recv_timeout(DEADLINE).unwrap(), "the end");
    upload_to_a_frozen_gateway(Signal::KILL).fails(1, "the tunnel was lost");
}

#[test]
fn a_killed_end_or_a_stream_that_never_opened_is_a_reset_too() {
    let (ended, endings) = std::sync::mpsc::channel();
    let mut ways = ways_to(service(move |stream| {
        let outcome = io::copy(&mut &stream, &mut &stream);
        ended.send(outcome.as_ref().err().map(io::Error::kind)).unwrap();
        outcome.map(drop)
    }));
    let is_reset = |mut stream: TcpStream| {
        stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
    };
    // The reset may come so soon that the connecting itself reports it.
    let turns_away = |port: u16| {
        TcpStream::connect(("127.0.0.1", port))
            .map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, is_reset)
    };
    let held = ways.ports.map(visit);
    assert!(held.iter().all(echoes));
    ways.agent.end(Signal::KILL);
    assert_eq!(endings.recv_timeout(DEADLINE).unwrap(), Some(ErrorKind::ConnectionReset));
    assert!(held.into_iter().all(is_reset) && ways.ports.into_iter().all(turns_away));
    ways.hub.stop(Signal::KILL);
    assert!(turns_away(ways.ports[1]));
}

#[test]
fn many_uploads_to_a_slow_reader_all_arrive() {
    let ways = ways_to(service(|mut stream| {
        let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
        while let count @ 1.. = stream.read(&mut buffer)? {
            total += count;
            thread::sleep(seconds(0.01));
        }
        write!(stream, "{total}")
    }));
    thread::scope(|scope| {
        for port in ways.ports.repeat(5) {
            scope.spawn(move || {
                let mut stream = visit(port);
                stream
                    .write_all(&vec![0; 16_000_000])
                    .and_then(|()| stream.shutdown(Shutdown::Write))
                    .unwrap();
                assert_eq!(io::read_to_string(stream).unwrap(), "16000000");
            });
        }
    });
}

#[test]
fn a_reset_arrives_as_one_after_what_came_before_it() {
    let ways = ways_to(service(|mut stream| {
        stream.read_exact(&mut [0])?;
        stream.write_all(b"half an answer").map(|()| reset(stream))
    }));
    let ask = |port: u16| {
        let (mut stream, mut answer) = (visit(port), Vec::new());
        stream.write_all(b"?").unwrap();
        assert_eq!(stream.read_to_end(&mut answer).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(answer, b"half an answer");
    };
    // Under load, the answer and the reset reach the gateway together.
    thread::scope(|scope| {
        for port in ways.ports.repeat(12) {
            scope.spawn(move || (0..20).for_each(|_| ask(port)));
        }
    });
}

#[test]
fn stalled_readers_hold_up_nobody_and_keep_their_place() {
    let ways = ways_to(flood_or_echo());
    for port in ways.ports {
        let stalled: Vec<TcpStream> = b"LLLLLLLLLLT"
            .iter()
            .map(|kind| {
                let mut stream = visit(port);
                stream.write_all(&[*kind]).map(|()| stream).unwrap()
            })
            .collect();
        let before = ways.agent.metric("tunnel_sent_bytes_total");
        wait_until("their windows to fill", || {
            ways.agent.metric("tunnel_sent_bytes_total") > before + 20e6
        });
        (0..20).for_each(|_| assert!(echoes(&visit(port))));
        for mut stream in stalled {
            let mut resumed = vec![0; 50_000];
            stream.read_exact(&mut resumed).unwrap();
            assert!(resumed.iter().all(|byte| *byte == 7));
        }
    }
    assert_eq!(ways.agent.metric("tunnel_connects_total"), 1.0);
}

#[test]
fn past_the_devices_budget_the_longest_stalled_stream_is_reset() {
    let ways = ways_to(service(|stream| match io::read_to_string((&stream).take(4))?.as_str() {
        "ping" => (&stream).write_all(b"ping"),
        _ => {
            thread::sleep(DEADLINE);
            Ok(())
        }
    }));
    let (ended, endings) = std::sync::mpsc::channel();
    for _ in 0..36 {
        let (mut stream, ended) = (visit(ways.ports[0]), ended.clone());
        thread::spawn(move || {
            ended.send(io::copy(&mut io::repeat(b'x'), &mut stream).unwrap_err().kind())
        });
    }
    // Each gets at least half of a 4 MiB window, so no more than 32 fit under the 64 MiB.
    for _ in 0..4 {
        assert!(matches!(
            endings.recv_timeout(DEADLINE).unwrap(),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
        ));
    }
    assert!(echoes(&visit(ways.ports[0])));
    assert!(ways.agent.metric("tunnel_streams_open") >= 4.0);
    assert_eq!(ways.agent.metric("tunnel_connects_total"), 1.0);
}

#[test]
fn two_thousand_connections_ended_in_every_way_leave_no_descriptor_behind() {
    let ways = ways_to(service(|mut stream| {
        let mut how = [0];
        stream.read_exact(&mut how).and_then(|()| stream.write_all(&how))?;
        match &how {
            b"F" => Ok(()),
            b"R" => stream.flush().map(|()| reset(stream)),
            _ => stream.read(&mut how).map(drop),
        }
    }));
    let counts = || {
        [ways.agent.descriptors(), ways.hub.process().descriptors(), ways.forwarder.descriptors()]
    };
    let before = counts();
    for round in 0..2000 {
        let (how, mut stream) = (b"FRfr!"[round % 5], visit(ways.ports[round % 2]));
        stream.write_all(&[how]).unwrap();
        match how {
            b'F' | b'R' => drop(stream.read_to_end(&mut Vec::new())),
            b'f' => stream.read_exact(&mut [0]).unwrap(),
            b'r' => stream.read_exact(&mut [0]).map(|()| reset(stream)).unwrap(),
            _ => reset(stream),
        }
    }
    wait_until("descriptors to return", || {
        counts().iter().zip(before).all(|(now, before)| *now <= before)
    });
    assert_eq!(
        (ways.agent.metric("tunnel_streams_open"), ways.agent.metric("tunnel_connects_total")),
        (0.0, 1.0)
    );
}

#[test]
fn openssh_logs_in_with_connect_as_its_proxy_command() {
    let (hub, sshd) = (Hub::start(&[]), Sshd::start("127.0.0.1"));
    let _agent = hub.device("till-07", &[("ssh", sshd.port)]);
    let (proxy, input) = (format!("ProxyCommand={FLEETCTL} connect %h ssh"), noise(5 << 20));
    let mut ssh = sshd.client(&["-o", &proxy, "till-07", "sha256sum; exit 7"]);
    ssh.env("FLEETCTL_HOME", hub.dir.path())
        .env("SHELL", "/bin/sh")
        .stdin(std::fs::File::open(hub.dir.write("input", &input)).unwrap());
    run(&mut ssh).fails(7, &fleet_agent::sys::digest::sha256(&input));
}

#[test]
fn a_clean_ssh_session_is_logged_as_closed() {
    let (sshd, forwarded) = (Sshd::start("127.0.0.1"), free_port());
    let hub = Hub::start(&[(forwarded, "till-07/ssh")]);
    let _agent = hub.device("till-07", &[("ssh", sshd.port)]);
    let proxy = format!("ProxyCommand={FLEETCTL} connect %h ssh");
    for _ in 0..5 {
        for way in [["-o", &proxy, "till-07"], ["-p", &forwarded.to_string(), "127.0.0.1"]] {
            let mut ssh = sshd.client(&way);
            run(ssh.arg("true").env("FLEETCTL_HOME", hub.dir.path()).env("SHELL", "/bin/sh")).ok();
        }
    }
    wait_until("ten audit lines", || hub.process().log().matches("from_device").count() == 10);
    let log = hub.process().log();
    assert!(
        log.lines().filter(|line| line.contains("from_device")).all(|line| line.contains("closed")),
        "{log}"
    );
}

#[test]
fn a_reader_that_the_server_hangs_up_on_for_too_large_a_batch_asks_for_less() {
    let nats = Nats::with(&format!("{JETSTREAM}\nmax_pending: 2MB"));
    nats.devices();
    let (mut wire, large) =
        (Wire::connect(&nats), serde_json::json!({ "inventory": { "model": "x".repeat(3000) } }));
    (0..3000).for_each(|number| wire.beat(&format!("d{number}"), large.clone()));
    assert_eq!(nats.ctl(&["get", "devices"]).ok().matches(" online ").count(), 3000);
}
