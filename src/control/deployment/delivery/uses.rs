//! Which deployments use each build that is stored.

use crate::control::error::StoreError;
use crate::control::rollout::history;
use crate::control::store::bucket::{Bucket, for_each};
use crate::protocol::names::DeploymentName;
use crate::protocol::plan::Plan;
use crate::protocol::upgrade::BlobHash;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Default)]
pub(crate) struct Users {
    /// As a spec has it.
    pub name: Option<String>,
    pub platforms: BTreeSet<String>,
    /// In the plan.
    pub current: BTreeSet<DeploymentName>,
    /// In a history, for `rollout undo` and as the base of a patch.
    pub past: BTreeSet<DeploymentName>,
}

pub(crate) struct Uses {
    pub builds: BTreeMap<BlobHash, Users>,
    /// Otherwise something that could not be read may use any build.
    pub is_whole: bool,
}

pub(crate) async fn uses(bucket: &Bucket, plan: &Plan) -> Result<Uses, StoreError> {
    let versions = for_each(plan.entries(), |(name, entry)| async move {
        let past = history::read(bucket, name)
            .await?
            .revisions
            .into_iter()
            .map(|one| (one.entry.spec, false));
        let all =
            BTreeMap::from_iter(past.chain(entry.versions().map(|one| (one.spec.clone(), true))));
        Ok(Vec::from_iter(all.into_iter().map(|(hash, is_current)| (name, hash, is_current))))
    });
    let found = for_each(versions.await?.concat(), |(name, hash, is_current)| async move {
        let spec = bucket.spec(&hash).await?;
        let images =
            spec.map(|spec| Vec::from_iter(spec.containers.into_values().map(|one| one.image)));
        Ok((name, is_current, images))
    });
    let mut uses =
        Uses { builds: BTreeMap::new(), is_whole: plan.generation > 0 && !plan.has_foreign() };
    for (name, is_current, images) in found.await? {
        uses.is_whole &= images.is_some() || !is_current;
        for image in images.unwrap_or_default() {
            for (platform, id) in image.builds().clone() {
                let users = uses.builds.entry(id).or_default();
                users.name = Some(image.unpinned().to_string());
                users.platforms.insert(platform);
                if is_current { &mut users.current } else { &mut users.past }.insert(name.clone());
            }
        }
    }
    Ok(uses)
}
