use super::*;
use serde_json::Value;
use std::ops::{Deref, DerefMut};

/// A server and a podman, for devices that run workloads.
pub struct Rig {
    pub nats: Nats,
    pub podman: Podman,
    pub dir: Dir,
}

pub struct Device {
    pub id: String,
    agent: Agent,
}

/// A manifest for every device, with a second's probation. `containers` has the sections.
pub fn manifest(name: &str, containers: &str) -> String {
    format!("name = \"{name}\"\nselector = \"*\"\nprobation = 1\n{containers}\n")
}

/// A section for a container that runs `script`. More keys may follow.
pub fn script(name: &str, script: &str) -> String {
    format!(
        "[containers.{name}]\nimage = \"{IMAGE}\"\nstop_timeout = 0\ncommand = [\"sh\", \"-ec\", {script:?}]\n"
    )
}

/// A section for a container that serves `page` on `port` of the host.
pub fn web(port: u16, page: &str) -> String {
    let serve = format!("printf %s \"{page}\" > /www/index.html; exec httpd -f -h /www");
    format!("{}ports = [\"127.0.0.1:{port}:80\"]\n", script("web", &serve))
}

#[track_caller]
pub fn wait_page(port: u16, page: &str) {
    wait_until(&format!("the page {page:?}"), || {
        http_get(port, "/").is_some_and(|(_, body)| body == page)
    });
}

impl Rig {
    pub fn start() -> Self {
        Self { nats: Nats::start(), podman: Podman::serving(), dir: Dir::new() }
    }

    /// The id and config of a device. `agent` has more keys for `[agent]`, and then any sections.
    pub fn config(&self, name: &str, agent: &str) -> (String, String) {
        let id = format!("{name}-{}", self.podman.mark);
        let config = format!(
            "[runtime]\nsocket = {:?}\n[nats]\nurls = {:?}\n\
             [agent]\ndevice_id = {id:?}\nheartbeat_interval = 1\nstate_dir = \"state\"\n{agent}\n",
            self.podman.socket(),
            self.nats.url(),
        );
        (id, config)
    }

    pub fn device(&self, name: &str, agent: &str) -> Device {
        let (id, config) = self.config(name, agent);
        self.adopt(id, Agent::start(&config))
    }

    /// One whose link to the server goes through a relay.
    pub fn relayed_device(&self, name: &str, agent: &str) -> (Device, Relay) {
        let (relay, (id, config)) = (Relay::to(self.nats.port), self.config(name, agent));
        let config = config.replace(&format!(":{}", self.nats.port), &format!(":{}", relay.port));
        (self.adopt(id, Agent::start(&config)), relay)
    }

    pub fn adopt(&self, id: String, agent: Agent) -> Device {
        self.nats.wait_status(&id, "online");
        Device { id, agent }
    }

    #[track_caller]
    pub fn ctl(&self, args: &[&str]) -> Outcome {
        self.nats.ctl(args)
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str, flags: &[&str]) -> Outcome {
        self.ctl(&[&["apply", "-f", &self.dir.write("app.toml", manifest)], flags].concat())
    }

    /// Applies, and waits until it has passed everywhere.
    #[track_caller]
    pub fn deploy(&self, manifest: &str) {
        self.apply(manifest, &["--wait"]).ok();
    }

    #[track_caller]
    pub fn wait_workload(
        &self,
        device: &Device,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Value {
        let find = |info: &Value| {
            info["workloads"]
                .as_array()?
                .iter()
                .find(|one| one["name"] == name && holds(one))
                .cloned()
        };
        find(
            &self
                .nats
                .wait_device(&device.id, &format!("{name} {what}"), |info| find(info).is_some()),
        )
        .unwrap()
    }

    #[track_caller]
    pub fn wait_state(&self, device: &Device, name: &str, state: &str) -> Value {
        self.wait_workload(device, name, state, |one| one["state"] == state)
    }

    /// Waits for `text` in the workload's reason.
    #[track_caller]
    pub fn wait_reason(&self, device: &Device, name: &str, text: &str) -> Value {
        self.wait_workload(device, name, text, |one| {
            one["reason"].as_str().is_some_and(|reason| reason.contains(text))
        })
    }

    /// Waits for the agent to have sent this many more heartbeats, as time for a mistake to show.
    pub fn wait_beats(&self, device: &Device, count: usize) {
        let mut wire = Wire::subscribe(&self.nats, &format!("fleet.default.up.info.{}", device.id));
        (0..count).for_each(|_| drop(wire.next()));
    }

    /// Cuts the power and brings it back: the agent and every container die, and only the agent starts.
    pub fn reboot(&self, device: &mut Device) {
        device.end(Signal::KILL);
        self.podman.run(&["stop", "--all", "--time", "0"]);
        device.restart();
    }
}

impl Device {
    /// The path of one of its state files.
    pub fn state(&self, name: &str) -> String {
        self.dir.join(&format!("state/default.{}/{name}", self.id))
    }
}

impl Deref for Device {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}

impl DerefMut for Device {
    fn deref_mut(&mut self) -> &mut Agent {
        &mut self.agent
    }
}
