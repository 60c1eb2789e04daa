//! Patterns for names, such as `shop-*,web`.

use crate::sys::text::quote;
use serde::{Deserialize, Serialize};
use std::fmt;

const MAX_BYTES: usize = 256;

/// Names between commas, in which `*` stands for any characters.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Glob(String);

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(given: String) -> Result<Self, String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_*".contains(c);
        let is_pattern = |one: &str| !one.is_empty() && one.chars().all(is_plain);
        match given.len() <= MAX_BYTES && given.split(',').all(is_pattern) {
            true => Ok(Self(given)),
            false => Err(format!(
                "{} is not a pattern such as \"shop-*,web\", of at most {MAX_BYTES} bytes",
                quote(&given)
            )),
        }
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Glob {
    #[cfg(feature = "operator")]
    pub(crate) fn all() -> Self {
        Self("*".into())
    }

    pub(crate) fn is_all(&self) -> bool {
        self.0.split(',').any(|pattern| pattern.trim_matches('*').is_empty())
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.split(',').any(|pattern| fits(pattern, name).is_some())
    }

    /// Whether some name may match both. It goes by the starts and ends of the patterns alone.
    #[cfg(feature = "operator")]
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        fn ends(pattern: &str) -> Option<(&str, &str)> {
            Some((pattern.split_once('*')?.0, pattern.rsplit_once('*')?.1))
        }
        let meet = |a: &str, b: &str| match (ends(a), ends(b)) {
            (Some(a), Some(b)) => {
                (a.0.starts_with(b.0) || b.0.starts_with(a.0))
                    && (a.1.ends_with(b.1) || b.1.ends_with(a.1))
            }
            _ => fits(a, b).or(fits(b, a)).is_some(),
        };
        self.0.split(',').any(|a| other.0.split(',').any(|b| meet(a, b)))
    }
}

fn fits(pattern: &str, name: &str) -> Option<()> {
    let mut parts = pattern.split('*');
    let mut rest = name.strip_prefix(parts.next()?)?;
    let Some(last) = parts.next_back() else { return rest.is_empty().then_some(()) };
    for part in parts {
        rest = rest.split_once(part)?.1;
    }
    rest.ends_with(last).then_some(())
}
