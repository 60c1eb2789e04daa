//! Released paths of items that have since moved or been renamed. Nothing in this crate uses them.

pub(super) mod plan {
    pub use crate::protocol::plan::Assignment as Side;
}

pub(super) mod rollout {
    pub use crate::protocol::rollout::RolloutProgress as Course;
}

pub(super) mod spec {
    pub use crate::protocol::needs::Surroundings;
}
