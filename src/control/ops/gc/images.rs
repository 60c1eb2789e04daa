//! Erases the builds that neither the plan nor a history uses, and the packs that no build has.

use super::Round;
use super::values::Grace;
use crate::control::deployment::delivery;
use crate::control::error::StoreError;
use crate::control::store::bucket::Bucket;
use crate::protocol::delivery::{Catalogue, build_key, chunk_key};
use crate::protocol::keys::Key;
use crate::sys::text;
use std::collections::BTreeSet;

pub(super) async fn collect(
    round: &mut Round,
    bucket: &Bucket,
    grace: Grace,
) -> Result<(), StoreError> {
    if bucket.images_usage().await?.is_none() {
        return Ok(());
    }
    // A build is stored before the plan names it, so the plan is read after it.
    let builds = bucket.catalogues().await?;
    let planned = bucket.read(Key::Plan).await?.map(|plan| plan.time);
    let plan = bucket.plan().await?;
    let uses = delivery::uses(bucket, &plan).await?;
    let recent = || {
        format!(
            "it was stored in the last {}, and may be about to be used",
            text::span(grace.age())
        )
    };
    let (mut kept, mut freed) = (BTreeSet::new(), BTreeSet::new());
    let mut is_any_unread = false;
    for (id, catalogue) in &builds {
        let Some((written, place)) = bucket.image_written(&build_key(id)).await? else { continue };
        let is_passed_over =
            matches!(grace, Grace::Least) && planned.is_some_and(|plan| written < plan);
        let why = match () {
            () if uses.builds.contains_key(id) => Some("the plan or a history uses it".into()),
            () if !uses.is_whole => Some("a deployment that can't be read may use it".into()),
            () => (!is_passed_over && !round.is_older(written, grace.age())).then(recent),
        };
        if why.is_none() && !round.dry_run {
            bucket.erase_images(&build_key(id), place).await?;
        }
        is_any_unread |= why.is_some() && catalogue.is_none();
        let packs = catalogue.iter().flat_map(Catalogue::packs).map(|pack| pack.hash.to_string());
        if why.is_some() { &mut kept } else { &mut freed }.extend(packs);
        let name = catalogue.as_ref().map_or("damaged", |one| &one.name);
        round.note("image", format_args!("{name} {id:.12}"), why);
    }
    if is_any_unread {
        round.note(
            "image",
            "every layer",
            Some("one that is in use can't be read, and may have any".into()),
        );
        return Ok(());
    }
    let chunks = bucket.image_keys(&chunk_key("*", "*")).await?;
    let packs = BTreeSet::from_iter(chunks.iter().filter_map(|key| key.split('.').nth(1)));
    for pack in packs.into_iter().filter(|pack| !kept.contains(*pack)) {
        let chunks = chunk_key(pack, "*");
        let Some((written, place)) = bucket.image_written(&chunks).await? else { continue };
        let is_spent = freed.contains(pack) || round.is_older(written, grace.age());
        if is_spent && !round.dry_run {
            bucket.erase_images(&chunks, place).await?;
        }
        if !freed.contains(pack) {
            round.note("unfinished upload", format_args!("{pack:.12}"), (!is_spent).then(recent));
        }
    }
    if round.dry_run { Ok(()) } else { bucket.release_image_room().await }
}
