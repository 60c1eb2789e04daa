//! Our tunnel and its peers, set up alike: a port on the gateway's side that leads to a service
//! on the device's.

use crate::harness::*;
use crate::link::{ADDRESSES, Link};
use std::any::Any;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Ssh,
    Rathole,
    OneHop,
    PortForward,
}

pub struct Tunnel {
    /// The process on the device.
    pub device: Process,
    /// One for each service.
    pub ports: Vec<u16>,
    _rest: Box<dyn Any>,
}

/// On loopback, or with an end on each side of a link.
#[derive(Clone, Copy)]
pub struct Place<'a>(pub Option<&'a Link>);

impl Place<'_> {
    pub fn gateway<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        match self.0 {
            Some(link) => link.at(0, work),
            None => work(),
        }
    }

    pub fn device<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        match self.0 {
            Some(link) => link.at(1, work),
            None => work(),
        }
    }

    fn host(self) -> &'static str {
        if self.0.is_some() { ADDRESSES[0] } else { "127.0.0.1" }
    }
}

impl Kind {
    /// ssh first, since it is what the others are compared with.
    pub fn all() -> Vec<Self> {
        let has_rathole = command("rathole", &["--version"]).output().is_ok();
        [Self::Ssh, Self::Rathole, Self::OneHop, Self::PortForward]
            .into_iter()
            .filter(|kind| has_rathole || *kind != Self::Rathole)
            .collect()
    }

    pub fn name(self) -> &'static str {
        ["ssh -R", "rathole", "fleet-agent", "fleet-agent by port-forward"][self as usize]
    }

    pub fn open(self, place: Place<'_>, services: &[u16]) -> Tunnel {
        let pairs: Vec<(u16, u16)> =
            services.iter().map(|service| (free_port(), *service)).collect();
        let (device, _rest) = match self {
            Self::Ssh => ssh(place, &pairs),
            Self::Rathole => rathole(place, &pairs),
            ours => fleet(place, &pairs, ours == Self::PortForward),
        };
        let ports: Vec<u16> = pairs.iter().map(|(port, _)| *port).collect();
        let listens = |port: &u16| {
            !run(&mut command("ss", &["-Hltn", &format!("sport = :{port}")])).ok().is_empty()
        };
        place.gateway(|| wait_until("the tunnel's ports", || ports.iter().all(listens)));
        Tunnel { device, ports, _rest }
    }
}

fn ssh(place: Place<'_>, pairs: &[(u16, u16)]) -> (Process, Box<dyn Any>) {
    let sshd = place.gateway(|| Sshd::start(place.host()));
    let mut client = sshd.client(&[
        "-N",
        "-c",
        "aes128-gcm@openssh.com",
        "-p",
        &sshd.port.to_string(),
        place.host(),
    ]);
    client.args(
        pairs.iter().map(|(port, service)| format!("-R127.0.0.1:{port}:127.0.0.1:{service}")),
    );
    (place.device(|| Process::spawn(&mut client)), Box::new(sshd))
}

fn rathole(place: Place<'_>, pairs: &[(u16, u16)]) -> (Process, Box<dyn Any>) {
    let (dir, address) = (Dir::new(), format!("{}:{}", place.host(), free_port()));
    let script = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=hub -addext subjectAltName=DNS:hub
        openssl pkcs12 -export -inkey key -in cert -out p12 -passout pass:x";
    run(command("sh", &["-ec", script]).current_dir(dir.path())).ok();
    let start = |side: &str, head: String, line: &dyn Fn(&(u16, u16)) -> String| {
        let services: String =
            pairs.iter().map(|pair| format!("services.s{}.{}\n", pair.0, line(pair))).collect();
        let file = dir.write(
            side,
            format!(
                "[{side}]\ndefault_token = \"t\"\ntransport.type = \"tls\"\n{head}\n{services}"
            ),
        );
        let mut launch = command("rathole", &[&file]);
        launch.current_dir(dir.path()).env("RUST_LOG", "error");
        launch
    };
    let head = format!(
        "bind_addr = {address:?}\ntransport.tls = {{ pkcs12 = \"p12\", pkcs12_password = \"x\" }}"
    );
    let mut server =
        start("server", head, &|(port, _)| format!("bind_addr = \"127.0.0.1:{port}\""));
    let head = format!(
        "remote_addr = {address:?}\ntransport.tls = {{ trusted_root = \"cert\", hostname = \"hub\" }}"
    );
    let mut client =
        start("client", head, &|(_, service)| format!("local_addr = \"127.0.0.1:{service}\""));
    let server = place.gateway(|| Process::spawn(&mut server));
    (place.device(|| Process::spawn(&mut client)), Box::new((server, dir)))
}

fn fleet(place: Place<'_>, pairs: &[(u16, u16)], two_hops: bool) -> (Process, Box<dyn Any>) {
    let names: Vec<String> = pairs.iter().map(|(port, _)| format!("a/t{port}")).collect();
    let forwards: Vec<(u16, &str)> =
        pairs.iter().zip(&names).map(|((port, _), name)| (*port, name.as_str())).collect();
    let mut hub = Hub::stopped(place.host(), if two_hops { &[] } else { &forwards }, &[]);
    place.gateway(|| hub.resume());
    let mut agent = command(AGENT, &["-u", &hub.url(), "-i", &hub.identity("a")]);
    agent.args(pairs.iter().map(|(port, service)| format!("--target=t{port}=127.0.0.1:{service}")));
    let agent = place.device(|| Process::spawn(&mut agent));
    let mut forward = hub.ctl_command(&["port-forward", "a"]);
    forward.args(pairs.iter().map(|(port, _)| format!("{port}:t{port}")));
    let forwarder = place.gateway(|| {
        hub.wait_connected("a");
        two_hops.then(|| Process::spawn(&mut forward))
    });
    (agent, Box::new((forwarder, hub)))
}
