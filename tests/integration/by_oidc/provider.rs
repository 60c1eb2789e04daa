//! A real OIDC provider, from `make oidc`.

use crate::harness::*;
use serde_json::{Value, json};

pub const TOOLS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../tools");
/// The id of the fleet's project in Zitadel's terms.
pub const PROJECT: &str = "3141";
/// The audience in any other provider's.
pub const RESOURCE: &str = "urn:example:fleet";

pub struct Provider {
    pub pki: Pki,
    pub settings: Value,
    process: Option<Process>,
}

impl Provider {
    /// `clients` has each one's `claims`. A client with a `user` is a service user, and gets a key file.
    pub fn start(mut clients: Value, ttl: u64) -> Self {
        let pki = Pki::new();
        // As a public certificate is, it is newer than the agent or soon over, by a wrong clock.
        let year = sh("date +%Y").trim().parse().unwrap();
        pki.issue("server", year..year + 2);
        for (id, client) in clients.as_object_mut().unwrap() {
            if client["user"].is_string() {
                let key = sh("openssl genrsa -traditional 2048");
                let file = json!({ "type": "serviceaccount", "keyId": "key-1", "key": key, "userId": client["user"] });
                pki.dir.write(&format!("{id}.json"), file.to_string());
                client["key"] = key.into();
            }
        }
        let settings =
            json!({ "port": free_port(), "keys": ["rsa-1"], "ttl": ttl, "clients": clients });
        let mut provider = Self { pki, settings, process: None };
        provider.restart();
        provider
    }

    /// Claims and lifetimes need no restart.
    pub fn save(&self) {
        self.pki.dir.write("settings.json", self.settings.to_string());
    }

    pub fn restart(&mut self) {
        self.stop();
        self.save();
        let script = format!("{TOOLS}/oidc/oidc-provider.mjs");
        let process = Process::spawn(&mut command(
            &format!("{TOOLS}/node/bin/node"),
            &[&script, &self.pki.dir.join("")],
        ));
        process.wait_stdout("listening");
        self.process = Some(process);
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.settings["port"])
    }

    /// Since its last start.
    pub fn requests(&self, line: &str) -> usize {
        self.process.as_ref().unwrap().stdout().matches(line).count()
    }
}

pub fn service_user(user: &str, project: &str, role: &str) -> Value {
    let roles = format!("urn:zitadel:iam:org:project:{project}:roles");
    json!({ "user": user, "claims": { roles: { role: { "1": "example.com" } } } })
}
