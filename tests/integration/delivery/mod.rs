//! Images that come through the fleet, or in a file.

mod faults;
mod offline;
mod routes;
mod sources;

use crate::harness::*;
use serde_json::Value;

const NAME: &str = "localhost/app:1";
const MEGABYTE: usize = 1_000_000;

fn app(image: &str, port: u16) -> String {
    let container = format!(
        "[containers.web]\nimage = {image:?}\nstop_timeout = 0\nports = [\"127.0.0.1:{port}:80\"]"
    );
    manifest("app", &format!("delivery = \"fleet\"\n{container}"))
}

/// An archive of an image that serves `page`, and has that many megabytes beside it in its layer.
fn version(layers: &Layers, page: &str, megabytes: usize) -> String {
    let script = format!(
        "mkdir www; printf {page} > www/index.html; noise 1 {megabytes}000000 > www/filler"
    );
    layers.image(NAME, &[&layers.layer(&script)])
}

fn images(nats: &Nats) -> Vec<Value> {
    nats.ctl(&["get", "images", "-o", "json"]).json().as_array().unwrap().clone()
}

/// How many bytes cross the relay during `work`.
fn cost(relay: &Relay, work: impl FnOnce()) -> usize {
    let before = relay.bytes();
    work();
    relay.bytes() - before
}
