//! Upgrades of the agent: `pack` cuts a release into chunks, and `order` sends it to the fleet.

pub(crate) mod order;
pub(crate) mod pack;

pub use super::released::upgrade::*;
