//! What the page asks for. It ships with the page, and is no interface for others.

mod deployments;
mod devices;

use super::{Params, Refusal, not_found, not_loaded};
use crate::hub::cache::{Board, Filter, FleetCache};
use crate::protocol::selector::Selector;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::StatusCode;
use serde_json::Value;
use std::str::FromStr;
use std::sync::Arc;

type Cache = State<Arc<FleetCache>>;
type Answer<T = Json<Value>> = Result<T, Refusal>;

pub(super) fn routes() -> Router<Arc<FleetCache>> {
    Router::new()
        .route("/devices", get(get_changes))
        .route("/devices/{id}", get(get_device))
        .route("/select", get(get_selection))
        .route("/deployments", get(|cache| get_deployments(cache, false)))
        .route("/rollouts", get(|cache| get_deployments(cache, true)))
        .route("/events", get(get_events))
        .fallback(async || not_found("no such page"))
}

/// None if the parameter is absent or empty.
fn parse<T: FromStr<Err = String>>(given: &Params, name: &str) -> Answer<Option<T>> {
    let text = given.get(name).filter(|text| !text.is_empty());
    text.map(|text| text.parse())
        .transpose()
        .map_err(|cause| Refusal(StatusCode::BAD_REQUEST, cause))
}

/// What has changed since the page's `version`, or all if its `epoch` is another.
async fn get_changes(State(cache): Cache, Query(seen): Query<Params>) -> Answer<Response> {
    let number = |name: &str| seen.get(name)?.parse::<u64>().ok();
    let answer = |board: &Board| {
        let version = number("version").filter(|_| number("epoch") == Some(board.epoch.into()));
        Json(devices::changes(board, version.unwrap_or(0))).into_response()
    };
    cache.read(answer).map_err(not_loaded)
}

async fn get_device(State(cache): Cache, Path(id): Path<String>) -> Answer {
    let found =
        cache.read(|board| devices::detail(board, &id.parse().ok()?)).map_err(not_loaded)?;
    found.map(Json).ok_or_else(|| not_found("this fleet has no such device"))
}

async fn get_selection(State(cache): Cache, Query(given): Query<Params>) -> Answer {
    let selector: Selector = parse(&given, "selector")?.unwrap_or_default();
    let ids =
        |board: &Board| board.snapshot().matching(&selector).map(|one| one.id().as_str()).collect();
    cache.read(ids).map(Json).map_err(not_loaded)
}

async fn get_deployments(State(cache): Cache, only_moving: bool) -> Answer {
    let catalogue = cache.catalogue.borrow().clone().unwrap_or_default();
    cache.read(|board| Json(deployments::list(board, &catalogue, only_moving))).map_err(not_loaded)
}

async fn get_events(State(cache): Cache, Query(given): Query<Params>) -> Answer {
    let before = given.get("before").and_then(|position| position.split_once('-'));
    let filter = Filter {
        device: parse(&given, "device")?,
        deployment: parse(&given, "deployment")?,
        only_warnings: given.contains_key("warnings"),
        before: before.and_then(|(time, serial)| time.parse().ok().zip(serial.parse().ok())),
    };
    cache.read(|board| Json(devices::events(board, &filter))).map_err(not_loaded)
}
