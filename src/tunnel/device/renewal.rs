//! A device's certificate, which it has the hub renew. The key stays the same, so a renewal holds no
//! secret, and one that can't be saved is simply fetched again after a restart.

use crate::config::tunnel::{Access, Keys};
use crate::net::certificate;
use crate::net::pem::Pem;
use crate::protocol::enroll::RENEW;
use crate::sys::atomic;
use crate::tunnel::dial::{self, DialError};
use rustls::pki_types::CertificateDer;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::SystemTime;

pub struct Identity<'a> {
    access: &'a Access,
    /// The file's certificate and its successor, where the file can't be written.
    unsaved: Option<[CertificateDer<'static>; 2]>,
}

/// Whether two thirds of its life are over. A clock that is behind never says so, and then the
/// gateway's refusal does.
pub fn is_due(keys: &Keys, now: SystemTime) -> bool {
    let dates =
        certificate::not_before(&keys.certificate).zip(certificate::not_after(&keys.certificate));
    dates.is_some_and(|(start, end)| now > end - end.duration_since(start).unwrap_or_default() / 3)
}

impl<'a> Identity<'a> {
    pub fn new(access: &'a Access) -> Self {
        Self { access, unsaved: None }
    }

    fn file(&self) -> Result<Pem, DialError> {
        let file = Pem::read(&self.access.identity).map_err(DialError::files)?;
        Ok(self.unsaved.as_ref().map(|[old, new]| file.replacing(old, new)).unwrap_or(file))
    }

    /// Reads the files afresh.
    pub fn load(&self) -> Result<Keys, DialError> {
        self.access.keys_in(&self.file()?).map_err(DialError::files)
    }

    /// Uses the new certificate from now on, and leaves the file alone.
    pub async fn borrow(&mut self, keys: &Keys) -> Result<Keys, DialError> {
        // Without the old certificate in the handshake, which would fail if it has expired.
        let answer =
            dial::post(&self.access.url, &keys.anonymous, RENEW, keys.certificate.to_vec()).await?;
        let nonsense = |_| {
            DialError::unreachable(&self.access.url, "its answer is no certificate for this key")
        };
        let new = Pem::parse(RENEW.as_ref(), &String::from_utf8_lossy(&answer))
            .certificates()
            .map_err(|error| nonsense(error.into()))?
            .remove(0);
        let renewed = self
            .access
            .keys_in(&self.file()?.replacing(&keys.certificate, &new))
            .map_err(nonsense)?;
        let in_file = self
            .unsaved
            .take()
            .filter(|[_, used]| *used == keys.certificate)
            .map_or(keys.certificate.clone(), |[old, _]| old);
        self.unsaved = Some([in_file, new]);
        Ok(renewed)
    }

    /// The same, but into the file if that is this user's to write.
    pub async fn renew(&mut self, keys: &Keys) -> Result<Keys, DialError> {
        let (renewed, file) = (self.borrow(keys).await?, self.file()?);
        let path = &self.access.identity;
        let own = std::fs::symlink_metadata(path)
            .ok()
            .filter(|meta| meta.is_file() && meta.uid() == rustix::process::geteuid().as_raw());
        if own.is_some_and(|meta| {
            atomic::write(path, file.text().as_bytes(), meta.permissions().mode()).is_ok()
        }) {
            self.unsaved = None;
        }
        tracing::info!("the hub renewed this device's certificate");
        Ok(renewed)
    }
}

/// For a one-off question to the gateway: the file's keys, renewed for the occasion if they need it.
pub async fn usable(access: &Access) -> Result<Keys, DialError> {
    let keys = dial::load(access)?;
    // The file may be a pipe, which can't be read again.
    if access.identity.is_file()
        && certificate::not_after(&keys.certificate) < Some(SystemTime::now())
    {
        return Ok(Identity::new(access).borrow(&keys).await.unwrap_or(keys));
    }
    Ok(keys)
}
