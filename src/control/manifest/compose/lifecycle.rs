//! When a service starts and restarts, and how it is checked.

use super::{Project, given, name, only_values};
use crate::config::document::{Field, Table};
use crate::control::manifest::advanced;
use crate::control::manifest::fields::{self, RESTARTS, each, flag, string};
use crate::protocol::names::ContainerName;
use crate::protocol::spec::advanced::SHAREABLE;
use crate::protocol::spec::{Container, Dependency, Health, Restart, Span};
use serde_json::json;
use std::time::Duration;

const CONDITIONS: [(&str, Dependency); 3] = [
    ("service_started", Dependency::Started),
    ("service_healthy", Dependency::Healthy),
    ("service_completed_successfully", Dependency::Completed),
];

/// Whether another service waits for the service `key` with this condition.
fn is_awaited(project: &Project<'_, '_>, key: &str, wanted: &str) -> bool {
    project.root.section("services").entries().any(|(_, service)| {
        let condition = ["depends_on", key, "condition"]
            .iter()
            .try_fold(service, |field, key| field.is_table().then(|| field.map().get(key))?);
        condition.and_then(|field| field.scalar()) == Some(wanted)
    })
}

/// The policy that the service states.
pub(super) fn restart(project: &mut Project<'_, '_>, table: &Table<'_>) -> Option<Restart> {
    let deploy = table.section("deploy");
    only_values(&deploy, "mode", &["replicated", "global"]);
    let field =
        given(&deploy.section("restart_policy"), "condition").or(given(table, "restart"))?;
    if field.scalar().is_some_and(|policy| policy.starts_with("on-failure:")) {
        project.note(&field, "the limit is ignored; restarts back off, and never end");
        return Some(Restart::OnFailure);
    }
    let others = [("any", Restart::Always), ("none", Restart::Never), ("false", Restart::Never)];
    Some(field.choice(&[&RESTARTS[..], &others].concat()).unwrap_or_default())
}

/// Without a policy it may be a job. If it is a server, nobody is there to start it again.
pub(super) fn likely_restart(project: &Project<'_, '_>, key: &str, table: &Table<'_>) -> Restart {
    let serves = ["ports", "expose", "healthcheck"].iter().any(|key| table.get(key).is_some())
        || project.services().any(|(_, other)| {
            let mut modes = SHAREABLE.iter().filter_map(|kind| other.map().get(kind)?.scalar());
            modes.any(|mode| project.sibling(mode) == Some(key))
        });
    match serves && !is_awaited(project, key, "service_completed_successfully") {
        true => Restart::Always,
        false => Restart::OnFailure,
    }
}

pub(super) fn depends_on(project: &mut Project<'_, '_>, one: &mut Container, field: &Field<'_>) {
    for (key, at, settings) in super::names(field) {
        let get = |key| given(settings.as_ref()?, key);
        let Some(other) = name::<ContainerName>(&at, key) else { continue };
        if get("required").is_some_and(|field| !flag(&field)) {
            if !project.services().any(|(own, _)| own == key) {
                continue;
            }
            project.note(&at, format!("{key} is waited for, though it is not required"));
        }
        if get("restart").is_some_and(|field| flag(&field)) {
            advanced::push(&mut one.advanced, "restart_with", other.to_string());
        }
        let until = get("condition").and_then(|field| field.choice(&CONDITIONS));
        one.depends_on.insert(other, until.unwrap_or(Dependency::Started));
    }
}

pub(super) fn health(
    project: &mut Project<'_, '_>,
    key: &str,
    one: &mut Container,
    whole: &Field<'_>,
) {
    let table = whole.map().section("healthcheck");
    let is_asked = table.entries().next().is_some() || is_awaited(project, key, "service_healthy");
    if !is_asked || table.get("disable").is_some_and(|field| flag(&field)) {
        return;
    }
    let test = given(&table, "test").filter(|test| !test.list().is_empty());
    let exec = match &test {
        Some(test) => command(test),
        None => Some(Vec::new()),
    };
    let Some(exec) = exec else { return };
    if test.is_none() {
        one.advanced.0.insert("image_health".into(), json!(true));
        let at = whole.map().get("healthcheck").unwrap_or(whole.clone());
        project.note(&at, format!("{key} gets its image's check, and passes if there is none"));
    }
    // To Docker, 0 is the default.
    let span = |key, seconds| {
        let own = given(&table, key).and_then(|field| field.parse::<Span>());
        Span::or(own.filter(|span| !span.0.is_zero()), seconds)
    };
    let interval = span("interval", 30);
    let retries =
        given(&table, "retries").and_then(|field| field.number()).filter(|count| *count > 0);
    // Docker gives a starting container its retries on top of the start period.
    let start = span("start_period", 0) + interval.saturating_mul(retries.unwrap_or(3).min(10_000));
    // The image's own take the place of Docker's defaults.
    let is_set = |key| test.is_some() || given(&table, key).is_some();
    one.health = Some(Health {
        exec,
        interval: is_set("interval").then_some(Span(interval)),
        timeout: is_set("timeout").then_some(Span(span("timeout", 30))),
        retries,
        start_period: Some(Span(start.min(Duration::from_hours(24)))),
        ..Health::default()
    });
}

/// None if it turns the check off.
fn command(test: &Field<'_>) -> Option<Vec<String>> {
    let words: Vec<String> = each(test, string);
    match (test.scalar(), words.split_first()) {
        (Some(line), _) => Some(fields::shell(line)),
        (_, Some((kind, _))) if kind == "NONE" => None,
        (_, Some((kind, command))) if kind == "CMD" => Some(command.to_vec()),
        (_, Some((kind, command))) if kind == "CMD-SHELL" => {
            Some(fields::shell(&command.join(" ")))
        }
        _ => test.fail("start the list with CMD, CMD-SHELL or NONE"),
    }
}
