//! Lists the images that the fleet stores.

use crate::control::deployment::delivery::{self, Users};
use crate::control::error::OpResult;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::protocol::delivery::Catalogue;
use crate::protocol::upgrade::BlobHash;

pub(crate) struct StoredBuild {
    pub id: BlobHash,
    /// None if the server lacks it, or it is damaged.
    pub catalogue: Option<Catalogue>,
    pub users: Users,
}

pub(crate) struct Images {
    /// With those that the plan uses and the server lacks.
    pub builds: Vec<StoredBuild>,
    /// What the server holds in all. A layer that builds share is stored once.
    pub bytes: u64,
}

pub(crate) async fn list(target: &Target) -> OpResult<Images> {
    let bucket = Bucket::open(target).await?;
    let plan = bucket.plan().await?;
    let mut users = delivery::uses(&bucket, &plan).await?.builds;
    let stored = bucket.catalogues().await?.into_iter();
    let mut builds = Vec::from_iter(stored.map(|(id, catalogue)| StoredBuild {
        users: users.remove(&id).unwrap_or_default(),
        id,
        catalogue,
    }));
    builds.sort_by_key(|one| {
        (one.catalogue.as_ref().map(|one| one.name.clone()), one.users.platforms.clone())
    });
    let lacking = users.into_iter().filter(|(_, users)| !users.current.is_empty());
    builds.extend(lacking.map(|(id, users)| StoredBuild { id, catalogue: None, users }));
    Ok(Images { builds, bytes: bucket.images_usage().await?.map_or(0, |usage| usage.bytes) })
}

/// Whether the server holds any.
pub(crate) async fn are_stored(target: &Target) -> OpResult<bool> {
    Ok(Bucket::open(target).await?.images_usage().await?.is_some_and(|usage| usage.bytes > 0))
}
