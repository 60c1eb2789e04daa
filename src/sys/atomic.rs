//! File writes that a power cut leaves either undone or whole.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Permissions for a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;

/// Replaces `path` with `bytes`. One writer per path at a time: the temporary name is fixed, so
/// that interrupted writes can't pile up.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    write_with(path, mode, &mut |file| file.write_all(bytes))
}

type Fill<'a> = &'a mut dyn FnMut(&mut File) -> io::Result<()>;

/// The same, with whatever `fill` writes.
pub(crate) fn write_with(path: &Path, mode: u32, fill: Fill<'_>) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    // A leftover may have other permissions, or be a link.
    let _ = fs::remove_file(&temporary);
    let written = write_new(&temporary, mode, fill).and_then(|()| fs::rename(&temporary, path));
    if written.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    written?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
}

/// Makes `folder` and its parents. The folder itself is for its owner alone.
pub fn private_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let parent = folder.parent().filter(|parent| !parent.as_os_str().is_empty());
    let parent = parent.unwrap_or(Path::new("."));
    fs::create_dir_all(parent)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    File::open(parent)?.sync_all()
}

fn write_new(path: &Path, mode: u32, fill: Fill<'_>) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    fill(&mut file)?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn a_leftover_from_an_interrupted_write_does_not_lend_its_permissions() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key.pem");
        fs::write(dir.path().join("key.pem.tmp"), "half").unwrap();
        write(&path, b"whole", PRIVATE).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"whole");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, PRIVATE);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}
