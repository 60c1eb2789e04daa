//! Foresees on which devices a new version can't run: where another deployment has its port or its file, and
//! where its image has no build for the processor.

use super::preview::{Effect, Preview};
use super::registry;
use super::resolve::{self, Pinning};
use crate::control::error::OpResult;
use crate::control::state::live::LiveFleet;
use crate::control::state::snapshot::Member;
use crate::control::store::bucket::{for_each, try_each};
use crate::control::store::records::LabelChanges;
use crate::protocol::labels::ARCH;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::record::DeviceRecord;
use crate::protocol::selector::Selector;
use crate::protocol::spec::{Port, Spec};
use crate::sys::text;
use std::collections::BTreeMap;
use tokio::task::spawn_blocking;

/// For each of `previews`, a sentence for each such failure. `leaving` go in the same change.
pub(crate) async fn warnings(
    fleet: &LiveFleet,
    previews: &[Preview],
    leaving: &[DeploymentName],
    pinning: &Pinning,
) -> OpResult<Vec<Vec<String>>> {
    let all = try_each(previews, |preview| async move {
        if preview.effect == Effect::Unchanged {
            return Ok(Vec::new());
        }
        let members: Vec<_> = fleet.snapshot().selected(&preview.new.selector).collect();
        let mut warnings = clashes(fleet, previews, leaving, preview, &members).await?;
        if !pinning.off && !members.is_empty() && !preview.new.spec.is_delivered() {
            warnings.extend(missing_builds(fleet, preview, &members, pinning).await);
        }
        Ok(warnings)
    });
    all.await
}

fn fixed_ports(spec: &Spec) -> Vec<Port> {
    let running = spec.containers.values().filter(|one| one.replicas() > 0);
    running.flat_map(|one| &one.ports).filter(|port| port.host.is_some()).copied().collect()
}

/// Where another deployment has one of its ports, or one of its files of the host.
async fn clashes(
    fleet: &LiveFleet,
    previews: &[Preview],
    leaving: &[DeploymentName],
    preview: &Preview,
    members: &[Member<'_>],
) -> OpResult<Vec<String>> {
    let (name, spec) = (&preview.new.name, &preview.new.spec);
    let ours = fixed_ports(spec);
    if ours.is_empty() && spec.host.is_none() {
        return Ok(Vec::new());
    }
    let shared = |selector: &Selector| -> Vec<_> {
        members.iter().filter(|one| one.is_selected(selector)).map(Member::id).collect()
    };
    let words = |other: &DeploymentName, theirs: &Spec, ids: &[&DeviceId]| {
        let port = contested(&ours, &fixed_ports(theirs)).map(|port| clash(name, other, port, ids));
        let hosts = spec.host.as_ref().zip(theirs.host.as_ref());
        let file = hosts.and_then(|(ours, theirs)| ours.shared_file(theirs)).map(|path| {
            let devices = text::counted(ids, "device");
            format!("{name} and {other} both want {path} on {devices}, where the later one will be refused")
        });
        Vec::from_iter(port.into_iter().chain(file).filter(|_| !ids.is_empty()))
    };
    let staying = fleet.plan.entries().filter(|(other, _)| {
        !leaving.contains(other) && previews.iter().all(|one| one.new.name != **other)
    });
    let neighbours = staying.map(|(other, entry)| (other, entry, shared(&entry.selector)));
    let planned = for_each(
        neighbours.filter(|(.., ids)| !ids.is_empty()),
        |(other, entry, ids)| async move {
            Ok(fleet
                .bucket
                .spec(&entry.spec)
                .await?
                .map(|theirs| words(other, &theirs, &ids))
                .unwrap_or_default())
        },
    );
    let mut all = planned.await?;
    // Of two that change together, the later one tells.
    let others =
        previews.iter().filter(|one| one.new.name < *name || one.effect == Effect::Unchanged);
    all.extend(others.map(|one| words(&one.new.name, &one.new.spec, &shared(&one.new.selector))));
    Ok(all.concat())
}

fn contested<'a>(ours: &'a [Port], theirs: &[Port]) -> Option<&'a Port> {
    ours.iter().find(|port| theirs.iter().any(|their| port.clashes_with(their)))
}

fn clash(name: &DeploymentName, other: &DeploymentName, port: &Port, ids: &[&DeviceId]) -> String {
    let devices = text::counted(ids, "device");
    format!(
        "{name} and {other} both want the host port of {port} on {devices}, so one of them will wait there"
    )
}

/// The same for the deployments that devices would gain by a change of labels.
pub(crate) async fn relabelling(
    fleet: &LiveFleet,
    gains: &BTreeMap<DeploymentName, Vec<DeviceId>>,
    changes: &LabelChanges,
) -> OpResult<Vec<String>> {
    let record = DeviceRecord { labels: changes.clone(), ..DeviceRecord::default() };
    let planned = fleet.plan.entries().filter(|_| !gains.is_empty());
    let ports = for_each(planned, |(name, entry)| async move {
        let spec = fleet.bucket.spec(&entry.spec).await?;
        Ok((name, (entry, Vec::from_iter(spec.iter().flat_map(fixed_ports)))))
    });
    let ports = BTreeMap::from_iter(ports.await?);
    let mut warnings = Vec::new();
    for (name, ids) in gains {
        let Some((_, ours)) = ports.get(name) else { continue };
        // Of two that are gained together, the later one tells.
        for (other, (entry, theirs)) in
            ports.iter().filter(|(other, _)| **other < name || !gains.contains_key(**other))
        {
            let port = contested(ours, theirs);
            let members =
                ids.iter().filter(|_| port.is_some()).filter_map(|id| fleet.snapshot().find(id));
            let shared = members.filter(|one| {
                entry.selector.matches(&record.relabel(one.labels.clone().into_owned()))
            });
            let shared = Vec::from_iter(shared.map(|one| one.id()));
            warnings.extend(
                port.filter(|_| !shared.is_empty()).map(|port| clash(name, other, port, &shared)),
            );
        }
    }
    Ok(warnings)
}

/// A registry that doesn't answer is no obstacle here.
async fn missing_builds(
    fleet: &LiveFleet,
    preview: &Preview,
    members: &[Member<'_>],
    pinning: &Pinning,
) -> Vec<String> {
    let old = preview.old.iter().flat_map(|old| old.spec.containers.values());
    let proven: Vec<_> = old.filter(|_| preview.gain.is_empty()).map(|one| &one.image).collect();
    let containers = preview.new.spec.containers.values();
    let new = containers.filter(|one| !one.image.is_local() && !proven.contains(&&one.image));
    let mut asked = Vec::new();
    for (image, container) in BTreeMap::from_iter(new.map(|one| (&one.image, one))) {
        let login = resolve::login(fleet, container).await.ok().flatten();
        let insecure = pinning.is_insecure(image);
        let own = image.clone();
        asked.push((
            image,
            spawn_blocking(move || registry::platforms(&own, login.as_ref(), insecure)),
        ));
    }
    let mut warnings = Vec::new();
    for (image, answer) in asked {
        let Ok(Ok(platforms)) = answer.await else { continue };
        let mut lacking = BTreeMap::<_, Vec<_>>::new();
        for member in members {
            let info = &member.device.info;
            if let Some(arch) =
                info.labels.get(ARCH).filter(|arch| !platforms.run_on(arch, &info.inventory.arch))
            {
                lacking.entry(arch).or_default().push(member.id());
            }
        }
        warnings.extend(lacking.iter().map(|(arch, ids)| {
            let devices = text::counted(ids, "device");
            let built = platforms.names.join(", ");
            format!("{} has no build for the {arch} of {devices}, only for {built}", image.brief())
        }));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::registry::Platforms;

    #[test]
    fn an_image_runs_where_podman_finds_a_build_that_the_processor_takes() {
        for (names, is_index, arch, machine, runs) in [
            ("amd64 arm64", true, "arm64", "aarch64", true),
            ("amd64", false, "arm64", "aarch64", false),
            ("arm/v7", true, "arm64", "aarch64", false),
            ("arm/v7", false, "arm64", "aarch64", true),
            ("arm/v7", true, "arm", "armv6l", false),
            ("arm/v6", true, "arm", "armv7l", true),
            ("arm", true, "arm", "armv6l", true),
            ("", true, "arm", "armv6l", true),
        ] {
            let image =
                Platforms { names: names.split_whitespace().map(Into::into).collect(), is_index };
            assert_eq!(image.run_on(arch, machine), runs, "{names} on {machine}");
        }
    }
}
