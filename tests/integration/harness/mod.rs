//! Starts real processes in temporary folders, and polls for what they should do.

mod activator;
mod agent;
mod browser;
mod host;
mod hub;
mod hubs;
mod kubernetes;
mod login;
mod namespace;
mod nats;
mod net;
mod oci;
mod operator;
mod pki;
mod podman;
mod process;
mod registry;
mod rig;
mod site;
mod sshd;
mod terminal;
pub mod upgrade;
mod web;
mod wire;

#[allow(unused_imports, reason = "for the benchmarks")]
pub use activator::*;
pub use agent::*;
pub use browser::*;
pub use host::*;
pub use hub::*;
pub use hubs::*;
pub use kubernetes::*;
pub use login::*;
pub use namespace::*;
pub use nats::*;
pub use net::*;
pub use oci::*;
pub use operator::*;
pub use pki::*;
pub use podman::*;
pub use process::*;
pub use registry::*;
pub use rig::*;
pub use rustix::process::Signal;
pub use site::*;
pub use sshd::*;
pub use terminal::*;
pub use web::*;
pub use wire::*;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

// The tests and the benchmarks each say which builds to run.
pub use crate::{AGENT, FLEETCTL};

/// Long enough that only a real failure reaches it, however loaded the machine.
pub const DEADLINE: Duration = Duration::from_secs(90);

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "timed out waiting for {what}");
        std::thread::sleep((started.elapsed() / 8).clamp(seconds(0.02), seconds(0.4)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut probe: impl FnMut() -> bool) {
    wait_for(what, || probe().then_some(()));
}

#[track_caller]
pub fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// A temporary folder.
pub struct Dir(tempfile::TempDir);

impl Dir {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("fleet-test-").tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> String {
        self.path().join(name).to_str().unwrap().to_owned()
    }

    /// Replaces the file in one step, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = PathBuf::from(self.join(name));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path.with_added_extension("new"), content).unwrap();
        std::fs::rename(path.with_added_extension("new"), &path).unwrap();
        self.join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.join(name)).unwrap()
    }
}
