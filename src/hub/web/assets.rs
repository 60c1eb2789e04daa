//! The page's files, which are served as they are written.

use super::typed;
use crate::net::http::Response;

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal: $kind:expr,)*) => { [$((concat!("/", $name), $kind, include_str!(concat!("assets/", $name)))),*] };
}

pub fn find(path: &str) -> Option<Response> {
    let files = files! {
        "index.html": "text/html; charset=utf-8",
        "style.css": "text/css; charset=utf-8",
        "icon.svg": "image/svg+xml",
        "app.js": SCRIPT,
        "deployments.js": SCRIPT,
        "device.js": SCRIPT,
        "dom.js": SCRIPT,
        "events.js": SCRIPT,
        "grid.js": SCRIPT,
        "hub.js": SCRIPT,
        "overview.js": SCRIPT,
        "plot.js": SCRIPT,
    };
    let path = if path == "/" { "/index.html" } else { path };
    files.into_iter().find(|(name, ..)| *name == path).map(|(_, kind, text)| typed(kind, text))
}
