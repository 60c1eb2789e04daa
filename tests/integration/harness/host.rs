use super::*;
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The device's address on its LAN, and that of another machine there.
pub const DEVICE_IP: &str = "192.0.2.2";
pub const NEIGHBOUR_IP: &str = "192.0.2.1";

/// A device's host that a test may change: its own network, firewall, `resolv.conf` and `/dev/serial`.
pub struct Host {
    pub lan: Namespace,
    dir: Dir,
}

#[track_caller]
pub fn sh(script: &str) -> String {
    run(&mut command("sh", &["-ec", script])).ok()
}

impl Host {
    /// Runs `work`, and all that it starts, on such a host.
    pub fn run(work: impl FnOnce(&Self) + Send) {
        Namespace::new().enter(|| work(&Self::here()));
    }

    /// Makes one of the [`Namespace`] that this thread is in.
    pub fn here() -> Self {
        Podman::leave_host();
        let (lan, dir) = (Namespace::new(), Dir::new());
        let (name, resolver) = (lan.name(), dir.write("resolv.conf", ""));
        sh(&format!(
            "mount --bind {resolver} /etc/resolv.conf
            mkdir -p /dev/serial; mount -t tmpfs none /dev/serial
            ip link add eth0 type veth peer name eth0 netns {name}
            ip address add {DEVICE_IP}/24 dev eth0; ip link set eth0 up
            ip -n {name} address add {NEIGHBOUR_IP}/24 dev eth0; ip -n {name} link set eth0 up
            ip route add default via {NEIGHBOUR_IP}"
        ));
        Self { lan, dir }
    }

    #[track_caller]
    pub fn on_lan(&self, script: &str) -> String {
        self.lan.enter(|| sh(script))
    }

    /// A server on the LAN that gives `answer` for `shop.test`, which the host is then told to use.
    pub fn use_name_server(&self, address: &str, answer: &str) -> Process {
        self.on_lan(&format!("ip address replace {address}/32 dev lo"));
        let flags = format!(
            "-d -C /dev/null --no-resolv --no-hosts --bind-interfaces --listen-address={address} --local=/test/ --host-record=shop.test,{answer}"
        );
        let server =
            self.lan.enter(|| Process::spawn(command("dnsmasq", &[]).args(flags.split(' '))));
        server.wait_log("started");
        self.set_resolver(&format!("nameserver {address}\n"));
        server
    }

    /// In place, as a DHCP client does.
    pub fn set_resolver(&self, text: &str) {
        std::fs::write(self.dir.join("resolv.conf"), text).unwrap();
    }

    /// Makes `/dev/serial/by-id/NAME` lead to a node like `/dev/zero` (5) or `/dev/null` (3), as udev would.
    pub fn plug(&self, name: &str, minor: u32) {
        sh(&format!(
            "cd /dev/serial; mkdir -p by-id; [ -e tty{minor} ] || mknod -m 666 tty{minor} c 1 {minor}
            ln -s ../tty{minor} by-id/new; mv -T by-id/new by-id/{name}"
        ));
    }

    /// The page at a port of the device, as the LAN gets it.
    pub fn page(&self, port: u16) -> String {
        let url = format!("http://{DEVICE_IP}:{port}/");
        self.lan.enter(|| run(&mut command("curl", &["-s", "-m", "1", &url])).out)
    }

    /// Sends from one port of the LAN without a pause, until the result is dropped.
    pub fn sensor(&self, port: u16) -> Sensor {
        let socket = self.lan.enter(|| UdpSocket::bind((NEIGHBOUR_IP, 0)).unwrap());
        let (sensor, device) = (Sensor(Arc::default()), DEVICE_IP.parse::<IpAddr>().unwrap());
        let (stopped, started) = (sensor.0.clone(), Instant::now());
        std::thread::spawn(move || {
            while !stopped.load(SeqCst) && started.elapsed() < DEADLINE * 10 {
                let _ = socket.send_to(b"21.5", (device, port));
                std::thread::sleep(seconds(0.02));
            }
        });
        sensor
    }
}

pub struct Sensor(Arc<AtomicBool>);

impl Drop for Sensor {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Podman {
    /// What a script prints in the first such container that runs, or nothing.
    pub fn try_exec(&self, part: &str, script: &str) -> String {
        let Some((id, _)) = self.running(part).into_iter().next() else { return String::new() };
        run(&mut self.command(&["exec", &id, "sh", "-ec", script])).out
    }

    #[track_caller]
    pub fn wait_output(&self, part: &str, script: &str, text: &str) {
        wait_until(&format!("{text:?} from {script:?} in {part}"), || {
            self.try_exec(part, script).contains(text)
        });
    }

    /// Waits for UDP packets to reach a container, by its kernel's count of those that nothing read.
    #[track_caller]
    pub fn wait_packets(&self, part: &str) {
        let count = "count() { awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp; }";
        let script = format!(
            "{count}; before=$(count); sleep 0.3; [ $(count) -lt $((before + 3)) ] || echo arriving"
        );
        self.wait_output(part, &script, "arriving");
    }
}
