//! The OIDC provider's keys, as the hub last read them. They are saved, so a hub that restarts while
//! the provider is down still admits the devices that have a token.

use crate::control::identity::access_token::{self, Unverified};
use crate::control::identity::callout;
use crate::control::identity::register::{read_local, write_local};
use crate::net::provider::Provider;
use crate::protocol::FORMAT;
use crate::protocol::stored::Stored;
use crate::sys::task::lock;
use crate::sys::text;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const SAVED: &str = "oidc-keys.json";
/// A key that the provider has withdrawn is taken for this long at most.
const REFRESH: Duration = Duration::from_mins(5);
const RETRY: Duration = Duration::from_secs(10);
/// Anyone can name a key that isn't known, and must not have the provider flooded for it.
const REST: Duration = Duration::from_secs(2);

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct KeySet {
    v: u32,
    issuer: String,
    keys: Vec<Value>,
}

impl Stored for KeySet {
    const MAX_BYTES: usize = 512 * 1024;
}

pub(super) struct ProviderKeys {
    provider: Provider,
    path: PathBuf,
    known: Mutex<Arc<KeySet>>,
    /// When the provider was last asked. Whoever asks holds the lock.
    asked: tokio::sync::Mutex<Option<Instant>>,
    /// Why that failed.
    pub fault: Mutex<Option<String>>,
}

impl ProviderKeys {
    pub(super) fn open(provider: Provider, state: &Path) -> Self {
        let path = state.join(SAVED);
        let saved = read_local::<KeySet>(&path)
            .ok()
            .filter(|set| set.issuer == provider.issuer.to_string());
        let known = Mutex::new(Arc::new(saved.unwrap_or_default()));
        Self { provider, path, known, asked: Default::default(), fault: Mutex::default() }
    }

    async fn fetch(&self) {
        let fetched = callout::fetch_keys(&self.provider).await;
        let fault = fetched
            .as_ref()
            .err()
            .map(|cause| format!("can't refresh the provider's keys: {cause}"));
        if std::mem::replace(&mut *lock(&self.fault), fault.clone()) != fault {
            fault.inspect(|fault| tracing::warn!("{fault}"));
        }
        let Ok((_, keys)) = fetched else { return };
        let new = Arc::new(KeySet { v: FORMAT, issuer: self.provider.issuer.to_string(), keys });
        if std::mem::replace(&mut *lock(&self.known), new.clone()) != new
            && let Err(error) = write_local(&self.path, &*new)
        {
            tracing::warn!(
                "can't save the provider's keys: {}; pass --state-dir",
                text::chain(error.as_ref())
            );
        }
    }

    /// Returns once the keys have been asked for later than `since`.
    async fn refresh(&self, since: Instant) {
        let mut asked = self.asked.lock().await;
        if *asked < Some(since) {
            sleep(asked.map_or(Duration::ZERO, |at| REST.saturating_sub(at.elapsed()))).await;
            *asked = Some(Instant::now());
            self.fetch().await;
        }
    }

    pub(super) async fn keep_fresh(&self) -> Infallible {
        loop {
            self.refresh(Instant::now()).await;
            let has_failed = lock(&self.fault).is_some();
            sleep(if has_failed { RETRY } else { REFRESH }).await;
        }
    }

    pub(super) async fn verify(&self, token: &str) -> Result<Value, Unverified> {
        let verify = || access_token::verify(token, &lock(&self.known).clone().keys);
        match verify() {
            // While the provider is down, waiting for it would hold up the tokens that are known.
            Err(Unverified::UnknownKey(_)) if lock(&self.fault).is_none() => {
                self.refresh(Instant::now()).await;
                verify()
            }
            verified => verified,
        }
    }
}
