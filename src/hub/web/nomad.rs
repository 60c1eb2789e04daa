//! The part of Nomad's HTTP API that Traefik's provider reads. The fleet is a namespace, a
//! deployment is a job, and each of its services is a task group.

use super::{Params, Refusal, not_found, not_loaded};
use crate::hub::cache::FleetCache;
use crate::hub::discovery::catalogue::Catalogue;
use crate::sys::text;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::stream;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Registration<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    service_name: &'a str,
    namespace: &'a str,
    #[serde(rename = "NodeID")]
    node_id: &'a str,
    #[serde(rename = "JobID")]
    job_id: &'a str,
    datacenter: &'a str,
    tags: &'a [String],
    address: &'a str,
    port: u16,
}

/// The tag that `Tags contains "…"` asks for.
fn wanted_tag(filter: &str) -> Result<String, String> {
    let quoted = filter
        .trim()
        .strip_prefix("Tags")
        .and_then(|rest| rest.trim_start().strip_prefix("contains"));
    let tag = quoted.and_then(|quoted| serde_json::from_str(quoted).ok());
    tag.ok_or_else(|| {
        format!("the only filter here is Tags contains \"…\", not {}", text::quote(filter))
    })
}

type Cache = State<Arc<FleetCache>>;
type Headers = [(&'static str, String); 3];
type Answer = Result<Response, Refusal>;

pub(super) fn routes() -> Router<Arc<FleetCache>> {
    const HINT: &str =
        "try /v1/services, /v1/service/NAME, /v1/jobs, /v1/job/ID or /v1/event/stream";
    Router::new()
        .route("/services", get(services))
        .route("/service/", get(|cache, params| service(cache, Path(String::new()), params)))
        .route("/service/{name}", get(service))
        .route("/jobs", get(jobs))
        .route("/job/{id}", get(job))
        .fallback(async || not_found(HINT))
}

/// The headers that Nomad's client fails without, and the catalogue. Another namespace's is empty.
fn open(cache: &FleetCache, params: &Params) -> Result<(Headers, Arc<Catalogue>), Refusal> {
    let own = cache.catalogue.borrow().clone().ok_or_else(|| not_loaded(cache.why_not_loaded()))?;
    let headers = [
        ("x-nomad-index", own.index.to_string()),
        ("x-nomad-lastcontact", "0".into()),
        ("x-nomad-knownleader", "true".into()),
    ];
    let is_own = params
        .get("namespace")
        .is_none_or(|asked| [cache.fleet.as_str(), "*", ""].contains(&asked.as_str()));
    Ok((headers, if is_own { own } else { Arc::default() }))
}

async fn services(State(cache): Cache, Query(params): Query<Params>) -> Answer {
    let (headers, catalogue) = open(&cache, &params)?;
    let stubs = catalogue.services.iter().map(|(name, instances)| {
        // Most instances share one list.
        let mut lists: Vec<_> = instances.iter().map(|one| &one.tags).collect();
        lists.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let tags = BTreeSet::from_iter(lists.into_iter().flat_map(|tags| tags.iter()));
        json!({ "ServiceName": name, "Tags": tags })
    });
    let stubs: Vec<_> = stubs.collect();
    let namespace =
        (!stubs.is_empty()).then(|| json!({ "Namespace": cache.fleet, "Services": stubs }));
    Ok((headers, Json(namespace.as_slice())).into_response())
}

async fn service(
    State(cache): Cache,
    Path(name): Path<String>,
    Query(params): Query<Params>,
) -> Answer {
    let (headers, catalogue) = open(&cache, &params)?;
    let tag = params
        .get("filter")
        .map(String::as_str)
        .filter(|filter| !filter.is_empty())
        .map(wanted_tag);
    let tag = tag.transpose().map_err(|cause| Refusal(StatusCode::BAD_REQUEST, cause))?;
    let all =
        name.parse().ok().and_then(|name| catalogue.services.get(&name)).into_iter().flatten();
    let wanted = all.filter(|one| tag.as_ref().is_none_or(|tag| one.tags.contains(tag)));
    let listed = wanted.map(|one| Registration {
        id: &one.id,
        service_name: &name,
        namespace: cache.fleet.as_str(),
        node_id: one.device.as_str(),
        job_id: one.deployment.as_str(),
        datacenter: cache.fleet.as_str(),
        tags: &one.tags,
        address: &one.address,
        port: one.port,
    });
    Ok((headers, Json(listed.collect::<Vec<_>>())).into_response())
}

/// What every job has, and one more `key`.
fn job_with(cache: &FleetCache, id: &str, key: &str, value: Value) -> Value {
    json!({ "ID": id, "Name": id, "Namespace": cache.fleet, "Type": "service", key: value })
}

async fn jobs(State(cache): Cache, Query(params): Query<Params>) -> Answer {
    let (headers, catalogue) = open(&cache, &params)?;
    let all = catalogue
        .declared
        .keys()
        .map(|id| job_with(&cache, id.as_str(), "Status", "running".into()));
    Ok((headers, Json(Value::from_iter(all))).into_response())
}

/// A group without instances has a count of 0, so that Traefik keeps its route and answers 503.
async fn job(State(cache): Cache, Path(id): Path<String>, Query(params): Query<Params>) -> Answer {
    let (headers, catalogue) = open(&cache, &params)?;
    let declared = id.parse().ok().and_then(|name| catalogue.declared.get(&name));
    let groups =
        declared.ok_or_else(|| not_found("job not found"))?.iter().map(|(name, (tags, count))| {
            json!({
                "Name": name,
                "Count": count,
                "Scaling": { "Enabled": true },
                "Services": [{ "Name": name, "Provider": "nomad", "Tags": tags }],
                "Tasks": [],
            })
        });
    Ok((headers, Json(job_with(&cache, &id, "TaskGroups", groups.collect()))).into_response())
}

/// A line for each change from now on. A slow reader gets only the latest.
pub(super) async fn changes(State(cache): Cache, Query(params): Query<Params>) -> Answer {
    let (headers, _) = open(&cache, &params)?;
    let lines = stream::unfold(cache.catalogue.subscribe(), |mut catalogue| async move {
        catalogue.changed().await.ok()?;
        let index = catalogue.borrow_and_update().as_ref()?.index;
        Some((Ok::<_, Infallible>(format!("{{\"Index\":{index}}}\n")), catalogue))
    });
    Ok((headers, [(CONTENT_TYPE, "application/json")], Body::from_stream(lines)).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn only_the_filter_that_traefik_sends_is_understood() {
        assert_eq!(wanted_tag(r#"Tags contains "a.enable=\"true""#).unwrap(), "a.enable=\"true");
        for other in [
            r#"Tags not contains "a""#,
            r#"Tags contains "a" or Tags contains "b""#,
            "Tags contains a",
        ] {
            assert!(wanted_tag(other).is_err(), "{other}");
        }
    }

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&[r#"Tags contains "a.enable=true""#], wanted_tag, |tag| {
            wanted_tag(&format!("Tags contains {}", json!(tag))) == Ok(tag)
        });
    }
}
