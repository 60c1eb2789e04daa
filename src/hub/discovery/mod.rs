//! Which services can be reached where. It does no I/O.

pub(super) mod catalogue;
pub(super) mod planned;
