//! Setting up a fleet, and its devices.

pub(crate) mod device;
pub(crate) mod init;
pub(crate) mod install;
pub(crate) mod pod;
