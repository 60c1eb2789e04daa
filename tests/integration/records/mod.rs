//! What the fleet says of itself stays true, whatever crashes, piles up or runs for long.

mod changes;
mod following;
mod logins;
mod reclaiming;
mod server;
mod verdicts;

use crate::harness::*;

/// A deployment that only sleeps. `version` is its variable `V`.
fn idle(name: &str, version: &str) -> String {
    let container = script("web", "exec sleep 999");
    manifest(name, &format!("{container}network = 'none'\nenv = {{ V = {version:?} }}"))
}

#[track_caller]
fn apply(nats: &Nats, manifest: &str, flags: &[&str]) -> Outcome {
    nats.ctl(&[&["apply", "-f", &nats.dir.write("app.toml", manifest)], flags].concat())
}
