//! Copies a file or a folder to or from a container, as a tar. As for `cp`, it goes into the target if
//! that is a folder, and else takes its name.

use super::Remote;
use crate::control::error::{ErrorKind, OpResult};
use crate::protocol::command::{Command, Exec, Input, MAX_INPUT_BYTES, Mode, Piece, Pods};
use crate::protocol::names::DeviceId;
use crate::protocol::stored::Blob;
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Component, Path, PathBuf};
use tokio::sync::mpsc;

struct Feeder(mpsc::Sender<Input>);

impl Write for Feeder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_INPUT_BYTES)];
        self.0
            .blocking_send(Input::Data(Blob(piece.into())))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It is packed whole first, so that a file which can't be read stops the copy before it begins.
fn pack(source: &Path, name: &str) -> io::Result<fs::File> {
    let mut tar = tar::Builder::new(tempfile::tempfile()?);
    tar.follow_symlinks(false);
    tar.sparse(false);
    match source.is_dir() {
        true => tar.append_dir_all(name, source)?,
        false => tar.append_path_with_name(source, name)?,
    }
    let mut file = tar.into_inner()?;
    file.rewind().map(|()| file)
}

/// Lays `from` over `to`. Folders are merged, and a file keeps its mode. A link in `to` may be from an earlier
/// copy, so it is replaced rather than followed.
fn lay_over(from: &Path, to: &Path) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|about| about.is_dir());
    if let Some(old) = to
        .symlink_metadata()
        .ok()
        .filter(|old| old.is_file() && !from.is_symlink() && from.is_file())
    {
        fs::set_permissions(from, old.permissions())?;
    }
    if !is_folder(from) || !is_folder(to) {
        return fs::rename(from, to).with_context(|| format!("can't write {}", to.display()));
    }
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        lay_over(&from.join(&name), &to.join(&name))
    })
}

/// Gives the one thing in the tar. The device made that, so it may write nothing else.
fn unpack(mut tar: fs::File, staging: &Path) -> Result<PathBuf> {
    tar.rewind()?;
    let mut archive = tar::Archive::new(io::BufReader::new(tar));
    archive.unpack(staging).context("the copy is not whole, so nothing was written")?;
    match &Vec::from_iter(fs::read_dir(staging)?.flatten())[..] {
        [one] => Ok(one.path()),
        [] => bail!("podman can't copy that; for what is under /proc or /sys, use `exec` with cat"),
        _ => bail!("the device sent more than was asked for"),
    }
}

impl Remote {
    pub(crate) async fn copy_in(&self, source: &Path, pods: Pods, path: &str) -> OpResult<()> {
        let unreadable =
            |error: io::Error| ErrorKind::Invalid.because(format!("{}: {error}", source.display()));
        let real = source.canonicalize().map_err(unreadable)?;
        let name = source
            .file_name()
            .or(real.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let mut tar = pack(&real, &name).map_err(unreadable)?;

        let ((inputs, input), (output, _unread)) = (mpsc::channel(1), mpsc::channel(1));
        std::thread::spawn(move || {
            let mut feeder = BufWriter::with_capacity(MAX_INPUT_BYTES, Feeder(inputs.clone()));
            let _ = io::copy(&mut tar, &mut feeder).and_then(|_| feeder.flush());
            let _ = inputs.blocking_send(Input::End);
        });
        let exec = Exec { argv: vec![path.into(), name], stdin: true, tty: None };
        self.stream(
            &self.ids[0],
            (Command::Exec(pods, exec), Some(Mode::CopyIn)),
            Some(input),
            &output,
        )
        .await?;
        Ok(())
    }

    /// Nothing is put in place before all has come.
    pub(crate) async fn copy_out(&self, pods: Pods, path: &str, target: &Path) -> OpResult<()> {
        let work = async {
            let Some(Component::Normal(name)) = Path::new(path).components().next_back() else {
                bail!(ErrorKind::Invalid.because("name a file or a folder in the container"));
            };
            let wants_folder = target.as_os_str().as_encoded_bytes().ends_with(b"/");
            ensure!(target.is_dir() || !wants_folder, "there is no folder {}", target.display());
            // Such as /dev/stdout or a pipe, which is written to and must never be replaced.
            let is_special = target.metadata().is_ok_and(|about| {
                !about.is_dir() && (!about.is_file() || target.parent() == Some(Path::new("/dev")))
            });
            let to = match target.canonicalize() {
                Ok(real) if real.is_dir() => real.join(name),
                real => real.or_else(|_| std::path::absolute(target))?,
            };
            let folder =
                &if is_special { std::env::temp_dir() } else { to.parent().unwrap_or(&to).into() };
            ensure!(folder.is_dir(), "there is no folder {}", folder.display());
            let staging = tempfile::Builder::new().prefix(".fleetctl-").tempdir_in(folder);
            let staging =
                staging.with_context(|| format!("can't write in {}", folder.display()))?;
            let mut tar = tempfile::tempfile_in(folder)?;
            let (output, mut pieces) = mpsc::channel::<(DeviceId, Piece)>(1);
            let exec = Exec {
                argv: vec![Path::new(path).components().as_path().to_string_lossy().into()],
                ..Exec::default()
            };
            let command = (Command::Exec(pods, exec), Some(Mode::CopyOut));
            let running = async move { self.stream(&self.ids[0], command, None, &output).await };
            let saving = async {
                while let Some((_, piece)) = pieces.recv().await {
                    tar.write_all(&piece.data.0).inspect_err(|_| pieces.close())?;
                }
                io::Result::Ok(())
            };
            let (ran, saved) = tokio::join!(running, saving);
            ran.and(saved.with_context(|| format!("can't write in {}", folder.display())))?;
            let copy = unpack(tar, staging.path())?;
            if !is_special {
                return lay_over(&copy, &to);
            }
            ensure!(
                copy.is_file() && !copy.is_symlink(),
                "only a file can be written to {}",
                target.display()
            );
            io::copy(
                &mut fs::File::open(copy)?,
                &mut fs::File::options().append(true).open(target)?,
            )?;
            Ok(())
        };
        Ok(work.await?)
    }
}
