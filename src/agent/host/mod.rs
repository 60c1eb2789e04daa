//! What the device is and how it is doing. Reads only.

mod board;
mod cgroup;
mod disk;
mod linux;

pub use linux::LinuxHost;

use crate::protocol::condition::Code;
use crate::protocol::device_info::{Inventory, Usage};

/// The machine that an agent reports on.
pub trait Host: Send {
    fn sample(&mut self) -> Sample;
}

#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub inventory: Inventory,
    pub usage: Usage,
    /// Each condition that was looked for, with its message if it holds.
    pub conditions: Vec<(Code, Option<String>)>,
}

const MIB: u64 = 1 << 20;
