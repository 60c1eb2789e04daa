//! A config as TOML that reads back the same.

use super::{Config, TomlWriter, endpoint};
use crate::sys::secret::Secrets;

impl Config {
    /// Every setting, defaults and built-in labels included.
    pub fn effective(&self) -> String {
        Self { labels: self.all_labels(), ..self.clone() }.render(Secrets::Hidden)
    }

    pub fn render(&self, secrets: Secrets) -> String {
        let mut out = TomlWriter::new(secrets);
        out.section("agent");
        out.text("device_id", &self.device_id);
        out.text("fleet", &self.fleet);
        out.boolean("runtime_enabled", self.runtime_enabled);
        out.text("heartbeat_interval", humantime::format_duration(self.heartbeat_interval));
        if self.metered {
            out.boolean("metered", true);
        }
        self.download_limit.iter().for_each(|rate| out.text("download_limit", rate));
        out.path("state_dir", &self.state_dir);
        self.advertise_address.iter().for_each(|address| out.text("advertise_address", address));
        out.list("allow", &self.allow);
        match &self.enroll {
            Some(enroll) => enroll.write(&mut out),
            None => endpoint::write(&mut out, &self.nats),
        }
        if !self.root_keys.is_empty() {
            out.section("trust");
            out.list("root_keys", &self.root_keys);
        }
        if let Some(listen) = self.health_listen {
            out.section("health");
            out.text("listen", listen);
        }
        if self.runtime_socket.is_some() || !self.update_window.is_empty() || self.trust_clock {
            out.section("runtime");
        }
        self.runtime_socket.iter().for_each(|socket| out.path("socket", socket));
        if !self.update_window.is_empty() {
            out.list("update_window", &self.update_window);
        }
        if self.trust_clock {
            out.boolean("trust_clock", true);
        }
        self.tunnel
            .iter()
            .filter(|_| self.enroll.is_none())
            .for_each(|tunnel| tunnel.write(&mut out));
        out.section("labels");
        self.labels.iter().for_each(|(key, value)| out.text(key, value));
        out.finish()
    }
}
