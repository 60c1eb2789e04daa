//! What all images that are on their way share: the sources, the folder and the turn.

use super::packs::Folder;
use super::setback::Setback;
use crate::agent::link::Connection;
use crate::agent::pace::Pace;
use crate::agent::parcel::Imports;
use crate::agent::runtime::Fault;
use crate::agent::source::{self, Answer};
use crate::agent::{LiveConfig, Status};
use crate::protocol::delivery::{self, Catalogue, Pack, build_key};
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::task::lock;
use async_nats::Client;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;
use vecmap::VecMap;

/// A 2.9 server says nothing at all while it has no image.
const CATALOGUE_DEADLINE: Duration = Duration::from_secs(20);

pub(in crate::agent) struct Courier {
    pub(super) config: LiveConfig,
    pub(super) status: Status,
    pub(super) connection: Connection,
    pub imports: Imports,
    pub(super) pace: Pace,
    pub(super) folder: Folder,
    /// Images take turns, so that memory is bounded, and a layer that two share comes once.
    pub(super) turn: Mutex<Turn>,
    /// The packs on each build's last route.
    pub(super) claims: std::sync::Mutex<VecMap<BlobHash, Vec<Pack>>>,
}

#[derive(Default)]
pub(super) struct Turn {
    /// Rises whenever packs are removed or an image is loaded, which outdates every route.
    pub changes: u64,
    /// Packs that were of no use, and layers that podman lists and can't find. Each with the cause.
    pub shunned: VecMap<BlobHash, (Instant, String)>,
}

impl Courier {
    pub(in crate::agent) fn new(
        config: LiveConfig,
        status: Status,
        connection: Connection,
        imports: Imports,
        pace: Pace,
    ) -> Self {
        let folder = Folder(config.borrow().own_state_dir().join("images"));
        Self {
            config,
            status,
            connection,
            imports,
            pace,
            folder,
            turn: Mutex::default(),
            claims: Default::default(),
        }
    }

    pub(super) fn imported(&self, id: &BlobHash) -> Option<Catalogue> {
        self.imports.borrow().as_ref()?.parcel.catalogue(id)
    }

    /// What it goes by, if the image is one that it brings: a delivered one, or a registry's in a file.
    pub(in crate::agent) fn id_of(&self, image: &ImageRef) -> Option<BlobHash> {
        image
            .delivered_id()
            .or_else(|| image.digest().filter(|digest| self.imported(digest).is_some()))
    }

    /// Resolves once it is one, which for a registry's is when a file comes that holds it.
    pub(in crate::agent) async fn until_brings(&self, image: &ImageRef) {
        let mut imports = self.imports.clone();
        while self.id_of(image).is_none() {
            if imports.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Fails unless the build could be fetched just now.
    pub(in crate::agent) async fn confirm(&self, id: &BlobHash) -> Result<(), Fault> {
        let client = self.connection.borrow().clone();
        match client {
            _ if self.imported(id).is_some() => Ok(()),
            Some(client) => {
                self.catalogue(&client, id).await.map(drop).map_err(Setback::into_fault)
            }
            None => Err(Fault::NoRegistry("the device is offline".into())),
        }
    }

    pub(super) async fn catalogue(
        &self,
        client: &Client,
        id: &BlobHash,
    ) -> Result<Catalogue, Setback> {
        let subject = delivery::direct_get(&self.config.borrow().fleet, build_key(id));
        match source::direct_get(client, subject, CATALOGUE_DEADLINE).await {
            Ok(message) => Catalogue::unpack(id, &message.payload)
                .map_err(|cause| Setback::Unknown(format!("its catalogue on the server {cause}"))),
            Err(Answer::Absent) => Err(Setback::Unknown("it is not on the server".into())),
            Err(_) => Err(Setback::Silence),
        }
    }

    /// Removes the packs that none of the `awaited` builds needs, once that is known of each. Tells
    /// whether there were any.
    pub(in crate::agent) fn tidy(&self, awaited: &[BlobHash]) -> bool {
        let mut claims = lock(&self.claims);
        claims.retain(|id, _| awaited.contains(id));
        awaited.iter().all(|id| claims.contains_key(id))
            && self.folder.keep_only(&Vec::from_iter(claims.values().flatten().cloned()))
    }
}
