//! Brings an image through the fleet, or from an imported file, by the way that leaves least to download.

mod archive;
mod assembly;
mod courier;
mod download;
mod errand;
mod meter;
mod packs;
mod pieces;
mod route;
mod setback;

pub(super) use courier::Courier;
pub(super) use errand::deliver;
pub(super) use packs::PackFile;
