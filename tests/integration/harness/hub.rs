use super::*;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

/// A real gateway, with an operator's saved context.
pub struct Hub {
    /// The program that commands run from now on, and the gateway from its next start.
    pub fleetctl: &'static str,
    pub dir: Dir,
    pub host: String,
    pub port: u16,
    pub health: u16,
    args: Vec<String>,
    process: Option<Process>,
}

impl Hub {
    /// `forwards` are local ports and the `ID/TARGET` that each leads to.
    pub fn start(forwards: &[(u16, &str)]) -> Self {
        let mut hub = Self::stopped("127.0.0.1", forwards, &[]);
        hub.resume();
        hub
    }

    /// With a NATS that is never started.
    pub fn stopped(host: &str, forwards: &[(u16, &str)], flags: &[&str]) -> Self {
        Self::initialised(
            FLEETCTL,
            host,
            forwards,
            flags,
            &["--nats-port", &free_port().to_string()],
        )
    }

    pub fn initialised(
        fleetctl: &'static str,
        host: &str,
        forwards: &[(u16, &str)],
        flags: &[&str],
        init_flags: &[&str],
    ) -> Self {
        let (port, health) = (free_port(), free_port());
        let bound = if host.ends_with(".test") { "127.0.0.1" } else { host };
        let mut args = vec![
            "serve".into(),
            format!("--gateway={bound}:{port}"),
            format!("--debug-addr=127.0.0.1:{health}"),
        ];
        args.extend(forwards.iter().map(|(port, target)| format!("--forward={port}={target}")));
        args.extend(flags.iter().map(ToString::to_string));
        let hub = Self {
            fleetctl,
            dir: Dir::new(),
            host: host.into(),
            port,
            health,
            args,
            process: None,
        };
        let init =
            ["init", &hub.dir.join("keys"), "--host", host, "--gateway-port", &port.to_string()];
        hub.ctl(&[&init, init_flags].concat()).ok();
        hub
    }

    pub fn resume(&mut self) {
        self.process = Some(Process::spawn(self.ctl_command(&[]).args(&self.args)));
        self.process().wait_log("gateway on");
    }

    pub fn stop(&mut self, signal: Signal) -> Outcome {
        self.process.take().unwrap().end(signal)
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn url(&self) -> String {
        format!("https://{}:{}", self.host, self.port)
    }

    pub fn ctl_command(&self, args: &[&str]) -> Command {
        let mut command = command(self.fleetctl, args);
        command.env("FLEETCTL_HOME", self.dir.path());
        command
    }

    #[track_caller]
    pub fn ctl(&self, args: &[&str]) -> Outcome {
        run(&mut self.ctl_command(args))
    }

    /// The path of a device's PEM, issued at the first call.
    pub fn identity(&self, id: &str) -> String {
        let path = self.dir.join(&format!("{id}/identity.pem"));
        if !std::fs::exists(&path).unwrap() {
            self.ctl(&["device", "add", id, "--out", &self.dir.join(id)]).ok();
        }
        path
    }

    /// An agent that runs only the tunnel, with targets on these local ports.
    pub fn device(&self, id: &str, targets: &[(&str, u16)]) -> Agent {
        let targets: Vec<String> = targets
            .iter()
            .map(|(name, port)| format!("--target={name}=127.0.0.1:{port}"))
            .collect();
        let agent =
            tunnel_alone(&self.url(), &self.identity(id), |launch| _ = launch.args(targets));
        self.wait_connected(id);
        agent
    }

    #[track_caller]
    pub fn wait_connected(&self, id: &str) {
        wait_until(&format!("{id}'s tunnel"), || {
            self.ctl(&["get", "tunnels", "-o", "json"]).out.contains(&format!("{id:?}"))
        });
    }

    /// Runs `fleetctl port-forward`, and gives its local port.
    pub fn port_forward(&self, id: &str, target: &str) -> (Process, u16) {
        let port = free_port();
        let process = Process::spawn(&mut self.ctl_command(&[
            "port-forward",
            id,
            &format!("{port}:{target}"),
        ]));
        process.wait_stdout(&format!("Forwarding from 127.0.0.1:{port} -> {id}/{target}"));
        (process, port)
    }
}

pub fn tunnel_alone(url: &str, identity: &str, prepare: impl FnOnce(&mut Command)) -> Agent {
    Agent::start_with("", |_, launch| {
        let mut alone = command(AGENT, &["-u", url, "-i", identity]);
        prepare(alone.args(launch.get_args().skip(2)));
        *launch = alone;
    })
}

/// Serves each connection on a thread of its own, and gives the port.
pub fn service(serve: impl Fn(TcpStream) -> std::io::Result<()> + Clone + Send + 'static) -> u16 {
    let port = free_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    socket2::SockRef::from(&listener).listen(4096).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            stream.set_nodelay(true).unwrap();
            std::thread::Builder::new().stack_size(256 << 10).spawn(move || serve(stream)).unwrap();
        }
    });
    port
}

pub fn echo_service() -> u16 {
    service(|stream| std::io::copy(&mut &stream, &mut &stream).map(drop))
}

pub fn visit(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.set_write_timeout(Some(DEADLINE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// Whether a word sent on `stream` comes back.
pub fn echoes(mut stream: &TcpStream) -> bool {
    use std::io::{Read, Write};
    let mut word = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut word)).is_ok()
        && word == *b"ping"
}
