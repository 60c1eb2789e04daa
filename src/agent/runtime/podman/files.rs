//! Config files and secret files, laid out in the state folder for podman to mount.
//!
//! They are not synced. Instead they are compared before each start, which also mends what a
//! worn card has damaged since.

use crate::agent::runtime::{Instance, InstanceId, Shape};
use crate::agent::seed;
use crate::protocol::names::DeploymentName;
use crate::sys::gather::Gather;
use crate::sys::{atomic, task};
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub(super) struct Files {
    /// Private, so that what is under it can be readable by any user of a container.
    pub state: PathBuf,
}

/// Each file's path in the container, bytes and mode.
fn contents(shape: &Shape) -> impl Iterator<Item = (&str, &[u8], u32)> {
    let files = shape.container.files.iter();
    let files = files.map(|(path, file)| {
        (path.as_str(), file.bytes(), if file.executable { 0o755 } else { 0o644 })
    });
    let secrets = shape.secrets.iter().filter(|(target, _)| target.starts_with('/'));
    files.chain(secrets.map(|(path, value)| (path.as_str(), &value.0[..], 0o644)))
}

fn in_folder(shape: &Shape, path: &str) -> bool {
    shape.container.folders.iter().any(|folder| Path::new(path).starts_with(folder.as_str()))
}

fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

impl Files {
    fn of_deployment(&self, deployment: &DeploymentName) -> PathBuf {
        self.state.join("files").join(deployment.as_str())
    }

    fn of_instance(&self, id: &InstanceId) -> PathBuf {
        id.folder(&self.state)
    }

    /// Where the container is described for `fleet-agent seed`.
    pub(super) fn job(&self, id: &InstanceId) -> PathBuf {
        self.of_instance(id).join(seed::JOB)
    }

    /// What to mount where.
    pub(super) fn mounts<'a>(
        &self,
        Instance { id, shape }: &'a Instance,
    ) -> Vec<(PathBuf, &'a str)> {
        let loose = contents(shape).map(|(path, ..)| path).filter(|path| !in_folder(shape, path));
        let paths = shape.container.folders.iter().map(|folder| folder.as_str()).chain(loose);
        paths.map(|path| (under(&self.of_instance(id), path), path)).collect()
    }

    pub(super) async fn lay_out(&self, instance: &Instance) -> io::Result<()> {
        if self.mounts(instance).is_empty() && seed::plots(&instance.shape.container).is_empty() {
            return Ok(());
        }
        let (state, root, shape) =
            (self.state.clone(), self.of_instance(&instance.id), instance.shape.clone());
        task::blocking(move || {
            atomic::private_folder(&state).and_then(|()| write_all(&root, &shape))
        })
        .await
    }

    pub(super) async fn tidy(
        &self,
        deployment: &DeploymentName,
        keep: &[Instance],
    ) -> io::Result<()> {
        let folders =
            |Instance { id, .. }: &Instance| [id.folder(&self.state), id.side_folder(&self.state)];
        let keep: BTreeSet<PathBuf> = keep.iter().flat_map(folders).gather();
        let folder = self.of_deployment(deployment);
        task::blocking(move || {
            let entries = match fs::read_dir(&folder) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                entries => entries?.flatten().map(|entry| entry.path()),
            };
            entries.filter(|path| !keep.contains(path)).try_for_each(fs::remove_dir_all)?;
            if keep.is_empty() { fs::remove_dir(folder) } else { Ok(()) }
        })
        .await
    }
}

fn write_all(root: &Path, shape: &Shape) -> io::Result<()> {
    let container = &shape.container;
    // The runtime can't make a mount point inside a read-only folder.
    let volumes = container.volumes.iter().map(|mount| mount.target.as_str());
    let tmpfs = container.tmpfs.iter().filter_map(|given| given.split(':').next());
    let folders =
        container.folders.iter().map(|folder| folder.as_str()).chain(volumes).chain(tmpfs);
    for folder in folders.filter(|path| in_folder(shape, path)) {
        make_folder(root, &under(root, folder))?;
    }
    let job = (!seed::plots(container).is_empty()).then(|| serde_json::to_vec(container));
    let job = job.transpose()?;
    for (path, bytes, mode) in
        contents(shape).chain(job.iter().map(|job| (seed::JOB, &job[..], 0o644)))
    {
        let path = under(root, path);
        make_folder(root, path.parent().unwrap_or(root))?;
        if fs::read(&path).ok().as_deref() != Some(bytes) {
            fs::write(&path, bytes)?;
        }
        set_mode(&path, mode)?;
    }
    Ok(())
}

fn make_folder(root: &Path, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    folder.ancestors().take_while(|path| *path != root).try_for_each(|path| set_mode(path, 0o755))
}

/// Whatever the umask, and without a write if it is so already.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    match fs::metadata(path)?.permissions().mode() & 0o777 == mode {
        true => Ok(()),
        false => fs::set_permissions(path, Permissions::from_mode(mode)),
    }
}
