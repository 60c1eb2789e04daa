//! Holds a scoped operator's tunnel streams to their scope, and records every operator's sessions.

use super::recorder::Recorder;
use crate::control::error::StoreError;
use crate::control::identity::register::Principal;
use crate::control::store::bucket::Bucket;
use crate::protocol::audit::AuditEntry;
use crate::protocol::device_info::DeviceInfo;
use crate::protocol::keys::Key;
use crate::protocol::labels::{DEVICE_ID, Labels};
use crate::protocol::record::DeviceRecord;
use crate::sys::text;
use crate::tunnel::gateway::Stay;

fn entry(stay: &Stay, more: &str) -> AuditEntry {
    let detail = format!("{} from {}{more}", stay.target, stay.from.ip());
    let deployment = stay.target.as_str().split_once('.').map(|(name, _)| name.into());
    let entry = AuditEntry::new("tunnel", &detail).by(Some(&stay.operator.name));
    AuditEntry { deployment: deployment.unwrap_or_default(), ..entry }
}

/// The device's labels are those of its last heartbeat, with its record's laid over them.
async fn judge(bucket: &Bucket, stay: &Stay) -> Result<Result<(), String>, StoreError> {
    let Stay { operator, device, target, .. } = stay;
    let scopes = bucket.scopes().await?;
    let Some(grant) = scopes.of(&operator.name).filter(|one| one.generation == operator.generation)
    else {
        return Ok(Err(format!("the fleet lists no scope for {}", operator.name)));
    };
    let heartbeat = bucket.last_heartbeat(device).await?.unwrap_or_default();
    let Ok(info) = serde_json::from_slice::<DeviceInfo>(&heartbeat) else {
        // Without labels, a selector such as `site!=paris` would let it in.
        let only_id = Labels::from([(DEVICE_ID.into(), device.to_string())]);
        return Ok(match grant.selector.asks_only_of(DEVICE_ID) {
            // A made-up id would have a share of the audit trail, and so there would be no end to them.
            true if bucket.read(Principal::device(device).key()).await?.is_some() => {
                grant.check_device(device, &only_id).and(grant.check_target(target.as_str()))
            }
            _ => Err(grant.refusal(format_args!(
                "{device} has reported no labels, so it is outside the scope"
            ))),
        });
    };
    let record: DeviceRecord = bucket.get(Key::Device(device.clone())).await?.unwrap_or_default();
    Ok(grant
        .check_device(device, &record.relabel(info.labels))
        .and(grant.check_target(target.as_str())))
}

pub(super) async fn admit(
    bucket: Option<&Bucket>,
    recorder: &Recorder,
    stay: &Stay,
) -> Result<(), String> {
    let opened = (stay.streams == 0).then(|| entry(stay, "").ending("started"));
    if !stay.is_scoped {
        opened.into_iter().for_each(|entry| recorder.record(&stay.device, entry));
        return Ok(());
    }
    let unable = |error| {
        format!(
            "the hub lets a scoped operator in only while it can check and record that: {error}"
        )
    };
    let bucket = bucket.ok_or_else(|| unable(StoreError::Disconnected))?;
    let verdict = judge(bucket, stay).await.map_err(unable)?;
    match (&verdict, opened) {
        (Err(reason), _) => recorder
            .record_refusal(&stay.device, entry(stay, "").ending(&format!("refused: {reason}"))),
        (Ok(()), Some(entry)) => {
            recorder.record_first(&stay.device, entry).await.map_err(unable)?
        }
        (Ok(()), None) => {}
    }
    verdict
}

pub(super) fn conclude(recorder: &Recorder, stay: &Stay) {
    let more = format!(
        ", {} sent and {} received",
        text::bytes(stay.to_device),
        text::bytes(stay.from_device)
    );
    let result = match stay.refusal.as_ref().filter(|_| stay.from_device == 0) {
        Some(reason) => format!("failed: {reason}"),
        None => "ok".into(),
    };
    recorder.record(&stay.device, entry(stay, &more).ending(&result));
}
