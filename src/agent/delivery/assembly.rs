//! Makes an image from the packs on the device, and loads it.

use super::archive::Archive;
use super::packs::{Folder, PackFile};
use super::pieces;
use super::route::{Route, Step};
use super::setback::Setback;
use crate::agent::runtime::{Fault, Runtime};
use crate::protocol::delivery::{Catalogue, Layer, Patch, Way};
use crate::protocol::patch::Rebuilder;
use crate::protocol::spec::ImageRef;
use crate::sys::task::blocking;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use tokio::sync::mpsc;

pub(super) async fn load<R: Runtime>(
    runtime: &R,
    folder: &Folder,
    name: &ImageRef,
    catalogue: &Arc<Catalogue>,
    route: &Route,
) -> Result<(), Setback> {
    let (sender, receiver) = mpsc::channel(2);
    let writing = async {
        let mut archive = Archive::new(sender);
        for Step { layer, way, file, .. } in route.0.iter().cloned() {
            let read = file.clone();
            let added = match (way, file) {
                (_, None) => {
                    archive.leave_out(&layer);
                    continue;
                }
                (Way::Patch(patch), Some(file)) => {
                    add_patched(runtime, folder.clone(), archive, layer, patch, file).await
                }
                (_, Some(file)) => {
                    let add =
                        move || archive.add_whole(&layer, &mut file.reader()).map(|()| archive);
                    blocking(add).await
                }
            };
            archive = added.map_err(|error| (read, error))?;
        }
        let (name, catalogue) = (name.clone(), catalogue.clone());
        blocking(move || archive.finish(&name, &catalogue)).await.map_err(|error| (None, error))
    };
    let (written, loaded) = tokio::join!(writing, runtime.load_image(receiver));
    match written {
        Err((Some(file), error)) => match error.kind() {
            // podman has stopped reading, and says why.
            ErrorKind::BrokenPipe => Ok(loaded?),
            ErrorKind::NotConnected => Err(Fault::Down(error.to_string()).into()),
            _ if error.raw_os_error().is_some() || error.kind() == ErrorKind::StorageFull => {
                Err(Setback::unwritable(folder, &error))
            }
            _ => {
                let unusable = Setback::Unusable(file.pack.clone(), error.to_string());
                let is_whole = blocking(move || Ok(file.lacking().is_empty())).await;
                Err(if is_whole.unwrap_or(true) { unusable } else { Setback::Rotten })
            }
        },
        _ => Ok(loaded?),
    }
}

async fn add_patched<R: Runtime>(
    runtime: &R,
    folder: Folder,
    mut archive: Archive,
    layer: Layer,
    patch: Patch,
    file: PackFile,
) -> io::Result<Archive> {
    let open = move || Ok((Rebuilder::new(file.reader())?, folder.scratch()?));
    let (mut rebuilder, scratch) = blocking(open).await?;
    let (base_folder, (sender, mut receiver)) = (rebuilder.folder.clone(), mpsc::channel(2));
    let gathering = blocking(move || {
        let tar = &mut pieces::reader(Box::new(move || receiver.blocking_recv().map(Ok)));
        rebuilder.gather(tar, &scratch, patch.scratch).map(|()| (rebuilder, scratch))
    });
    let (gathered, read) =
        tokio::join!(gathering, runtime.read_files(&patch.base, &base_folder, sender));
    let (mut rebuilder, scratch) = gathered.map_err(|error| match read {
        Ok(()) => error,
        // Neither is the patch's fault, and the whole layer costs much more than a wait.
        Err(fault) if fault.is_lack_of_room() => ErrorKind::StorageFull.into(),
        Err(Fault::Down(cause)) => io::Error::new(ErrorKind::NotConnected, cause),
        Err(fault) => io::Error::other(fault),
    })?;
    blocking(move || {
        archive.add_rebuilt(&layer, &mut |out| rebuilder.write(&scratch, out, layer.bytes))?;
        Ok(archive)
    })
    .await
}
