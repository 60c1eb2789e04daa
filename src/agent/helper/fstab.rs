//! Whether a folder may be created on the host. One under a disk that isn't mounted would fill the
//! card, and vanish once the disk is there.

use crate::sys::text;
use std::io;
use std::path::{Path, PathBuf};

/// The mount points in a table such as `/etc/fstab` or `/proc/mounts`, which write a space as `\040`.
fn points(table: &str) -> impl Iterator<Item = PathBuf> {
    let lines = table.lines().filter(|line| !line.trim_start().starts_with('#'));
    let points = lines.filter_map(|line| line.split_whitespace().nth(1));
    points.filter(|point| point.starts_with('/')).map(|point| point.replace("\\040", " ").into())
}

/// With the links resolved in the part of it that exists.
fn real(path: &Path, depth: u32) -> PathBuf {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return path.into() };
    let parent = real(parent, depth);
    match parent.join(name).read_link().ok().filter(|_| depth > 0) {
        Some(link) => {
            let link = parent.join(link);
            link.canonicalize().unwrap_or_else(|_| real(&link, depth - 1))
        }
        None => parent.join(name),
    }
}

fn obstacle(path: &Path, fstab: &str, mounts: &str) -> Option<String> {
    const MOST_LINKS: u32 = 8;
    let path = real(path, MOST_LINKS);
    if path.components().any(|part| part.as_os_str() == "..") {
        return Some("its path has .. in it".into());
    } else if path.starts_with("/dev") {
        return Some("nothing is created under /dev; plug the device in".into());
    }
    let mut planned = points(fstab).map(|point| real(&point, MOST_LINKS));
    let absent =
        planned.find(|point| path.starts_with(point) && points(mounts).all(|one| one != *point));
    absent.map(|point| format!("{} is in /etc/fstab and is not mounted; mount it", point.display()))
}

pub(super) fn check(path: &Path) -> io::Result<()> {
    let fstab = match text::read_leniently(Path::new("/etc/fstab")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        read => read?,
    };
    // A service's sandbox has mounts of its own.
    let is_service = rustix::process::getppid().is_some_and(|parent| parent.is_init());
    let mounts = std::fs::read(if is_service { "/proc/1/mounts" } else { "/proc/mounts" })?;
    match obstacle(path, &fstab, &String::from_utf8_lossy(&mounts)) {
        Some(words) => Err(io::Error::other(words)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_made_under_dev_or_a_disk_that_is_not_mounted() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("data");
        std::os::unix::fs::symlink("/mnt/usb disk/data", &link).unwrap();
        let fstab =
            "# a /srv b\nx / ext4\nx /mnt/usb\\040disk/ ext4 nofail\nx /mnt/nas nfs\nx none swap";
        let is_free = |path: &Path| obstacle(path, fstab, "x / a\nx /mnt/nas autofs").is_none();
        for path in ["/srv/a", "/mnt/nas/a", "/mnt/usb", "/devices"] {
            assert!(is_free(Path::new(path)), "{path}");
        }
        for path in ["/dev/serial", "/mnt/usb disk", "/mnt/usb disk/a/b"].map(Path::new) {
            assert!(!is_free(path), "{path:?}");
        }
        assert!(!is_free(&link.join("a")));
    }
}
