//! `fleetctl delete volumes`.

use crate::cli::ui::confirm::Consent;
use crate::cli::ui::output;
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::remote::Scope;
use crate::control::store::target::Target;
use crate::protocol::names::{DeploymentName, DeviceId};
use crate::protocol::selector::Selector;
use anyhow::Result;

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

pub(crate) async fn delete(target: &Target, args: Args) -> Result<()> {
    let name = &args.deployment;
    let scope = args.device.map(Scope::Device).or(args.selector.map(Scope::Matching));
    let approve = |found: &[(DeviceId, Vec<String>)]| {
        let volumes = output::count(found.iter().map(|(_, volumes)| volumes.len()).sum(), "volume");
        let devices = output::devices(&found.iter().map(|(id, _)| id).collect::<Vec<_>>());
        args.consent.require(&[format!("This erases {volumes} of {name} for good, on {devices}.")])
    };
    let terminal = &mut Terminal::default();
    let (verb, done) = match args.dry_run {
        true => ("has", ops::remote::volumes(target, name, scope, terminal).await?),
        false => {
            ("removed", ops::remote::delete_volumes(target, name, scope, approve, terminal).await?)
        }
    };
    for (id, volumes) in &done.answers {
        for volume in volumes {
            output::print(format_args!("{id} {verb} {volume}"))?;
        }
    }
    let found_none = done.answers.is_empty();
    done.check()?;
    if found_none {
        output::note(format_args!("No online device has a volume of {name}."));
    }
    Ok(())
}
