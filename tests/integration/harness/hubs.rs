use super::*;
use std::process::Command;

/// Several hubs of one fleet behind a real HAProxy, which has the port that devices and operators dial.
pub struct Hubs {
    pub each: Vec<PeerHub>,
    _balancer: Process,
}

pub struct PeerHub {
    pub port: u16,
    pub http: u16,
    launch: Command,
    process: Option<Process>,
    _state: Dir,
}

impl Hubs {
    /// In place of the site's own hub. Each is told of all, itself included.
    pub fn replace(site: &mut Site, count: usize, flags: &[&str]) -> Self {
        site.stop(Signal::TERM);
        let ports = Vec::from_iter((0..count).map(|_| free_port()));
        let each = Vec::from_iter(ports.iter().map(|&port| {
            let (http, state) = (free_port(), Dir::new());
            let mut launch = site.ctl_command(&["serve", "--state-dir", &state.join("")]);
            launch
                .args([format!("--gateway=127.0.0.1:{port}"), format!("--http={http}")])
                .args(flags);
            launch.args(ports.iter().map(|port| format!("--peer-hub=127.0.0.1:{port}")));
            let mut hub = PeerHub { port, http, launch, process: None, _state: state };
            hub.resume();
            hub
        }));
        let servers = each.iter().map(|PeerHub { port, http, .. }| {
            format!(
                "  server hub{port} 127.0.0.1:{port} check port {http} inter 1s fall 2 rise 1\n"
            )
        });
        let config = format!(
            "listen hubs\n  mode tcp\n  bind 127.0.0.1:{}\n  balance roundrobin\n  option redispatch 1\n\
             \x20 option httpchk GET /healthz HTTP/1.0\n  http-check send hdr Host localhost\n\
             \x20 timeout connect 1s\n  timeout client 10m\n  timeout server 10m\n{}",
            site.port,
            String::from_iter(servers)
        );
        let config = site.dir.write("haproxy.cfg", config);
        let hubs = Self {
            each,
            _balancer: Process::spawn(&mut command("haproxy", &["-db", "-f", &config])),
        };
        hubs.wait_linked();
        wait_until("the balancer", || site.ctl(&["get", "tunnels"]).code == Some(0));
        hubs
    }

    pub fn wait_linked(&self) {
        let others = self.each.len() as f64 - 1.0;
        wait_until("the hubs to link", || {
            self.each.iter().all(|hub| hub.metric("gateway_peer_hubs") == Some(others))
        });
    }
}

impl PeerHub {
    pub fn resume(&mut self) {
        self.process = Some(Process::spawn(&mut self.launch));
        self.process().wait_log("gateway on");
    }

    pub fn stop(&mut self, signal: Signal) {
        self.process.take().unwrap().end(signal);
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// Past the balancer.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn get(&self, path: &str) -> String {
        get_with(self.http, path, &[]).unwrap_or_default().1
    }

    pub fn metric(&self, name: &str) -> Option<f64> {
        let prefix = format!("fleet_hub_{name} ");
        self.get("/metrics").lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }
}
