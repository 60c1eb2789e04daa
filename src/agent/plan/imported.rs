//! What an imported file adds to what the device knows. As with the server's word, nothing is lowered.

use super::known::{Known, Merged};
use super::share::SpecCache;
use crate::agent::parcel::{Parcel, Word};
use crate::agent::source::Answer;
use crate::agent::trust::Guard;
use crate::agent::workloads::{Command, Hold};
use crate::config::Config;
use crate::protocol::delivery::own_platform;
use crate::protocol::keys::Key;
use crate::protocol::names::DeploymentName;
use crate::protocol::spec::{ImageRef, SpecHash};

const NOT_IN_FILE: &str = "is not in the file";

pub(super) fn merge(
    known: &mut Known,
    word: &Word,
    config: &Config,
    holds: &dyn Fn(&DeploymentName) -> bool,
) -> Merged {
    let (changed, _) = known.merge_record(&word.record.clone().unwrap_or_default());
    let labels = known.record.clone().unwrap_or_default().relabel(config.all_labels());
    let merged = known.merge_plan(word.plan.clone(), &labels, holds);
    Merged { changed: changed || merged.changed, ..merged }
}

/// A spec or a secret, or why the file doesn't give it.
pub(super) fn value(parcel: &Parcel, key: &Key, guard: &Guard) -> Result<Vec<u8>, String> {
    match (key, parcel.value(key, guard)) {
        (Key::Secret(..), Answer::Absent) => {
            Err(format!("{NOT_IN_FILE}; `fleetctl export --with-secrets` puts it in"))
        }
        (_, Answer::Absent) => Err(NOT_IN_FILE.into()),
        (Key::Spec(hash), Answer::Value(bytes, _)) if SpecHash::of(&bytes) != *hash => {
            Err("in the file is damaged".into())
        }
        (_, answer) => answer.required(),
    }
}

/// A line for each deployment that the file changes here, or can't. Fails if a value in it is not sound.
pub(in crate::agent) fn foresee(
    mut known: Known,
    word: Word,
    parcel: &Parcel,
    guard: &Guard,
    config: &Config,
) -> Result<Vec<String>, String> {
    let before = known.clone();
    let Merged { behind, foreign, .. } = merge(&mut known, &word, config, &|_| true);
    let (mut specs, mut lines) = (SpecCache::default(), Vec::new());
    let orders = loop {
        let share = specs.share(&known, config);
        if share.wanted.is_empty() {
            break share.orders;
        }
        for key in share.wanted {
            match value(parcel, &key, guard) {
                Err(cause) if !cause.starts_with(NOT_IN_FILE) => {
                    return Err(format!("{key} {cause}"));
                }
                found => specs.put(key, found),
            }
        }
    };
    let lacks = |image: &ImageRef| {
        image.delivered_id().or(image.digest()).and_then(|id| parcel.catalogue(&id)).is_none()
    };
    let old = SpecCache::default().share(&before, config).orders;
    for (name, order) in orders.each.iter().filter(|(name, _)| !behind.contains(name)) {
        let had = old.each.get(name).is_some_and(|old| matches!(old.command, Command::Hold(_)));
        let words = match &order.command {
            Command::Hold(Hold { refused: true, reason, .. }) => format!("is refused: {reason}"),
            Command::Hold(Hold { reason, .. }) => {
                format!("waits, unless the device has what it lacks: {reason}")
            }
            Command::Run { release, .. }
                if let Some((image, _)) = release.logins().find(|(image, _)| lacks(image)) =>
            {
                format!(
                    "waits, unless the device has what it lacks: {} for {} {NOT_IN_FILE}",
                    image.brief(),
                    own_platform()
                )
            }
            Command::Run { release, .. } => format!("runs as spec {}", release.hash.short()),
            _ if order.stage.is_some() => "is staged".into(),
            Command::Remove if had => "is removed".into(),
            Command::Remove => continue,
            Command::Keep => "stays as it is, since its rollout has not reached this device".into(),
        };
        lines.push(format!("{name} {words}"));
    }
    lines.extend(
        behind
            .iter()
            .map(|name| format!("{name} stays as it is, since the device has later word of it")),
    );
    lines.extend(foreign.iter().map(|name| format!("{name} needs a newer agent")));
    lines.extend(
        orders
            .cordon
            .filter(|(_, cordon)| cordon.paused)
            .map(|_| "the device is paused, and takes no change".into()),
    );
    Ok(lines)
}
