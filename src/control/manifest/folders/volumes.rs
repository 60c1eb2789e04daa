//! Gives a container the volumes and the seeds for one of its relative paths.

use super::KEEPERS;
use super::bind::{Bind, Kind};
use super::roots::Roots;
use crate::control::manifest::advanced;
use crate::protocol::spec::{Container, ContainerPath, Mount, Source};
use serde_json::json;
use std::path::{Path, PathBuf};

/// The volume that holds the path, and each that holds a path under it.
pub(super) fn mount(one: &mut Container, bind: &Bind, roots: &Roots) {
    let mut places = vec![(&*bind.path, bind.mount.target.clone())];
    roots.find(&bind.path).into_iter().for_each(|(volume, _)| bind.put_in(one, volume));
    for (path, volume, _) in roots.all() {
        if let Some(target) = inside(bind, path)
            && one.volumes.iter().all(|own| own.target != target)
        {
            let source = Source::Volume(volume.into());
            one.volumes.push(Mount { source, target: target.clone(), ..bind.mount.clone() });
            places.push((path, target));
        }
    }
    for (path, target) in places {
        if let Some((_, part)) = roots.find(path).filter(|(_, part)| part.iter().count() > 0) {
            let option = format!("subpath={}", part.display());
            advanced::push_under(&mut one.advanced, "mount_options", target.as_str(), option);
        }
    }
}

/// Where the container sees `path`, if that is under the bind's.
fn inside(bind: &Bind, path: &Path) -> Option<ContainerPath> {
    let rest = path.strip_prefix(&bind.path).ok()?.display();
    ContainerPath::tidy(&format!("{}/{rest}", bind.mount.target)).ok()
}

/// With `is_needed`, a folder without files is a seed too. Devices then open it to all users, and remove
/// the files that it had.
pub(super) fn seed(one: &mut Container, bind: &Bind, roots: &Roots, is_needed: bool) {
    let mut add = |inside: &Path, seed| {
        let rest = inside.strip_prefix(bind.mount.target.as_str()).ok()?;
        let (volume, part) = roots.find(&bind.path.iter().chain(rest).collect::<PathBuf>())?;
        let key = Path::new(volume).iter().chain(&part).collect::<PathBuf>();
        one.advanced.0.entry("seeds".into()).or_default()[key.to_str()?] = seed;
        Some(())
    };
    if bind.kind == Kind::Folder || (is_needed && bind.kind != Kind::File) {
        add(Path::new(bind.mount.target.as_str()), json!({}));
    }
    if !bind.has_files() {
        return;
    }
    for (path, file) in &bind.tree.files {
        let is_private = bind.tree.private.contains(path);
        let path = Path::new(path.as_str());
        match path.parent() {
            Some(folder)
                if bind.kind == Kind::Folder && KEEPERS.iter().any(|name| path.ends_with(name)) =>
            {
                add(folder, json!({}))
            }
            _ => {
                let mut seed = json!(file);
                if is_private {
                    seed["private"] = json!(true);
                }
                add(path, seed)
            }
        };
    }
    bind.tree.empty.iter().for_each(|path| _ = add(Path::new(path.as_str()), json!({})));
}

/// The runtime can't make the folder for another mount inside a read-only one.
pub(super) fn seed_mount_points(one: &mut Container, bind: &Bind, roots: &Roots) {
    let Some((volume, part)) = roots.find(&bind.path) else { return };
    let files =
        Vec::from_iter(roots.all().filter(|root| root.2).filter_map(|root| inside(bind, root.0)));
    let tmpfs = one.tmpfs.iter().filter_map(|given| given.split(':').next()?.parse().ok());
    let targets = one.volumes.iter().map(|mount| &mount.target).chain(&one.folders).cloned();
    for target in targets.chain(tmpfs).filter(|target| target.is_under(&bind.mount.target)) {
        let rest = &target.as_str()[bind.mount.target.as_str().len()..];
        let key = format!(
            "{}{rest}",
            Path::new(volume).iter().chain(&part).collect::<PathBuf>().display()
        );
        let seed = &mut one.advanced.0.entry("seeds".into()).or_default()[key];
        if seed.is_null() {
            *seed = if files.contains(&target) { json!({ "text": "" }) } else { json!({}) };
        }
    }
}
