//! When certificates end, as a warning and as a metric.

use super::certificate;
use super::pem::Pem;
use crate::sys::clock;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

const NOTICE: Duration = Duration::from_hours(30 * 24);

/// By what each certificate is for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Expiries(pub BTreeMap<&'static str, SystemTime>);

/// When the last of a file's certificates ends. An earlier one may be there only to be replaced.
pub fn of_authorities(path: &Path) -> Option<SystemTime> {
    Pem::read(path).ok()?.certificates().ok()?.iter().filter_map(certificate::not_after).max()
}

/// When the first of a file's certificates ends, and with it the chain.
pub fn of_chain(path: &Path) -> Option<SystemTime> {
    Pem::read(path).ok()?.certificates().ok()?.iter().filter_map(certificate::not_after).min()
}

impl Expiries {
    pub fn set(&mut self, name: &'static str, end: Option<SystemTime>) {
        match end {
            Some(end) => self.0.insert(name, end),
            None => self.0.remove(name),
        };
    }

    /// The same words for as long as the same certificates are near their end, or past it.
    pub fn warning(&self, now: SystemTime) -> Option<String> {
        let near = self.0.iter().filter(|(_, end)| **end < now + NOTICE);
        let near: Vec<String> = near
            .map(|(name, end)| format!("the {name} certificate ends at {}", clock::rfc3339(*end)))
            .collect();
        (!near.is_empty()).then(|| near.join("; "))
    }

    pub fn register(&self, registry: &mut Registry) {
        let ends = Family::<[(&str, &str); 1], Gauge>::default();
        for (name, end) in &self.0 {
            ends.get_or_create(&[("certificate", name)])
                .set(clock::since_epoch(*end).as_secs().cast_signed());
        }
        registry.register(
            "certificate_expiry_timestamp_seconds",
            "When the certificate ends",
            ends,
        );
    }
}
