//! What fleetctl prints and asks. Only this module writes to the terminal.

pub(super) mod changes;
pub(super) mod confirm;
pub(super) mod failure;
pub(crate) mod jobs;
pub(super) mod notices;
pub(super) mod outcome;
pub(super) mod output;
pub(super) mod printer;
pub(super) mod receipt;
pub(super) mod sheet;
mod shipping;
pub(super) mod tables;
pub(super) mod terminal;
pub(super) mod waves;
