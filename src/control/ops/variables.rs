//! Sets many devices' variables, each to values of its own, all or none.

use super::observer::{Event, Observer, notify};
use crate::control::deployment::settings;
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::spreadsheet::Variables;
use crate::control::state::live::LiveFleet;
use crate::control::store::audit;
use crate::control::store::target::Target;
use crate::protocol::audit::AuditEntry;
use crate::protocol::names::{DeviceId, VariableName};
use crate::protocol::record::Setting;
use crate::protocol::stored::Stored;
use crate::sys::text;
use futures_util::FutureExt;
use std::collections::BTreeSet;

#[derive(Clone, Copy)]
pub(crate) struct ImportOptions {
    pub dry_run: bool,
    pub new_devices: bool,
}

/// A value that differs from the stored one.
pub(crate) struct Imported {
    pub device: DeviceId,
    pub name: VariableName,
    pub old: Option<String>,
    pub new: String,
}

/// Each device has a record of its own, so this is many writes. All that can be checked is checked
/// first, and if a write still fails, those before it are taken back.
pub(crate) async fn import(
    target: &Target,
    values: Variables,
    options: ImportOptions,
    observer: &mut impl Observer,
) -> OpResult<Vec<Imported>> {
    let mut fleet = LiveFleet::take(target).await?;
    fleet.bucket.require_writer()?;
    fleet.records.add(&fleet.bucket, &values.keys().cloned().collect()).await?;
    let has_record = |id| fleet.records.by_id.get(id).is_some_and(|record| record.generation > 0);
    let unknown = Vec::from_iter(
        values.keys().filter(|id| fleet.watch.view.device(id).is_none() && !has_record(id)),
    );
    if !unknown.is_empty() && !options.new_devices {
        let cause = format!(
            "nothing was changed, since the fleet has never heard of {}",
            text::counted(&unknown, "device")
        );
        return Err(ErrorKind::NotFound.because(cause).with(Remedy::TakeNewDevices));
    }
    let mut changes = Vec::new();
    for (device, own) in values {
        let mut record = fleet.records.by_id.get(&device).cloned().unwrap_or_default();
        for (name, new) in own {
            let old = record.vars.get(&name).cloned();
            if record
                .set(Setting::Variable(name.clone(), Some(new.clone())), fleet.snapshot().clock())
            {
                changes.push(Imported { device: device.clone(), name, old, new });
            }
        }
        if let Err(cause) = record.encode() {
            return Err(ErrorKind::Invalid.because(format!(
                "nothing was changed, since with these values the record of {device} {cause}"
            )));
        }
    }
    if options.dry_run || changes.is_empty() {
        return Ok(changes);
    }
    fleet.bucket.require_room(changes.iter().map(|one| one.new.len() + 512).sum()).await?;
    let each = Vec::from_iter(changes.chunk_by(|a, b| a.device == b.device));
    let writes = |all: &[&[Imported]], value: fn(&Imported) -> Option<String>| {
        let settings = |own: &[Imported]| {
            own.iter().map(|one| Setting::Variable(one.name.clone(), value(one))).collect()
        };
        Vec::from_iter(all.iter().map(|own| (own[0].device.clone(), settings(own))))
    };
    let names = BTreeSet::from_iter(changes.iter().map(|one| one.name.as_str()));
    let entry = AuditEntry::new("var import", &Vec::from_iter(names).join(" "))
        .on(each.iter().map(|own| &own[0].device));
    let is_interrupted = || observer.interrupted().now_or_never().is_some();
    match settings::write_each(&fleet, &writes(&each, |one| Some(one.new.clone())), is_interrupted)
        .await
    {
        Ok(nearly_full) => {
            audit::record(&fleet.bucket, [entry]).await;
            if let Some(id) = nearly_full.first() {
                notify(observer, Event::NearlyFull(&settings::nearly_full(id)))?;
            }
            Ok(changes)
        }
        Err((tried, error)) => {
            let _ = fleet.bucket.reopen().await;
            let left = match settings::write_each(
                &fleet,
                &writes(&each[..tried], |one| one.old.clone()),
                || false,
            )
            .await
            {
                Ok(_) => "what had been written was taken back",
                Err(_) => "some devices may have the new values, so run it again",
            };
            audit::record(&fleet.bucket, [entry.ending(&format!("failed: {left}"))]).await;
            Err(error.kind().because(format!("{error}; {left}")))
        }
    }
}
