//! Changing what is set on single devices.

use super::Error;
use super::bucket::{Bucket, for_each, unix_millis};
use super::census::{Census, Member};
use crate::protocol::keys::Key;
use crate::protocol::labels::{self, DEVICE_ID, MAX_LABELS};
use crate::protocol::names::{DeploymentName, DeviceId, VariableName};
use crate::protocol::record::{DeviceRecord, MAX_VARIABLE_BYTES, Setting};
use crate::protocol::stored::next_generation;
use crate::sys::text::quote;
use std::collections::BTreeMap;

/// Labels to set, and with `None` to take away.
pub type LabelChanges = BTreeMap<String, Option<String>>;

/// Tells whether any value changed. It writes regardless, since the device may know a later one.
pub async fn edit(bucket: &Bucket, device: &DeviceId, settings: &[Setting]) -> Result<bool, Error> {
    let key = Key::Device(device.clone());
    let edited = bucket.update(&key, |record: &mut DeviceRecord| {
        let generation = next_generation(record.generation, unix_millis());
        let changes =
            settings.iter().filter(|setting| record.set((*setting).clone(), generation)).count();
        if record.labels.values().flatten().count() > MAX_LABELS {
            return Err(Error::Refused(format!(
                "{device} would have more than {MAX_LABELS} labels set"
            )));
        }
        Ok(changes > 0)
    });
    edited.await
}

/// Gives the devices on which that changed anything.
pub async fn edit_all<'a>(
    bucket: &Bucket,
    devices: &'a [DeviceId],
    settings: &[Setting],
) -> Result<Vec<&'a DeviceId>, Error> {
    let changed = for_each(devices, |id| edit(bucket, id, settings)).await?;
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

/// The deployments that a device would gain, and those that it would lose, by these changes.
pub fn impact<'a>(
    census: &'a Census,
    member: &Member<'_>,
    changes: &LabelChanges,
) -> [Vec<&'a DeploymentName>; 2] {
    let record = DeviceRecord { labels: changes.clone(), ..DeviceRecord::default() };
    let after = record.relabel(member.labels.clone().into_owned());
    [true, false].map(|gains| {
        let turned = census.plan.entries().filter(|(_, entry)| {
            !member.device.info.no_runtime
                && entry.selector.matches(&after) == gains
                && entry.selector.matches(&member.labels) != gains
        });
        turned.map(|(name, _)| name).collect()
    })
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
