//! What an image that comes through the fleet needs of podman: what it has, the files of an old
//! image, and loading a new one.

use super::Podman;
use super::api::{self, Error, SLOW, encode, within};
use crate::agent::runtime::Fault;
use crate::protocol::delivery::{Holding, from_digest};
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use bytes::Bytes;
use hyper::Method;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::sync::mpsc;

/// For gigabytes on a slow card.
const LOAD: Duration = Duration::from_hours(3);

impl Podman {
    pub(super) async fn held_images(&self) -> Result<Vec<Holding>, Fault> {
        let (all, mut held): (Value, _) = (self.api.get("images/json").await?, Vec::new());
        let ids = all.as_array().into_iter().flatten().filter_map(|one| one["Id"].as_str());
        for id in ids.filter_map(|id| id.parse::<BlobHash>().ok()) {
            match self.api.get::<Value>(&format!("images/{id}/json")).await {
                Ok(about) => {
                    let layers = about["RootFS"]["Layers"].as_array().into_iter().flatten();
                    let layers = layers.filter_map(|layer| from_digest(layer.as_str()?)).collect();
                    held.push(Holding { id, layers });
                }
                // It is damaged, or has just been removed.
                Err(Error::Refused(..)) => {}
                Err(down) => return Err(down.into()),
            }
        }
        Ok(held)
    }

    pub(super) async fn tag(&self, id: &BlobHash, image: &ImageRef) -> Result<(), Fault> {
        let (repository, tag) = (encode(image.place()), image.tag().unwrap_or_default());
        let path = format!("images/{id}/tag?repo={repository}&tag={tag}");
        Ok(self.api.call(Method::POST, &path, Value::Null, SLOW).await.map(drop)?)
    }

    /// The container that is never started, and is there only to be read. It has no label of ours,
    /// so it is nobody's workload.
    fn reader(&self) -> String {
        format!("fleet-agent-reader.{}.{}", self.owner.fleet, self.owner.device)
    }

    async fn remove_reader(&self) -> Result<(), Error> {
        self.api.delete(&format!("containers/{}?force=true", self.reader()), SLOW).await
    }

    /// Also for one that a power cut has left, which would keep its image for ever.
    pub(super) async fn remove_idle_reader(&self) {
        if let Ok(mut reading) = self.reading.try_lock() {
            *reading = None;
            let _ = self.remove_reader().await;
        }
    }

    async fn make_reader(&self, id: &BlobHash) -> Result<(), Error> {
        self.remove_reader().await?;
        let container = json!({
            "name": self.reader(),
            "image": id,
            "entrypoint": [],
            "command": ["none"],
            "user": "0:0",
            "image_volume_mode": "ignore",
            "netns": { "nsmode": "none" },
        });
        self.api.call(Method::POST, "containers/create", container, SLOW).await?;
        // Unmounting syncs the whole disk, and so would put on the card what was only on its way through.
        let _ = self
            .api
            .call(Method::POST, &format!("containers/{}/mount", self.reader()), Value::Null, SLOW)
            .await;
        Ok(())
    }

    /// To export the image itself, podman would first write it twice over to its temporary folder.
    pub(super) async fn send_files(
        &self,
        id: &BlobHash,
        folder: &str,
        tar: mpsc::Sender<Bytes>,
    ) -> Result<(), Fault> {
        let mut reading = self.reading.lock().await;
        if reading.take().as_ref() != Some(id) {
            self.make_reader(id).await?;
        }
        let path = encode(format!("/{folder}/."));
        let path = format!("containers/{}/archive?path={path}", self.reader());
        let mut reply =
            within(SLOW, self.api.open(api::request(Method::GET, &path), Bytes::new())).await?;
        while let Some(piece) = within(SLOW, async { Ok(reply.chunk().await?) }).await?
            && tar.send(piece).await.is_ok()
        {}
        *reading = Some(id.clone());
        Ok(())
    }

    pub(super) async fn load_archive(&self, tar: mpsc::Receiver<Bytes>) -> Result<(), Fault> {
        let loaded = within(LOAD, self.api.upload(Method::POST, "images/load", tar)).await;
        self.remove_idle_reader().await;
        Ok(loaded?)
    }
}
