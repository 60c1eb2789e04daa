//! Changes devices' records, which hold what an operator has set on a single device.

use super::bucket::{Bucket, try_each};
use super::value::unix_millis;
use crate::control::error::{ErrorKind, OpResult, StoreError};
use crate::protocol::keys::Key;
use crate::protocol::labels::{self, DEVICE_ID, MAX_LABELS};
use crate::protocol::names::{DeviceId, VariableName};
use crate::protocol::record::{DeviceRecord, MAX_VARIABLE_BYTES, Setting};
use crate::protocol::stored::next_generation;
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

/// Tells whether any value changed. It writes even if none did, since the device may hold a later
/// value that the server has lost.
pub(crate) async fn edit(
    bucket: &Bucket,
    device: &DeviceId,
    settings: &[Setting],
) -> OpResult<bool> {
    let key = Key::Device(device.clone());
    let edited = bucket.try_update(&key, |record: &mut DeviceRecord| {
        let generation = next_generation(record.generation, unix_millis());
        let changes =
            settings.iter().filter(|setting| record.set((*setting).clone(), generation)).count();
        if record.labels.values().flatten().count() > MAX_LABELS {
            return Err(ErrorKind::Invalid
                .because(format!("{device} would have more than {MAX_LABELS} labels set")));
        }
        Ok(changes > 0)
    });
    edited.await
}

/// Gives the devices on which that changed anything.
pub(crate) async fn edit_all<'a>(
    bucket: &Bucket,
    devices: &'a [DeviceId],
    settings: &[Setting],
) -> OpResult<Vec<&'a DeviceId>> {
    let changed = try_each(devices, |id| edit(bucket, id, settings)).await?;
    Ok(devices.iter().zip(changed).filter(|(_, changed)| *changed).map(|(id, _)| id).collect())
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
