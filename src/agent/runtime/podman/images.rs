//! Pulling, checking and removing images.

use super::api::{self, Api, Error, SLOW, encode};
use crate::agent::runtime::Fault;
use crate::agent::runtime::facts::StoredImage;
use crate::protocol::login::Login;
use crate::protocol::spec::{ContainerPath, ImageRef};
use bytes::Bytes;
use data_encoding::BASE64URL;
use hyper::http::request::Builder;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// From asking to the first layer. After that podman reports no progress to judge a stall by.
const FIRST_LAYER: Duration = Duration::from_mins(1);

/// podman says nothing while it asks a registry again, as it does after a 429.
const SLOW_ANSWER: Duration = Duration::from_secs(5);
const CHECK: Duration = Duration::from_mins(30);
/// Of an export that fails: first the marks that the image is not to blame, and then those that it is.
const NOT_DAMAGE: &[&str] = &[
    "no space left",
    "quota",
    "read-only",
    "too many open",
    "cannot allocate",
    "permission denied",
    "context canceled",
];
const DAMAGE: &[&str] = &[
    "reading blob",
    "layer not known",
    "json",
    "locating item",
    "did not match",
    "input/output error",
    "checksum",
];

async fn inspect(api: &Api, image: &ImageRef) -> Result<Value, Fault> {
    match api.get(&format!("images/{}/json", encode(image))).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Err(Fault::NoImage),
        answer => answer.map_err(super::classify),
    }
}

pub(super) async fn stored(api: &Api, image: &ImageRef) -> Result<StoredImage, Fault> {
    let about = inspect(api, image).await?;
    let base = about["RootFS"]["Layers"][0].as_str().unwrap_or_default().into();
    Ok(StoredImage { base, bytes: about["Size"].as_u64().unwrap_or(0) })
}

/// To export an image, podman rebuilds each layer and checks each file. It has written all of that
/// to its temporary folder by the time that it answers, so the answer's body is left unread.
pub(super) async fn damage(api: &Api, image: &ImageRef) -> Result<Option<String>, Fault> {
    let path = format!("images/{}/get?format=docker-archive", encode(image));
    let export = timeout(CHECK, api.open(api::request(Method::GET, &path), Bytes::new())).await;
    let has =
        |words: &str, marks: &[&str]| marks.iter().any(|mark| words.to_lowercase().contains(mark));
    match export.map_err(|_| Fault::Passing("podman took too long to read it".into()))? {
        Ok(_) => Ok(None),
        Err(error) if error.is(StatusCode::NOT_FOUND) => Err(Fault::NoImage),
        Err(Error::Refused(_, words)) if has(&words, DAMAGE) && !has(&words, NOT_DAMAGE) => {
            Ok(Some(words.split_whitespace().collect::<Vec<_>>().join(" ")))
        }
        Err(error) => Err(error.into()),
    }
}

/// What an image asks of its containers.
pub(super) struct Declared {
    pub volumes: Vec<ContainerPath>,
    /// The command of its `HEALTHCHECK`, or null.
    pub check: Value,
}

pub(super) async fn declared(api: &Api, image: &ImageRef) -> Result<Declared, Fault> {
    let image = inspect(api, image).await?;
    let paths =
        image["Config"]["Volumes"].as_object().into_iter().flat_map(|volumes| volumes.keys());
    let volumes = paths.filter_map(|path| ContainerPath::tidy(path).ok()).collect();
    Ok(Declared { volumes, check: image["Healthcheck"]["Test"].clone() })
}

pub(super) async fn pull(
    api: &Api,
    image: &ImageRef,
    login: Option<&Login>,
    limit: Duration,
    is_waiting: &(dyn Fn(bool) + Sync),
) -> Result<(), Fault> {
    if image.is_local() {
        return Err(Fault::Passing("it is not on the device; build or load it there".into()));
    }
    // Unasked, podman goes by the device's registries.conf.
    let plain = if image.is_on_loopback() { "&tlsVerify=false" } else { "" };
    let mut request =
        api::request(Method::POST, &format!("images/pull?reference={}{plain}", encode(image)));
    if let Some(Login { user, password }) = login {
        let login = json!({ "username": user, "password": password.expose() }).to_string();
        request = request.header("X-Registry-Auth", BASE64URL.encode(login.as_bytes()));
    }
    let (answered, mut has_answered) = watch::channel(false);
    let telling = async {
        if timeout(SLOW_ANSWER, has_answered.changed()).await.is_err() {
            is_waiting(true);
            let _ = has_answered.changed().await;
            is_waiting(false);
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = follow_pull(api, request, limit, &answered) => outcome,
        never = telling => never,
    }
}

async fn follow_pull(
    api: &Api,
    request: Builder,
    limit: Duration,
    answered: &watch::Sender<bool>,
) -> Result<(), Fault> {
    let started = Instant::now();
    let mut deadline = started + FIRST_LAYER;
    let stalled = |_| {
        Fault::Passing(match *answered.borrow() {
            true => "the registry stopped answering".into(),
            false => "the registry stopped answering, or keeps saying 429 Too Many Requests".into(),
        })
    };
    let mut reply =
        timeout_at(deadline, api.open(request, Bytes::new())).await.map_err(stalled)??;
    while let Some(line) =
        timeout_at(deadline, reply.line()).await.map_err(stalled)?.map_err(Error::from)?
    {
        let line: Value = serde_json::from_slice(&line).unwrap_or_default();
        if let Some(error) = line["error"].as_str() {
            let is_unreached =
                error.contains("pinging container registry") && error.contains("dial tcp");
            return Err(if is_unreached { Fault::NoRegistry } else { Fault::Passing }(
                error.into(),
            ));
        } else if line["id"].is_string() {
            return Ok(());
        } else if line["stream"].as_str().is_some_and(|step| step.starts_with("Copying")) {
            deadline = started + limit;
            answered.send_replace(true);
        }
    }
    Err(Fault::Passing("podman ended the pull without an image".into()))
}

pub(super) async fn remove(api: &Api, image: &ImageRef) -> Result<(), Fault> {
    let found = match inspect(api, image).await {
        Err(Fault::NoImage) => return Ok(()),
        // A damaged one can be removed, though it can't be described.
        Err(Fault::Release(_)) => Value::Null,
        found => found?,
    };
    // Removing by digest would take an image away from whoever has tagged it.
    let tags = found["RepoTags"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_delivered =
        |tag: &str| tag.parse::<ImageRef>().is_ok_and(|own| own.delivered_id().is_some());
    match tags.filter(|tag| image.is_pinned() && !tag.contains('@')).map(is_delivered).min() {
        Some(true) => return Err(Fault::Passing("the fleet has delivered it too".into())),
        Some(false) => return Ok(()),
        None => {}
    }
    Ok(api.delete(&format!("images/{}", encode(image)), SLOW).await?)
}
