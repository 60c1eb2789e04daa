//! Single connections to NATS. Retrying is the caller's business.

mod credentials;
mod error;
pub(crate) mod oidc;
pub mod relay;
mod secret;
mod session;
mod url;

pub use credentials::Credentials;
pub use error::{ConnectError, Fault};
pub use oidc::Oidc;
pub use secret::{CredentialsError, SecretSource};
pub use session::{Dial, Notice, Session};
pub use url::NatsUrl;

use super::redial::Outcome;
use super::tls::TlsFiles;
use std::path::Path;
use std::time::Duration;
use tokio::time::Instant;

/// Where NATS is and how to get in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// Never empty.
    pub urls: Vec<NatsUrl>,
    pub credentials: Credentials,
    pub tls: TlsFiles,
}

impl Endpoint {
    /// The files that each connection reads.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.credentials.file().into_iter().chain(self.tls.paths())
    }

    /// Connects to the first URL that works, starting at a random one to spread the load.
    pub async fn connect(&self, dial: &Dial) -> Result<Session, ConnectError> {
        let tried = self.try_each(dial, &|_| dial.timeout).await;
        tried
            .map_err(|failures| ConnectError::combine(failures.into_iter().map(|(error, _)| error)))
    }

    /// The same, with a timeout for each URL by its index. Gives how each of them failed, in their order.
    pub(crate) async fn try_each(
        &self,
        dial: &Dial,
        timeout: &(dyn Fn(usize) -> Duration + Sync),
    ) -> Result<Session, Vec<(ConnectError, Outcome)>> {
        let start = fastrand::usize(..self.urls.len().max(1));
        let mut failures = Vec::new();
        for (index, url) in self.urls.iter().enumerate().cycle().skip(start).take(self.urls.len()) {
            let dialled = Instant::now();
            match Session::open(self, url, &Dial { timeout: timeout(index), ..dial.clone() }).await
            {
                Ok(session) => return Ok(session),
                Err(error) => {
                    let outcome = error.outcome(dialled.elapsed());
                    failures.push((error, outcome));
                }
            }
        }
        // So that the same outage reads the same each time.
        failures.rotate_right(start);
        Err(failures)
    }
}
