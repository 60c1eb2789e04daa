//! Records in the audit trail what the hub has let in: tunnel sessions and enrolments.

use crate::control::error::StoreError;
use crate::control::store::audit::Trail;
use crate::control::store::target::Target;
use crate::net::backoff::Backoff;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::DeviceId;
use crate::sys::random;
use crate::sys::task::Task;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, sleep};

/// While NATS is away. Further entries are lost, and leave a gap in the count.
const MAX_WAITING: usize = 16_384;
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), cap: Duration::from_secs(10) };

/// With the share of the trail that it counts against.
type Waiting = (Instant, String, AuditEntry);

pub(super) struct Recorder {
    /// None for a hub that is only a gateway, which has just its log.
    target: Option<Target>,
    trail: Mutex<Option<Trail>>,
    run: String,
    count: AtomicU64,
    waiting: mpsc::Sender<Waiting>,
}

impl Recorder {
    pub(super) fn start(target: Option<Target>) -> (Arc<Self>, Task) {
        let (waiting, mut next) = mpsc::channel::<Waiting>(MAX_WAITING);
        let run = random::instance();
        let recorder = Arc::new(Self {
            target,
            trail: Mutex::default(),
            run,
            count: AtomicU64::new(0),
            waiting,
        });
        let own = recorder.clone();
        let sending = async move {
            while let Some((since, share, entry)) = next.recv().await {
                for failures in 0.. {
                    let entry =
                        AuditEntry { age_ms: since.elapsed().as_millis() as u64, ..entry.clone() };
                    match own.write(&share, &entry).await {
                        Ok(()) => break,
                        Err(error) if error.is_passing() => sleep(RETRY.delay(failures)).await,
                        Err(error) => {
                            tracing::warn!("an audit entry is lost: {error}");
                            break;
                        }
                    }
                }
            }
        };
        (recorder, Task::spawn(sending))
    }

    fn number(&self, entry: AuditEntry) -> AuditEntry {
        let n = self.count.fetch_add(1, Ordering::Relaxed) + 1;
        AuditEntry { run: self.run.clone(), n, ..entry }
    }

    async fn write(&self, share: &str, entry: &AuditEntry) -> Result<(), StoreError> {
        let Some(target) = &self.target else { return Ok(()) };
        let mut held = self.trail.lock().await;
        let trail = match held.take().filter(Trail::is_open) {
            Some(trail) => trail,
            None => Trail::open(target).await?,
        };
        trail.write(&format!("hub.{share}"), entry, target.nats.credentials.key().as_ref()).await?;
        *held = Some(trail);
        Ok(())
    }

    /// It is stored as soon as it can be.
    pub(super) fn record(&self, device: &DeviceId, entry: AuditEntry) {
        self.queue(device.to_string(), entry.on([device]));
    }

    /// It counts against the operator, who could otherwise use up the share of any device.
    pub(super) fn record_refusal(&self, device: &DeviceId, entry: AuditEntry) {
        self.queue(format!("refused.{}", entry.operator), entry.on([device]));
    }

    fn queue(&self, share: String, entry: AuditEntry) {
        let _ = self.waiting.try_send((Instant::now(), share, self.number(entry)));
    }

    /// For what may happen only once it is on record.
    pub(super) async fn record_first(
        &self,
        device: &DeviceId,
        entry: AuditEntry,
    ) -> Result<(), StoreError> {
        self.write(device.as_str(), &self.number(entry.on([device]))).await
    }
}
