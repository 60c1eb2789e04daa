//! Reads an image's manifests and layers from its registry.

use super::{Client, PinError, WAITS, successful};
use crate::protocol::login::Login;
use crate::protocol::spec::ImageRef;
use crate::protocol::upgrade::BlobHash;
use crate::sys::task::lock;
use std::io::Read;
use std::sync::Mutex;
use std::time::Duration;

/// For a layer of gigabytes on a home line.
const DEADLINE: Duration = Duration::from_hours(6);

pub(crate) struct Repository {
    image: ImageRef,
    login: Option<Login>,
    insecure: bool,
    /// What the last request logged in with.
    authorization: Mutex<Option<String>>,
}

impl Repository {
    pub(crate) fn new(image: ImageRef, login: Option<Login>, insecure: bool) -> Self {
        Self { image, login, insecure, authorization: Mutex::default() }
    }

    /// `kind` is `manifests` or `blobs`.
    pub(crate) fn open(
        &self,
        kind: &str,
        hash: &BlobHash,
    ) -> Result<Box<dyn Read + Send>, PinError> {
        let mut client =
            Client::new(&self.image, self.login.as_ref(), self.insecure, DEADLINE, &WAITS);
        client.authorization = lock(&self.authorization).clone();
        let response = client.by_any_scheme(|client| {
            let response = successful(client.ask(false, &format!("{kind}/sha256:{hash}"))?)?;
            lock(&self.authorization).clone_from(&client.authorization);
            Ok(response)
        })?;
        Ok(Box::new(response.into_body().into_reader()))
    }
}
