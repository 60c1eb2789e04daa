use super::*;
use fleet_agent::protocol::signature::Statement;
use serde_json::Value;
use std::process::Command;

/// A colleague, with the folder that `operator add` wrote.
pub struct Operator {
    pub name: String,
    pub dir: Dir,
}

impl Operator {
    pub fn command(&self, words: &str) -> Command {
        let mut command = command(FLEETCTL, &Vec::from_iter(words.split(' ')));
        command.env("FLEETCTL_HOME", self.dir.path());
        command
    }

    #[track_caller]
    pub fn ctl(&self, words: &str) -> Outcome {
        run(&mut self.command(words))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str, flags: &str) -> Outcome {
        self.ctl(
            format!("apply --no-pin -f {} {flags}", self.dir.write("app.toml", manifest)).trim(),
        )
    }

    pub fn file(&self, name: &str) -> String {
        self.dir.join(&format!("keys/{name}"))
    }

    /// Their signature, for a client that skips `fleetctl`.
    pub fn sign(&self, place: &str, body: &str) -> String {
        sign_with(&self.file("signing.key"), place, body)
    }

    /// Signs a value, and stores it in their own stream.
    pub fn put(&self, login: &Login, key: &str, body: &str) {
        let place = format!("scoped.{}.{key}", self.name);
        let part = if key.starts_with("secret.") { "secret." } else { "" };
        login.store(&format!("fleet.default.{part}{place}"), Some(&self.sign(&place, body)), body);
    }
}

pub fn sign_with(signing_key: &str, place: &str, body: &str) -> String {
    let file: Value = serde_json::from_slice(&std::fs::read(signing_key).unwrap()).unwrap();
    let key = nkeys::KeyPair::from_seed(file["seed"].as_str().unwrap()).unwrap();
    Statement { fleet: &Default::default(), place, body: body.as_bytes() }.sign(&key).unwrap()
}
