//! Replacing the agent itself, by two processes. The `downloader`, in the sandboxed agent, fetches a
//! release. The `installer`, as root, trusts none of that: it checks it all again, and tries it.
//!
//! They talk through the files that `handover` names.

mod chunks;
mod decision;
mod downloader;
mod handover;
mod installer;

pub(super) use downloader::Downloader;
pub(super) use installer::{install, rehearse};

use crate::protocol::upgrade::{BlobHash, Upgrade};

fn own_release(order: &Upgrade) -> Result<&BlobHash, String> {
    let machine = rustix::system::uname().machine().to_string_lossy().into_owned();
    let release = order.release(&machine, cfg!(target_pointer_width = "32"));
    release.ok_or_else(|| format!("the upgrade has no package for {machine}"))
}
