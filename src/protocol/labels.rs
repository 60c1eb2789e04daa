//! Labels, under Kubernetes' rules.

use super::names::is_word;
use crate::sys::text::quote;
use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

pub const ARCH: &str = "arch";
pub const OS: &str = "os";
pub const DEVICE_ID: &str = "device-id";

/// The most labels that one source may set, which keeps a heartbeat far below its size limit.
pub const MAX_LABELS: usize = 64;

const RULE: &str = "up to 63 letters, digits, -, _ and ., with a letter or digit at each end";

pub fn check_key(key: &str) -> Result<(), String> {
    let name = match key.split_once('/') {
        Some((prefix, name)) if is_dns_subdomain(prefix) => name,
        Some(_) => {
            return Err(format!(
                "{} is not a valid label key; before the / use a lower-case DNS name, such as example.com",
                quote(key)
            ));
        }
        None => key,
    };
    if is_word(name, "-_.") {
        return Ok(());
    }
    Err(format!("{} is not a valid label key; use {RULE}", quote(key)))
}

pub fn check_value(value: &str) -> Result<(), String> {
    if value.is_empty() || is_word(value, "-_.") {
        return Ok(());
    }
    Err(format!("{} is not a valid label value; use {RULE}", quote(value)))
}

fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= 253
        && !name.contains(|c: char| c.is_ascii_uppercase())
        && name.split('.').all(|part| is_word(part, "-"))
}

/// This build's architecture, by the name that Kubernetes and image registries use.
pub fn native_arch() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_follow_kubernetes() {
        for good in ["a", "example.com", "app.kubernetes.io/Name_1", &"k".repeat(63)] {
            assert_eq!(check_key(good), Ok(()));
        }
        for bad in ["", "/a", "a/", "a/b/c", "Example.com/a", "a..b/c", "_a", &"k".repeat(64)] {
            assert!(check_key(bad).is_err(), "{bad}");
        }
        assert_eq!(check_value(""), Ok(()));
        for bad in ["a b", "a/b", "-1", "zürich", &"v".repeat(64)] {
            assert!(check_value(bad).is_err(), "{bad}");
        }
    }
}
