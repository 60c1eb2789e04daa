//! `fleetctl delete volumes`.

use super::confirm::Consent;
use super::output;
use super::remote::Remote;
use crate::control::{Target, command};
use crate::protocol::command::Command;
use crate::protocol::keys::Key;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::plan::Plan;
use crate::protocol::selector::Selector;
use anyhow::{Result, ensure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// One that is deleted, or that no longer selects the devices named
    deployment: DeploymentName,
    /// Only on this device
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    /// Only on devices with these labels
    #[arg(short = 'l', long, conflicts_with = "device")]
    selector: Option<Selector>,
    /// List them; remove nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn delete(
    target: &Target,
    Args { deployment: name, device, selector, dry_run, consent }: Args,
) -> Result<()> {
    let is_everywhere = device.is_none() && selector.is_none();
    let mut remote = match &device {
        Some(id) => Remote::one(target, id).await?,
        None => {
            Remote::many(target, &selector.unwrap_or_default(), |device| !device.info.no_runtime)
                .await?
        }
    };
    let plan: Plan = remote.bucket.get(Key::Plan).await?.unwrap_or_default();
    ensure!(plan.deployments.contains_key(&name), "the plan has no word of a deployment {name}");
    ensure!(
        !is_everywhere || plan.entry(&name).is_none(),
        "{name} is not deleted; `fleetctl delete deployment {name}` first, or name devices that it has left"
    );
    let (mut found, unlisted) =
        remote.each(|id| command::lines(&remote.bucket, id, Command::Volumes(name.clone()))).await;
    found.retain(|(_, volumes)| !volumes.is_empty());
    if dry_run || found.is_empty() {
        found.iter().try_for_each(|(id, volumes)| {
            volumes.iter().try_for_each(|volume| output::print(format_args!("{id} has {volume}")))
        })?;
        if found.is_empty() && unlisted.is_ok() {
            output::note(format_args!("No online device has a volume of {name}."));
        }
        return unlisted;
    }
    let (count, holders): (usize, Vec<_>) = (
        found.iter().map(|(_, volumes)| volumes.len()).sum(),
        found.iter().map(|(id, _)| (*id).clone()).collect(),
    );
    consent.require(&[format!(
        "This erases {} of {name} for good, on {}.",
        output::count(count, "volume"),
        output::devices(&holders)
    )])?;
    remote.ids = holders;
    let (removed, failure) = remote
        .each(|id| command::lines(&remote.bucket, id, Command::RemoveVolumes(name.clone())))
        .await;
    removed.iter().try_for_each(|(id, volumes)| {
        volumes.iter().try_for_each(|volume| output::print(format_args!("{id} removed {volume}")))
    })?;
    super::remote::all_of(unlisted.err().into_iter().chain(failure.err()).collect())
}
