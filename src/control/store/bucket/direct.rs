//! Reading as a read-only operator. The leader's API names the key in the request's body, where no
//! permission can keep it from naming a secret, so those logins have only direct gets.

use super::Bucket;
use crate::control::error::StoreError;
use crate::control::store::jetstream;
use crate::control::store::target::Rights;
use crate::control::store::value::StoredValue;
use crate::protocol::scope;
use crate::protocol::signature::HEADER;
use async_nats::StatusCode;

impl Bucket {
    pub(super) async fn read_directly(&self, key: &str) -> Result<Option<StoredValue>, StoreError> {
        if ["secret.", "token.", "options."].iter().any(|kind| key.starts_with(kind)) {
            return Err(match self.rights {
                Rights::Support(_) | Rights::Deployer(_) => self.needs_admin(),
                _ => StoreError::Refused(
                    "these credentials are read-only, and can't read secrets or tokens".into(),
                ),
            });
        }
        let subject =
            format!("$JS.API.DIRECT.GET.{}.{}", self.stream_of(key), self.subject_of(key));
        let answer = match self.connection.request(&subject, None, "".into(), Ok).await {
            Err(StoreError::NoJetStream) => Err(StoreError::Timeout),
            answer => answer,
        }?;
        if answer.status == Some(StatusCode::NOT_FOUND) {
            return Ok(None);
        }
        // The server's own come after any that the writer gave the same names.
        let header = |name: &str| Some(answer.headers.as_ref()?.get_last(name)?.as_str());
        let time = match jetstream::time(header("Nats-Time-Stamp").unwrap_or_default()) {
            Err(_) if key.starts_with(scope::PREFIX) => return Ok(None),
            time => time?,
        };
        Ok(Some(StoredValue {
            sequence: header("Nats-Sequence")
                .and_then(|number| number.parse().ok())
                .unwrap_or_default(),
            time,
            headers: Vec::from_iter(
                header(HEADER).map(|signature| (HEADER.into(), signature.into())),
            ),
            bytes: answer.payload.to_vec(),
        }))
    }
}
