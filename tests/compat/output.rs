//! What scripts, proxies and Prometheus read from the old programs is still there.

use crate::harness::*;
use crate::json::{Compare, assert_kept};
use crate::shop::Shop;
use crate::{NEW, OLD};
use serde_json::{Map, Value};

/// Those that show only what is stored are in `bucket`.
const LISTINGS: &[&str] = &[
    "get devices -o json",
    "get pods -o json",
    "get services -o json",
    "get autoscalers -o json",
    "get tunnels -o json",
    "get events -o json",
    "top devices -o json",
    "top pods -o json",
    "rollout status shop -o json",
    "observe",
];

/// `/api/` is the page's own, and is documented as free to change.
const ROUTES: &[&str] =
    &["/v1/services", "/v1/service/shop", "/v1/jobs", "/v1/job/shop", "/sd?tag=metrics"];

fn read_all(shop: &Shop) -> Map<String, Value> {
    shop.site.wait_connected(&shop.id);
    // An agent's first heartbeat has none.
    shop.site.wait_device(&shop.id, "CPU use", |device| device["usage"]["cpu_percent"].is_number());
    wait_until("the hub to list the service", || {
        http_get(shop.http, "/v1/service/shop").is_some_and(|(_, body)| body.contains(&shop.id))
    });
    let mut all = Map::new();
    for words in LISTINGS {
        all.insert(words.to_string(), shop.json(words));
    }
    for route in ROUTES {
        all.insert(route.to_string(), serde_json::from_str(&get(shop.http, route)).unwrap());
    }
    for (program, port) in [("the hub", shop.http), ("the agent", shop.till.health)] {
        for route in ["/healthz", "/readyz"] {
            get(port, route);
        }
        all.insert(format!("{program}'s metrics"), metric_types(&get(port, "/metrics")));
    }
    assert_has(&get(shop.http, "/"), "<html");
    let url = format!("http://127.0.0.1:{}/v1/event/stream", shop.http);
    Process::spawn(&mut command("curl", &["-sv", &url])).wait_log("200 OK");
    all
}

#[track_caller]
fn get(port: u16, route: &str) -> String {
    wait_for(route, || http_get(port, route).filter(|(status, _)| *status == 200)).1
}

/// An object with a key for each metric's name and type.
fn metric_types(page: &str) -> Value {
    let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let types = Map::from_iter(types.map(|name| (name.to_owned(), Value::Null)));
    assert!(!types.is_empty(), "{page}");
    types.into()
}

#[test]
fn json_keys_routes_and_metrics_outlast_an_upgrade_of_everything() {
    let mut shop = Shop::open(OLD, OLD);
    let old = read_all(&shop);
    shop.switch_tools(NEW);
    shop.switch_agent(NEW);
    shop.wait_online(NEW);
    shop.ctl("wait deployment/shop");
    let new = read_all(&shop);
    for (source, old) in &old {
        assert_kept(source, old, &new[source], Compare::Types);
    }
}
