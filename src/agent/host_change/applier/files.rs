//! Reads and replaces the host's files, as root.
//!
//! A path may lead through a user's folder, as `/home/pi/.ssh` does. That user could swap a part of it
//! for a link, and so have root write anywhere. So each folder is opened in turn, and a link is followed
//! only in a folder that root alone can write to.

use crate::agent::privileged::read_plain;
use crate::protocol::spec::Host;
use crate::protocol::spec::host::HostFile;
use crate::protocol::stored::Blob;
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

/// Of a file that is replaced, since the ledger keeps it.
const MAX_BYTES: usize = 1 << 20;

fn inside(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

/// Gives the deepest folder on the way to `path` that exists, and the rest of the path from there.
fn approach(path: &str) -> io::Result<(File, &str)> {
    let (mut folder, mut rest) = (File::open("/")?, path.trim_start_matches('/'));
    while let Some((name, further)) = rest.split_once('/') {
        folder = match enter(&folder, name) {
            Err(error) if error.kind() == ErrorKind::NotFound => break,
            entered => entered?,
        };
        rest = further;
    }
    Ok((folder, rest))
}

fn enter(folder: &File, name: &str) -> io::Result<File> {
    let about = folder.metadata()?;
    let mut flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, about.uid() != 0 || about.mode() & 0o022 != 0);
    match rustix::fs::open(inside(folder, name), flags, Mode::empty()) {
        Err(rustix::io::Errno::NOTDIR | rustix::io::Errno::LOOP) => Err(io::Error::other(format!(
            "{name} is no folder, or is a link that a user could change"
        ))),
        opened => Ok(opened?.into()),
    }
}

fn about<T>(path: &str, work: impl FnOnce() -> io::Result<T>) -> Result<T, String> {
    work().map_err(|error| format!("{path}: {error}"))
}

/// Without a link among its folders.
pub(super) fn real_path(path: &str) -> Result<String, String> {
    about(path, || {
        let (folder, rest) = approach(path)?;
        Ok(inside(&folder, "").canonicalize()?.join(rest).to_string_lossy().into())
    })
}

/// The deepest last.
pub(super) fn missing_folders(path: &str) -> Vec<String> {
    let folders = path.match_indices('/').skip(1).map(|(at, _)| &path[..at]);
    folders.filter(|folder| !Path::new(folder).exists()).map(Into::into).collect()
}

pub(super) fn remove_if_empty(path: &str) {
    if let Ok((folder, rest)) = approach(path) {
        let _ = fs::remove_dir(inside(&folder, rest));
    }
}

/// The numbers in the line of `/etc/passwd` or `/etc/group` that has this name or number.
fn look_up(table: &str, name: &str) -> Result<(u32, Option<u32>), String> {
    let lines = fs::read_to_string(table).unwrap_or_default();
    let found = lines.lines().find_map(|line| match Vec::from_iter(line.split(':'))[..] {
        [own, _, id, group, ..] if own == name || id == name => {
            Some((id.parse().ok()?, group.parse().ok()))
        }
        _ => None,
    });
    found.or(name.parse().ok().map(|id| (id, None))).ok_or_else(|| format!("{table} has no {name}"))
}

fn owner_ids(file: &HostFile) -> Result<(u32, u32), String> {
    let owner = file.owner.as_deref().unwrap_or("0:0");
    let (user, group) =
        owner.split_once(':').map_or((owner, None), |(user, group)| (user, Some(group)));
    let (uid, own_group) = look_up("/etc/passwd", user)?;
    Ok((
        uid,
        group.map_or(Ok(own_group.unwrap_or(uid)), |name| {
            look_up("/etc/group", name).map(|it| it.0)
        })?,
    ))
}

fn plain(bytes: Vec<u8>, mode: u32, (uid, gid): (u32, u32)) -> HostFile {
    let (mode, owner) = (Some(format!("{:o}", mode & 0o7777)), Some(format!("{uid}:{gid}")));
    HostFile { base64: Some(Blob(bytes)), mode, owner, ..HostFile::default() }
}

/// What [`read`] gives once a file of a spec is in place.
pub(super) fn as_read(file: HostFile) -> Result<HostFile, String> {
    let (mode, owner) = (file.mode_bits().unwrap_or(0), owner_ids(&file)?);
    Ok(match file.text.map(String::into_bytes).or(file.base64.map(|blob| blob.0)) {
        Some(bytes) => plain(bytes, mode, owner),
        None => HostFile { link: file.link, ..HostFile::default() },
    })
}

pub(super) fn read(path: &str) -> Result<HostFile, String> {
    about(path, || {
        let (folder, rest) = approach(path)?;
        let place = inside(&folder, rest);
        match fs::symlink_metadata(&place) {
            _ if rest.contains('/') => Ok(HostFile::default()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(HostFile::default()),
            Ok(about) if about.is_symlink() => Ok(HostFile {
                link: Some(fs::read_link(place)?.to_string_lossy().into()),
                ..HostFile::default()
            }),
            about => {
                let about = about?;
                Ok(plain(read_plain(&place, MAX_BYTES)?, about.mode(), (about.uid(), about.gid())))
            }
        }
    })
}

/// A new folder belongs to whoever has the one above it.
fn make_folder(above: &File, name: &str) -> io::Result<File> {
    fs::create_dir(inside(above, name))?;
    let (made, about) = (enter(above, name)?, above.metadata()?);
    fchown(&made, Some(about.uid()), Some(about.gid()))?;
    made.set_permissions(Permissions::from_mode(0o755))?;
    above.sync_all().map(|()| made)
}

fn put(path: &str, file: &HostFile) -> io::Result<()> {
    let (mut folder, mut name) = approach(path)?;
    while let Some((missing, rest)) = name.split_once('/') {
        if *file == HostFile::default() {
            return Ok(());
        }
        (folder, name) = (make_folder(&folder, missing)?, rest);
    }
    // Programs that read a whole folder of settings pass over such a name.
    let (temporary, place) = (inside(&folder, &format!(".{name}.fleet~")), inside(&folder, name));
    let _ = fs::remove_file(&temporary);
    let replace = || match (&file.base64, &file.link) {
        (Some(Blob(bytes)), _) => {
            let mut new =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
            let (uid, gid) = owner_ids(file).map_err(io::Error::other)?;
            new.write_all(bytes)?;
            fchown(&new, Some(uid), Some(gid))?;
            new.set_permissions(Permissions::from_mode(file.mode_bits().unwrap_or(0)))?;
            new.sync_all().and_then(|()| fs::rename(&temporary, &place))
        }
        (_, Some(target)) => std::os::unix::fs::symlink(target, &temporary)
            .and_then(|()| fs::rename(&temporary, &place)),
        _ => fs::remove_file(&place),
    };
    if read(path).as_ref() != Ok(file) {
        replace().inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    }
    folder.sync_all()
}

/// Tries each, and gives the first failure.
pub(super) fn put_all(goal: &Host) -> Result<(), String> {
    let each = goal.files.iter().map(|(path, file)| about(path, || put(path, file)));
    Vec::from_iter(each).into_iter().collect()
}

pub(super) fn changed<'a>(from: &'a Host, to: &'a Host) -> impl Iterator<Item = &'a str> {
    to.files
        .iter()
        .filter(|(path, file)| from.files.get(*path) != Some(file))
        .map(|(path, _)| path.as_str())
}
