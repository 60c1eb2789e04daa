//! The part of Nomad's HTTP API that Traefik's provider reads. The fleet is a namespace, a
//! deployment is a job, and each of its services is a task group.

use super::{Answer, Body, Query, json, not_loaded};
use crate::hub::catalogue::Catalogue;
use crate::hub::lookout::Lookout;
use crate::sys::text;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::Frame;
use hyper::header::HeaderValue;
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;

pub const STREAM: &str = "/v1/event/stream";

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
fn wanted_tag(filter: &str) -> Result<String, (StatusCode, String)> {
    let quoted = filter
        .trim()
        .strip_prefix("Tags")
        .and_then(|rest| rest.trim_start().strip_prefix("contains"));
    let tag = quoted.and_then(|quoted| serde_json::from_str(quoted).ok());
    tag.ok_or_else(|| {
        (
            StatusCode::BAD_REQUEST,
            format!("the only filter here is Tags contains \"…\", not {}", text::quote(filter)),
        )
    })
}

fn services(catalogue: &Catalogue, namespace: &str) -> Value {
    let stubs = catalogue.services.iter().map(|(name, instances)| {
        // Most instances share one list.
        let mut lists: Vec<_> = instances.iter().map(|one| &one.tags).collect();
        lists.dedup_by(|a, b| std::sync::Arc::ptr_eq(a, b));
        json!({ "ServiceName": name, "Tags": BTreeSet::from_iter(lists.into_iter().flat_map(|tags| tags.iter())) })
    });
    let stubs: Vec<_> = stubs.collect();
    Value::from_iter(
        (!stubs.is_empty()).then(|| json!({ "Namespace": namespace, "Services": stubs })),
    )
}

/// A group without instances has a count of 0, so that Traefik keeps its route and answers 503.
fn job(catalogue: &Catalogue, namespace: &str, id: &str) -> Option<Value> {
    let groups = catalogue.declared.get(&id.parse().ok()?)?.iter().map(|(name, (tags, count))| {
        json!({ "Name": name, "Count": count, "Scaling": { "Enabled": true }, "Services": [{ "Name": name, "Provider": "nomad", "Tags": tags }], "Tasks": [] })
    });
    Some(
        json!({ "ID": id, "Name": id, "Namespace": namespace, "Type": "service", "TaskGroups": Value::from_iter(groups) }),
    )
}

pub fn answer(lookout: &Lookout, path: &str, query: &Query) -> Answer {
    let (own, namespace) = (
        lookout.catalogue.borrow().clone().ok_or_else(|| not_loaded(lookout.why_not_loaded()))?,
        lookout.fleet.as_str(),
    );
    let (is_own, none) = (
        query.get("namespace").is_none_or(|asked| [namespace, "*", ""].contains(&asked.as_str())),
        Catalogue::default(),
    );
    let catalogue = if is_own { &own } else { &none };
    let mut response = match path.split('/').skip(2).collect::<Vec<_>>()[..] {
        ["services"] => json(&services(catalogue, namespace)),
        ["service", name] => {
            let tag = query.get("filter").filter(|filter| !filter.is_empty()).map(|filter| wanted_tag(filter)).transpose()?;
            let all = name.parse().ok().and_then(|name| catalogue.services.get(&name)).into_iter().flatten();
            let listed = all.filter(|one| tag.as_ref().is_none_or(|tag| one.tags.contains(tag))).map(|one| Registration {
                id: &one.id,
                service_name: name,
                namespace,
                node_id: one.device.as_str(),
                job_id: one.deployment.as_str(),
                datacenter: namespace,
                tags: &one.tags,
                address: &one.address,
                port: one.port,
            });
            json(&listed.collect::<Vec<_>>())
        }
        ["jobs"] => json(&Value::from_iter(catalogue.declared.keys().map(|id| json!({ "ID": id, "Name": id, "Namespace": namespace, "Type": "service", "Status": "running" })))),
        ["job", id] => json(&job(catalogue, namespace, id).ok_or((StatusCode::NOT_FOUND, "job not found".into()))?),
        _ if path == STREAM => json(&()),
        _ => return Err((StatusCode::NOT_FOUND, "try /v1/services, /v1/service/NAME, /v1/jobs, /v1/job/ID or /v1/event/stream".into())),
    };
    // Nomad's client fails without these.
    let headers = response.headers_mut();
    headers.insert("x-nomad-index", own.index.into());
    headers.insert("x-nomad-lastcontact", 0.into());
    headers.insert("x-nomad-knownleader", HeaderValue::from_static("true"));
    Ok(response)
}

/// A line for each change from now on. A slow reader gets only the latest.
pub fn changes(lookout: &Lookout) -> Body {
    let lines = stream::unfold(lookout.catalogue.subscribe(), |mut catalogue| async move {
        catalogue.changed().await.ok()?;
        let index = catalogue.borrow_and_update().as_ref()?.index;
        Some((Ok(Frame::data(Bytes::from(format!("{{\"Index\":{index}}}\n")))), catalogue))
    });
    StreamBody::new(lines).boxed_unsync()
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
        let parse = |given: &str| wanted_tag(given).map_err(|(_, words)| words);
        mangle::check_word(&[r#"Tags contains "a.enable=true""#], parse, |tag| {
            parse(&format!("Tags contains {}", json!(tag))) == Ok(tag)
        });
    }
}
