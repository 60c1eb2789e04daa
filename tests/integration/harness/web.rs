use super::*;
use serde_json::{Value, json};

/// The status and body of a GET on loopback, or none if nothing answers.
pub fn get_with(port: u16, path: &str, headers: &[(&str, &str)]) -> Option<(u16, String)> {
    let agent: ureq::Agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .timeout_global(Some(DEADLINE / 10))
        .build()
        .into();
    let request = headers
        .iter()
        .fold(agent.get(format!("http://127.0.0.1:{port}{path}")), |request, (name, value)| {
            request.header(*name, *value)
        });
    let mut response = request.call().ok()?;
    Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
}

/// A hub that has only its HTTP side.
pub struct WebHub {
    pub port: u16,
    pub process: Process,
}

impl WebHub {
    pub fn start(nats: &Nats, flags: &[&str]) -> Self {
        Self::on(free_port(), nats, flags)
    }

    pub fn on(port: u16, nats: &Nats, flags: &[&str]) -> Self {
        let process =
            Process::spawn(nats.ctl_command(&["serve", "--http", &port.to_string()]).args(flags));
        process.wait_log("web page and discovery on");
        Self { port, process }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        get_with(self.port, path, &[]).unwrap()
    }

    /// Waits for an answer that has `text`, and gives its status.
    #[track_caller]
    pub fn wait_text(&self, path: &str, text: &str) -> u16 {
        let what = format!("{text:?} in {path}");
        wait_for(&what, || Some(self.get(path)).filter(|(_, body)| body.contains(text))).0
    }

    /// Waits for an answer of which `holds`.
    #[track_caller]
    pub fn wait_json(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(path, || serde_json::from_str(&self.get(path).1).ok().filter(&holds))
    }
}

/// The heartbeat of a device that isn't there, for fleets larger or stranger than real agents can make.
fn made_up_beat(id: &str, more: Value) -> (String, String) {
    let mut info = json!({
        "device_id": id, "instance": "1", "interval_s": 3600, "state": "running", "agent_version": "1.0.0",
        "labels": { "device-id": id },
        "inventory": { "hostname": id, "memory_mib": 1000, "addresses": ["127.0.0.1"] },
        "usage": { "cpu_percent": 12.0, "memory_mib": 340, "temperature_c": 51.0 },
    });
    json_patch::merge(&mut info, &more);
    (format!("fleet.default.up.info.{id}"), info.to_string())
}

impl Wire {
    pub fn beat(&mut self, id: &str, more: Value) {
        let (subject, body) = made_up_beat(id, more);
        self.publish(&subject, body);
    }
}
