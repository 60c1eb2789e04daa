//! Pulling and removing images.

use super::api::{self, Api, Error, SLOW, encode};
use crate::agent::runtime::Fault;
use crate::protocol::login::Login;
use crate::protocol::spec::{ContainerPath, ImageRef};
use bytes::Bytes;
use data_encoding::BASE64URL;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// From asking to the first layer. After that podman reports no progress to judge a stall by.
const FIRST_LAYER: Duration = Duration::from_mins(1);

async fn inspect(api: &Api, image: &ImageRef) -> Result<Value, Fault> {
    match api.get(&format!("images/{}/json", encode(image))).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Err(Fault::NoImage),
        answer => Ok(answer?),
    }
}

pub async fn declared_volumes(api: &Api, image: &ImageRef) -> Result<Vec<ContainerPath>, Fault> {
    let image = inspect(api, image).await?;
    let paths =
        image["Config"]["Volumes"].as_object().into_iter().flat_map(|volumes| volumes.keys());
    Ok(paths.filter_map(|path| ContainerPath::tidy(path).ok()).collect())
}

pub async fn pull(
    api: &Api,
    image: &ImageRef,
    login: Option<&Login>,
    limit: Duration,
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
    let started = Instant::now();
    let mut deadline = started + FIRST_LAYER;
    let stalled = |_| Fault::Passing("the registry stopped answering".into());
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
        }
    }
    Err(Fault::Passing("podman ended the pull without an image".into()))
}

pub async fn remove(api: &Api, image: &ImageRef) -> Result<(), Fault> {
    let found = match inspect(api, image).await {
        Err(Fault::NoImage) => return Ok(()),
        found => found?,
    };
    // Removing by digest would take an image away from whoever has tagged it.
    let mut tags = found["RepoTags"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if image.is_pinned() && tags.any(|tag| !tag.contains('@')) {
        return Ok(());
    }
    Ok(api.delete(&format!("images/{}", encode(image)), SLOW).await?)
}
