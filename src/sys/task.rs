//! Tasks that end with their owner.

use std::any::Any;
use std::pin::Pin;
use tokio::task::JoinHandle;

/// Boxed, since each type of task adds 2 KB of tokio's code to the binary.
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(Box::pin(work) as Pin<Box<dyn Future<Output = ()> + Send>>)
}

/// A spawned task, aborted when this is dropped.
#[derive(Debug)]
pub struct Task(JoinHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(spawn(work))
    }

    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Does file work off the runtime's thread, so that a slow card holds up no heartbeat.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    // Boxed, as in `spawn`.
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(work()));
    let outcome = tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?;
    *outcome.downcast().map_err(|_| std::io::ErrorKind::Other)?
}

/// Does `work`, and lets go of `held` if that takes longer than `limit`.
pub(crate) async fn holding<T, H>(
    held: &mut Option<H>,
    limit: std::time::Duration,
    work: impl Future<Output = T>,
) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(limit, &mut work).await {
        return done;
    }
    *held = None;
    work.await
}

/// Resolves at `deadline`, or never.
pub async fn until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// A panic aborts the process, so a lock is never left poisoned.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
