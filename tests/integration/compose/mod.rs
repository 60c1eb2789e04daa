//! Compose files, by what their containers then see.

mod build;
mod differential;
mod folders;
mod generated;
mod keys;
mod networks;

use crate::harness::*;

/// Services that start with `<<: *idle` sleep until they are stopped.
fn file(rest: &str) -> String {
    format!(
        "x-idle: &idle {{ image: '{IMAGE}', command: sleep 9999, stop_grace_period: 0s, restart: always }}\n\
         x-fleet: {{ probation: 1s }}\n{rest}\n"
    )
}

impl Rig {
    #[track_caller]
    fn compose(&self, name: &str, rest: &str, flags: &[&str]) -> Outcome {
        let path = self.dir.write("compose.yaml", file(rest));
        self.ctl(&[&["apply", "-f", &path, "--name", name, "-l", "*"], flags].concat())
    }

    /// Waits until it has passed, and gives the notes.
    #[track_caller]
    fn up(&self, name: &str, rest: &str) -> String {
        let outcome = self.compose(name, rest, &["--wait", "--timeout", "90s"]);
        let notes = outcome.err.clone();
        outcome.ok();
        notes
    }

    /// Each is a part of a container's name, a script, and what that must print.
    #[track_caller]
    fn assert_seen(&self, all: &[(&str, &str, &str)]) {
        for (part, script, expected) in all {
            assert_eq!(self.podman.exec(part, script).trim(), *expected, "{script} in {part}");
        }
    }
}
