//! Copies files to and from a container. podman does the work, so the image needs no `tar`.

use super::api::{self, Api, Error, encode};
use crate::agent::runtime::Sink;
use crate::protocol::command::Input;
use bytes::Bytes;
use hyper::{Method, StatusCode};
use serde_json::json;
use tokio::sync::mpsc;

fn naming(path: &str, error: Error) -> Error {
    match error.is(StatusCode::NOT_FOUND) {
        true => Error::Refused(StatusCode::NOT_FOUND, format!("the container has no {path}")),
        false => error,
    }
}

pub(super) async fn out_of(api: &Api, archive: &str, path: &str, tar: &Sink) -> Result<(), Error> {
    let request = api::request(Method::GET, &format!("{archive}?path={}", encode(path)));
    let mut reply = api.open(request, Bytes::new()).await.map_err(|error| naming(path, error))?;
    while let Some(piece) = reply.chunk().await? {
        tar.write(false, &piece).await;
    }
    Ok(())
}

async fn is_folder(api: &Api, archive: &str, path: &str) -> Result<bool, Error> {
    let request = api::request(Method::HEAD, &format!("{archive}?path={}", encode(path)));
    let reply = match api.open(request, Bytes::new()).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(false),
        reply => reply?,
    };
    let about = reply.header("x-docker-container-path-stat").unwrap_or_default();
    let about = data_encoding::BASE64URL.decode(about.as_bytes()).unwrap_or_default();
    Ok(serde_json::from_slice::<serde_json::Value>(&about)
        .is_ok_and(|about| about["isDir"] == true))
}

pub(super) async fn into(
    api: &Api,
    archive: &str,
    path: &str,
    name: &str,
    mut tar: mpsc::Receiver<Input>,
) -> Result<(), Error> {
    let (folder, new_name) = match path.rsplit_once('/') {
        Some((folder, own)) if !own.is_empty() && !is_folder(api, archive, path).await? => {
            (&path[..=folder.len()], own)
        }
        _ => (path, name),
    };
    if !is_folder(api, archive, folder).await? {
        return Err(Error::Refused(
            StatusCode::NOT_FOUND,
            format!("the container has no folder {folder}"),
        ));
    }
    // Or a file would take the place of a whole folder.
    let query = format!(
        "path={}&rename={}&noOverwriteDirNonDir=true",
        encode(folder),
        encode(json!({ name: new_name }))
    );
    let (pieces, body) = mpsc::channel(1);
    let feeding = async {
        while let Some(input) = tar.recv().await {
            let piece = match input {
                Input::Data(data) if !data.0.is_empty() => data.0.into(),
                Input::End => Bytes::new(),
                _ => continue,
            };
            let _ = pieces.send(piece).await;
        }
        std::future::pending().await
    };
    let path = format!("{archive}?{query}");
    tokio::select! {
        outcome = api.upload(Method::PUT, &path, body) => outcome,
        never = feeding => never,
    }
}
