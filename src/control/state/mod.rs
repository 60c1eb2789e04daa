//! What the fleet looks like. `watch`, `events`, `records` and `live` fetch it, a `FleetSnapshot` holds
//! it as plain data, and `health`, `status`, `explain`, `upgrade` and `wait` draw conclusions from one.

pub(crate) mod audit;
mod backlog;
pub(crate) mod capacity;
pub(crate) mod events;
pub(crate) mod explain;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod generation;
pub(crate) mod health;
pub(crate) mod live;
pub(crate) mod news;
pub(crate) mod records;
pub(crate) mod settle;
pub(crate) mod sieve;
pub(crate) mod snapshot;
pub(crate) mod status;
pub(crate) mod upgrade;
pub(crate) mod view;
pub(crate) mod wait;
pub(crate) mod watch;
