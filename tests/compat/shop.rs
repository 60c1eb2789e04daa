//! A fleet with one device, whose web page shows a value of each kind that the fleet stores.

use crate::Build;
use crate::harness::*;
use serde_json::Value;
use std::process::Command;

pub struct Shop {
    pub till: Agent,
    pub id: String,
    pub site: Site,
    pub podman: Podman,
    /// The hub's HTTP port.
    pub http: u16,
    pub page_port: u16,
}

impl Shop {
    /// The device enrols by a token, and then runs version `one`.
    pub fn open(tools: Build, device: Build) -> Self {
        let (http, page_port) = (free_port(), free_port());
        let site = Site::made_by(tools.fleetctl, &["--http", &http.to_string()]);
        let podman = Podman::serving();
        let id = format!("till-{}", podman.mark);
        let config = format!(
            "[agent]\ndevice_id = {id:?}\nheartbeat_interval = 1\nstate_dir = 'state'\n\
             allow = ['exec', 'tunnel-services']\n[runtime]\nsocket = {:?}\n\
             [enroll]\nurl = {:?}\ntoken = {:?}\n",
            podman.socket(),
            site.url(),
            site.token(&["--label", "site=paris"]),
        );
        let shop = Self { till: agent(device, &config), id, site, podman, http, page_port };
        shop.wait_online(device);
        shop.ctl("label device ID ring=lab");
        shop.ctl("var set ID greeting=hello");
        shop.set_secret("db", "fleet-s3cret");
        shop.set_secret("key", "unused");
        shop.set_secret("key --device ID", "own-s3cret");
        shop.deploy("one");
        shop
    }

    /// `ID` among the words stands for the device's.
    fn command(&self, words: &str) -> Command {
        let words = words.replace("ID", &self.id);
        self.site.ctl_command(&Vec::from_iter(words.split(' ')))
    }

    /// What `fleetctl` prints. It must succeed.
    #[track_caller]
    pub fn ctl(&self, words: &str) -> String {
        run(&mut self.command(words)).ok()
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        run(&mut self.command(words)).json()
    }

    fn set_secret(&self, words: &str, value: &str) {
        let input = std::fs::File::open(self.site.dir.write("secret", value)).unwrap();
        run(self.command(&format!("secret set {words}")).stdin(input)).ok();
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str, flags: &[&str]) -> Outcome {
        self.site
            .ctl(&[&["apply", "-f", &self.site.dir.write("app.toml", manifest)], flags].concat())
    }

    pub fn manifest(&self, version: &str) -> String {
        self.site.dir.write("motd", "from-a-file");
        include_str!("shop.toml")
            .replace("VERSION", version)
            .replace("PORT", &self.page_port.to_string())
    }

    #[track_caller]
    pub fn deploy(&self, version: &str) {
        self.apply(&self.manifest(version), &["--wait"]).ok();
        self.wait_serving(version);
    }

    pub fn page(version: &str) -> String {
        format!("{version} paris lab hello fleet-s3cret own-s3cret from-a-file\n")
    }

    #[track_caller]
    pub fn wait_serving(&self, version: &str) {
        wait_page(self.page_port, &Self::page(version));
    }

    /// Waits for a heartbeat from that build of the agent.
    #[track_caller]
    pub fn wait_online(&self, build: Build) -> Value {
        let version = run(&mut command(build.agent, &["--version"])).ok();
        self.site.wait_device(&self.id, "online", |device| {
            device["status"] == "online"
                && device["agent_version"] == version.trim().trim_start_matches("fleet-agent ")
        })
    }

    /// Starts that build of the agent in place of the running one.
    pub fn switch_agent(&mut self, build: Build) {
        self.till.end(Signal::TERM);
        link(&self.till.dir, build);
        self.till.restart();
    }

    /// Has that build run the hub, and all further commands.
    pub fn switch_tools(&mut self, build: Build) {
        self.site.stop(Signal::TERM);
        self.site.fleetctl = build.fleetctl;
        self.site.start_hub();
    }
}

/// Runs by way of a link, so that it can be restarted as another build.
pub fn agent(build: Build, config: &str) -> Agent {
    Agent::start_with(config, |dir, launch| {
        let mut linked = command(&link(dir, build), &[]);
        linked.args(launch.get_args());
        *launch = linked;
    })
}

fn link(dir: &Dir, build: Build) -> String {
    let path = dir.join("fleet-agent");
    run(&mut command("ln", &["-sf", build.agent, &path])).ok();
    path
}
