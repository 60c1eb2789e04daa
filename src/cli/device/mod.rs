//! The commands about devices.

pub(super) mod cordon;
pub(super) mod describe;
pub(super) mod events;
pub(super) mod list;
pub(super) mod ping;
pub(super) mod reboot;
pub(super) mod records;
pub(super) mod ssh;
pub(super) mod tunnels;
pub(super) mod upgrade;
mod var_import;
