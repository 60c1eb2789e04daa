//! What the fleet looks like. `watch`, `events` and `live` fetch it, a `FleetSnapshot` holds it as
//! plain data, and `status`, `explain`, `upgrade` and `wait` draw conclusions from a snapshot.

pub(crate) mod events;
pub(crate) mod explain;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod live;
pub(crate) mod news;
pub(crate) mod settle;
pub(crate) mod snapshot;
pub(crate) mod status;
pub(crate) mod upgrade;
pub(crate) mod view;
pub(crate) mod wait;
pub(crate) mod watch;
