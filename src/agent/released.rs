//! Released names of items that have since been renamed. Nothing in this crate uses them.

pub(super) mod runtime {
    pub use crate::agent::runtime::{
        ContainerState as Life, ExitInfo as Remains, ObservedContainer as Found,
        ResourceUsage as Spent,
    };
}

/// It was so before it had caches behind tokio's locks. A panic leaves none of them wrong.
impl std::panic::RefUnwindSafe for super::runtime::Podman {}
