//! Single connections to NATS. Retrying is the caller's business.

mod credentials;
mod error;
pub mod relay;
mod session;
mod url;

pub use credentials::{Credentials, CredentialsError, SecretSource};
pub use error::{ConnectError, Fault};
pub use session::{Dial, Notice, Session};
pub use url::NatsUrl;

use super::tls::TlsFiles;
use std::path::Path;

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
        let start = fastrand::usize(..self.urls.len().max(1));
        let mut failures = Vec::new();
        for (index, url) in self.urls.iter().enumerate().cycle().skip(start).take(self.urls.len()) {
            match Session::open(self, url, dial).await {
                Ok(session) => return Ok(session),
                Err(error) => failures.push((index, error)),
            }
        }
        // In a fixed order, so that the same outage reads the same each time.
        failures.sort_by_key(|(index, _)| *index);
        Err(ConnectError::combine(failures.into_iter().map(|(_, error)| error)))
    }
}
