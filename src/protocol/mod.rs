//! Everything that crosses a wire, as `docs/protocol.md` describes it. No I/O.

pub(crate) mod audit;
pub mod command;
pub mod condition;
pub(crate) mod delivery;
pub(crate) mod delta;
pub mod device_info;
pub mod enroll;
pub mod event;
pub(crate) mod export;
mod hash;
mod highest;
pub(crate) mod kept_logs;
pub mod keys;
pub mod labels;
pub mod login;
pub mod names;
pub(crate) mod needs;
pub(crate) mod patch;
pub mod permission;
pub mod plan;
pub mod record;
mod released;
pub mod rollout;
pub(crate) mod scope;
pub mod selector;
pub mod signature;
pub mod spec;
pub mod stored;
pub mod subjects;
pub mod upgrade;
pub mod workload;

/// The version in every body. It rises only when old readers would misread the new form.
pub const FORMAT: u32 = 1;

/// The largest heartbeat or event that the streams store and readers accept.
pub const MAX_REPORT_BYTES: usize = 64 * 1024;

/// For fields that are left out of a body while they say nothing.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
