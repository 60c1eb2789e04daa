//! Taking a change through the fleet in waves. All that a rollout is stands in the bucket, so any
//! number of drivers can come and go.

mod change;
mod driver;
mod gates;
mod judge;
pub mod lease;
mod subject;

pub use change::{Manner, propose, rewrite};
pub use driver::{Ending, Follower, Report, WaveReport, follow};
pub use gates::begin;
pub use subject::{Step, Subject};
