//! The file that takes a fleet's state to devices without a network. It is a tar, and
//! `docs/protocol.md` lists its entries.

use super::enroll::TokenId;
use super::labels::Labels;
use super::names::FleetName;
use super::selector::Selector;
use super::stored::Stored;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::Display;

/// The name of the last entry, and the place that it is signed for. No key of the bucket has it.
pub(crate) const COVER: &str = "export";
/// Before a key of the bucket. The entry is a line with its signature, and then its value.
pub(crate) const VALUE: &str = "value/";
pub(crate) const BUILD: &str = "build/";
/// Before a pack's hash. The entry is its chunks.
pub(crate) const PACK: &str = "pack/";

/// The entry with a catalogue. `id` is a delivered build's, or the digest of a registry's image.
pub(crate) fn build_entry(platform: &str, id: impl Display) -> String {
    format!("{BUILD}{platform}/{id}")
}

/// Says whom the file is for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cover {
    pub v: u32,
    pub fleet: FleetName,
    pub selector: Selector,
    /// The labels that each join token gives.
    pub tokens: BTreeMap<TokenId, Labels>,
}

impl Stored for Cover {
    const MAX_BYTES: usize = 512 * 1024;
}
