//! What both binaries need from the operating system. Imports nothing else of this crate.

pub(crate) mod alarm;
pub mod atomic;
pub mod clock;
pub mod digest;
pub mod gather;
pub mod kernel;
pub mod limits;
pub mod local_time;
pub mod logging;
#[cfg(test)]
pub mod mangle;
pub(crate) mod netlink;
pub(crate) mod pages;
pub mod random;
pub mod recent_log;
pub mod secret;
pub mod signals;
pub mod task;
pub mod text;

/// This build's version. The binary holds it once and whole, which lets a test make another version.
pub fn version() -> &'static str {
    const NAME: &str = "fleet-agent/";
    &std::hint::black_box(concat!("fleet-agent/", env!("CARGO_PKG_VERSION")))[NAME.len()..]
}
