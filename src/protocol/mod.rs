//! Everything that crosses a wire, as `docs/protocol.md` describes it. No I/O.

pub mod condition;
pub mod device_info;
pub mod event;
pub mod labels;
pub mod names;
pub mod permission;
pub mod selector;
pub mod subjects;

/// The version in every body. It rises only when old readers would misread the new form.
pub const FORMAT: u32 = 1;

/// The largest heartbeat or event that the streams store and readers accept.
pub const MAX_REPORT_BYTES: usize = 64 * 1024;
