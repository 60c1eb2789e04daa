//! What both binaries need from the operating system. Imports nothing else of this crate.

pub mod atomic;
pub mod clock;
pub mod digest;
pub mod gather;
pub mod kernel;
pub mod limits;
pub mod logging;
pub mod random;
pub mod secret;
pub mod signals;
pub mod task;
pub mod text;
