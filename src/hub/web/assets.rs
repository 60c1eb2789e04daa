//! The page's files, which are served as they are written.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal: $kind:expr,)*) => { [$((concat!("/", $name), $kind, include_str!(concat!("assets/", $name)))),*] };
}

/// The path, the type and the text of each.
const FILES: &[(&str, &str, &str)] = &files! {
    "index.html": HTML,
    "style.css": "text/css; charset=utf-8",
    "icon.svg": "image/svg+xml",
    "app.js": SCRIPT,
    "deployments.js": SCRIPT,
    "device.js": SCRIPT,
    "dom.js": SCRIPT,
    "events.js": SCRIPT,
    "grid.js": SCRIPT,
    "health.js": SCRIPT,
    "hub.js": SCRIPT,
    "overview.js": SCRIPT,
    "plot.js": SCRIPT,
    "search.js": SCRIPT,
    "summary.js": SCRIPT,
};

pub(super) fn has(path: &str) -> bool {
    path == "/" || FILES.iter().any(|(own, ..)| *own == path)
}

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let index = ("/", HTML, FILES[0].2);
    FILES.iter().copied().chain([index]).fold(Router::new(), |routes, (path, kind, text)| {
        routes.route(path, get(([(CONTENT_TYPE, kind)], text)))
    })
}
