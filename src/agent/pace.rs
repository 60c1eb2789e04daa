//! Keeps all of the agent's downloads together under `download_limit`.

use super::LiveConfig;
use crate::net::budget::Budget;
use crate::sys::task::lock;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;

/// Makes up for timers that fire late.
const CREDIT: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Pace {
    config: LiveConfig,
    budget: Arc<Mutex<Budget>>,
}

impl Pace {
    pub(super) fn new(config: LiveConfig) -> Self {
        Self { config, budget: Arc::new(Budget::new(CREDIT, Instant::now()).into()) }
    }

    /// When more may be asked for.
    pub(super) fn ready_at(&self) -> Instant {
        lock(&self.budget).ready_at()
    }

    pub(super) fn spend(&self, bytes: usize) {
        if let Some(limit) = self.config.borrow().download_limit {
            lock(&self.budget).spend(limit.time_for(bytes), Instant::now());
        }
    }
}
