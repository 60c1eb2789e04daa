//! Writes all that a selector's devices need into one file, for those that have no network.

mod audience;

use super::observer::{Event, Observer, notify};
use crate::control::deployment::delivery::{ExportFile, Shipping};
use crate::control::deployment::resolve::Pinning;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::state::live::LiveFleet;
use crate::control::store::audit;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::control::store::value::StoredValue;
use crate::protocol::FORMAT;
use crate::protocol::audit::AuditEntry;
use crate::protocol::export::{COVER, Cover, VALUE};
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, SecretName};
use crate::protocol::plan::{Entry, Plan};
use crate::protocol::selector::Selector;
use crate::protocol::signature::HEADER;
use crate::protocol::spec::Spec;
use crate::protocol::stored::{SecretValue, Stored};
use audience::{Audience, Record};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

pub(crate) struct Request {
    pub selector: Selector,
    pub with_secrets: bool,
    /// For the devices that have never reported.
    pub platforms: Vec<String>,
    pub pinning: Pinning,
}

#[derive(Default)]
pub(crate) struct Exported {
    pub devices: usize,
    pub tokens: usize,
    /// Those that it has any build for.
    pub platforms: BTreeSet<String>,
    /// Each with the secrets that it uses.
    pub deployments: BTreeMap<DeploymentName, BTreeSet<SecretName>>,
    /// Of what else a device will lack, or won't do.
    pub warnings: BTreeSet<String>,
}

fn add(file: &mut ExportFile<'_>, key: &Key, stored: &StoredValue) -> OpResult<()> {
    Ok(file.signed(&format!("{VALUE}{key}"), stored.signature(), &stored.bytes)?)
}

async fn copy<T: Stored>(bucket: &Bucket, file: &mut ExportFile<'_>, key: Key) -> OpResult<T> {
    let gone = || {
        ErrorKind::NotFound.because(format!("{key} is not on the server; apply or set it again"))
    };
    let (value, stored) = bucket.get_as_stored(&key).await?.ok_or_else(gone)?;
    add(file, &key, &stored).map(|()| value)
}

/// The fleet's version of each of the spec's secrets, and each selected device's own.
fn secret_keys(spec: &Spec, version: &Entry, audience: &Audience<'_>) -> Vec<Key> {
    let used = spec.secrets();
    let records = audience.records.iter().filter(|one| one.is_selected);
    let own = records.flat_map(|Record { id, record, .. }| record.references(id));
    let shared = version.secrets.iter().filter(|(_, number)| **number > 0);
    let all = own.chain(shared.map(|(name, number)| Key::Secret(None, name.clone(), *number)));
    all.filter(|key| matches!(key, Key::Secret(_, name, _) if used.contains(name))).collect()
}

pub(crate) async fn export(
    target: &Target,
    request: &Request,
    out: &mut (dyn Write + Send),
    observer: &mut impl Observer,
) -> OpResult<Exported> {
    let fleet = LiveFleet::take(target).await?;
    let bucket = &fleet.bucket;
    bucket.require_writer()?;
    let audience = Audience::of(&fleet, &request.selector, &request.platforms).await?;
    let (selector, tokens) = (request.selector.clone(), audience.tokens.clone());
    let cover = Cover { v: FORMAT, fleet: target.fleet.clone(), selector, tokens };
    let cover = cover
        .encode()
        .map_err(|cause| ErrorKind::Invalid.because(format!("the list of tokens {cause}")))?;
    let signature = bucket.duly_signed(COVER, &cover).await?;
    let Some((plan, stored)) = bucket.get_as_stored::<Plan>(Key::Plan).await? else {
        return Err(ErrorKind::NotFound
            .because("nothing has been applied yet")
            .with(Remedy::ListDeployments));
    };
    let file = &mut ExportFile::new(out);
    add(file, &Key::Plan, &stored)?;
    bucket.read(Key::Trust).await?.map(|trust| add(file, &Key::Trust, &trust)).transpose()?;
    for Record { id, stored, .. } in &audience.records {
        add(file, &Key::Device(id.clone()), stored)?;
    }
    let mut exported = Exported::default();
    let plans = bucket.plans().await?;
    for (name, deployer) in &plans.deployers {
        if [&plans.whole, &plan]
            .iter()
            .filter_map(|one| one.entry(name))
            .any(|one| audience.needs(one))
        {
            exported.warnings.insert(format!("the file lacks what the deployer {deployer} did to {name}; do the same as an admin, and export again"));
        }
    }
    let tell = &mut |step: Shipping<'_>| notify(observer, Event::Shipping(step));
    for (name, entry) in plan.entries().filter(|(_, entry)| audience.needs(entry)) {
        if let Some(state) = entry.course().map(|rollout| rollout.state.as_str()) {
            exported.warnings.insert(format!("a rollout of {name} is {state}, so only the devices that it has reached take the new version"));
        }
        for version in entry.versions() {
            let spec: Spec = copy(bucket, file, Key::Spec(version.spec.clone())).await?;
            exported
                .deployments
                .entry(name.clone())
                .or_default()
                .extend(spec.secrets().into_iter().cloned());
            for key in
                secret_keys(&spec, version, &audience).into_iter().filter(|_| request.with_secrets)
            {
                copy::<SecretValue>(bucket, file, key).await?;
            }
            for container in spec.containers.values() {
                let image = container.image.unpinned();
                if !container.image.is_pinned() && image.builds().is_empty() {
                    exported.warnings.insert(format!(
                        "{name} won't start unless the device has {image}: it was applied without a digest, so no file can vouch for it; apply it with --delivery fleet"
                    ));
                    continue;
                }
                let written = file
                    .image((&fleet, &request.pinning), container, &audience.platforms, tell)
                    .await;
                let lacking = written
                    .map_err(|error| error.context(format!("can't export {image} of {name}")))?;
                exported.platforms.extend(audience.platforms.difference(&lacking).cloned());
                let is_useless = lacking == audience.platforms;
                let missed = Vec::from_iter(
                    lacking
                        .into_iter()
                        .filter(|one| is_useless || audience.sure_platforms.contains(one)),
                );
                if !missed.is_empty() {
                    exported.warnings.insert(format!(
                        "{name} won't start on {}: there is no such build of {image}",
                        missed.join(", ")
                    ));
                }
            }
        }
    }
    file.signed(COVER, signature.get(HEADER).map(|value| value.as_str()), &cover)?;
    file.finish()?;
    let action = if request.with_secrets { "export --with-secrets" } else { "export" };
    audit::record(bucket, [AuditEntry::new(action, &request.selector.to_string())]).await;
    Ok(Exported { devices: audience.devices, tokens: audience.tokens.len(), ..exported })
}
