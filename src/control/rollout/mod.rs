//! Takes a change through the fleet in waves. A rollout's whole state is in the bucket, so any
//! number of drivers can come and go.

pub(crate) mod driver;
pub(crate) mod history;
mod judge;
pub mod lease;
pub(crate) mod propose;
pub(crate) mod report;
pub(crate) mod step;
pub(crate) mod subject;
#[cfg(test)]
mod tests;
pub(crate) mod waves;

pub use super::released::rollout::*;
