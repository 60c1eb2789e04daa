//! Changes devices' records, which hold what an operator has set on a single device.

use super::bucket::{Bucket, Usage};
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::protocol::keys::Key;
use crate::protocol::labels::{self, DEVICE_ID, MAX_LABELS};
use crate::protocol::names::{DeviceId, VariableName};
use crate::protocol::record::{DeviceRecord, MAX_VARIABLE_BYTES, Setting};
use crate::protocol::stored::{Stored, next_generation};
use crate::sys::text::quote;
use std::collections::BTreeMap;

/// Labels to set, and with `None` to take away.
pub type LabelChanges = BTreeMap<String, Option<String>>;

/// The devices that have a record: all of them, or at most `only`.
pub(crate) async fn ids(
    bucket: &Bucket,
    only: Option<&DeviceId>,
) -> Result<Vec<DeviceId>, StoreError> {
    let keys = bucket.keys(&format!("device.{}", only.map_or("*", DeviceId::as_str))).await?;
    Ok(keys.iter().filter_map(|key| key.strip_prefix("device.")?.parse().ok()).collect())
}

/// How many removals of variables and secrets a record remembers, once its device has read it.
const KEPT_REMOVALS: usize = 32;

/// What a write must know of its device.
#[derive(Clone, Copy)]
pub(crate) struct Recipient {
    /// The least generation that it takes.
    pub floor: u64,
    pub has_read_record: bool,
}

pub(crate) struct Edited {
    pub has_changed: bool,
    pub is_nearly_full: bool,
}

/// It writes even if no value changes, since the device may hold a later one that the server has lost.
pub(crate) async fn edit(
    bucket: &Bucket,
    device: &DeviceId,
    settings: &[Setting],
    recipient: Recipient,
) -> OpResult<Edited> {
    let key = Key::Device(device.clone());
    let edited = bucket.try_update(&key, |record: &mut DeviceRecord| {
        if recipient.has_read_record {
            record.forget_removals(KEPT_REMOVALS);
        }
        let generation = next_generation(record.generation, recipient.floor);
        let changes =
            settings.iter().filter(|setting| record.set((*setting).clone(), generation)).count();
        if record.labels.values().flatten().count() > MAX_LABELS {
            return Err(ErrorKind::Invalid
                .because(format!("{device} would have more than {MAX_LABELS} labels set")));
        }
        let bytes = record.encode().map_or(0, |bytes| bytes.len() as u64);
        let usage = Usage { bytes, limit: Some(DeviceRecord::MAX_BYTES as u64) };
        Ok(Edited { has_changed: changes > 0, is_nearly_full: usage.is_nearly_full() })
    });
    edited.await
}

/// `key=value`, or `key-`.
pub fn parse_label(given: &str) -> Result<(String, Option<String>), String> {
    let (key, value) = match (given.split_once('='), given.strip_suffix('-')) {
        (Some((key, value)), _) => (key, Some(value)),
        (None, Some(key)) => (key, None),
        (None, None) => return Err(format!("{} is neither KEY=VALUE nor KEY-", quote(given))),
    };
    labels::check_key(key).and(value.map_or(Ok(()), labels::check_value))?;
    match key {
        DEVICE_ID => Err(format!("{DEVICE_ID} is the device's id, and can't be changed")),
        _ => Ok((key.into(), value.map(Into::into))),
    }
}

/// `name=value`.
pub fn parse_variable(given: &str) -> Result<(VariableName, String), String> {
    let (name, value) =
        given.split_once('=').ok_or_else(|| format!("{} is not NAME=VALUE", quote(given)))?;
    if value.len() > MAX_VARIABLE_BYTES {
        return Err(format!(
            "a variable holds at most {MAX_VARIABLE_BYTES} bytes; use a secret or a file"
        ));
    }
    Ok((name.parse()?, value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["example.com/site=paris", "site-"], parse_label, |(key, _)| {
            key != DEVICE_ID && !key.contains(['=', ' '])
        });
        mangle::check_word(&["PORT=80"], parse_variable, |(_, value)| {
            value.len() <= MAX_VARIABLE_BYTES
        });
    }
}
