//! `fleetctl install`.

use super::connection::Flags;
use super::provision::{DeviceArgs, PackageArgs, check_reachable, issue};
use super::{devices, output};
use crate::control::Target;
use crate::control::bundle::Wishes;
use crate::control::context::Context;
use crate::control::install::{Configured, Host, Ssh};
use crate::control::package::Packages;
use crate::control::view::{Device, Liveness};
use crate::control::watch::FleetWatch;
use crate::protocol::names::DeviceId;
use crate::sys::secret::Secret;
use crate::sys::text;
use anyhow::{Context as _, Result, bail};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// As for ssh. The user must be root, or have sudo
    #[arg(value_name = "USER@HOST")]
    destination: String,
    /// [default: the one that it has, or else one from its hardware]
    #[arg(long, value_name = "ID")]
    device_id: Option<DeviceId>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    packages: PackageArgs,
    /// Install the package even if the host has that version, or a newer one
    #[arg(long)]
    reinstall: bool,
    /// Set the host's config aside, and give it a new config and identity
    #[arg(long)]
    reconfigure: bool,
    /// How long to wait for its heartbeat
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = text::duration)]
    timeout: Duration,
    /// ssh's port
    #[arg(short, long)]
    port: Option<u16>,
    /// An option for ssh, such as IdentityFile=key or ProxyJump=bastion. May be repeated
    #[arg(short = 'o', long, value_name = "NAME=VALUE")]
    ssh_option: Vec<OsString>,
    /// A file with the user's password, if sudo wants it and there is no terminal to ask on
    #[arg(long, value_name = "FILE")]
    sudo_password_file: Option<PathBuf>,
}

impl Args {
    async fn reach_host(&self) -> Result<Host> {
        let port = self.port.map(|port| format!("Port={port}").into());
        let options = port
            .into_iter()
            .chain(self.ssh_option.clone())
            .flat_map(|option| ["-o".into(), option]);
        let password = || {
            let typed = match &self.sudo_password_file {
                Some(path) => text::read(path).with_context(|| path.display().to_string())?,
                None => rpassword::prompt_password(format!(
                    "Password for sudo on {}: ",
                    self.destination
                ))
                .context("sudo wants a password; pass --sudo-password-file")?,
            };
            Ok(Secret::from(typed.lines().next().unwrap_or_default().to_owned()))
        };
        Host::survey(Ssh::open(&self.destination, options.collect(), password).await?).await
    }

    fn say(&self, words: impl std::fmt::Display) -> Result<()> {
        output::print(format_args!("{}: {words}", self.destination))
    }
}

pub async fn run(flags: &Flags, args: Args) -> Result<()> {
    let context = flags.context()?;
    let (wishes, packages) = (args.device.wishes(&context)?, args.packages.find()?);
    // Before the host is touched, so that a wrong server stops it early.
    let before = FleetWatch::load(&context.target, None).await?;
    let host = args.reach_host().await?;
    if host.is_turned_off() && !args.reconfigure {
        bail!(
            "fleet-agent.service is turned off on {}, so nothing was changed; enable it there, or upgrade by hand",
            args.destination
        );
    }
    let afresh = args.reconfigure || !host.is_configured();
    if afresh {
        check_reachable(&context, &wishes)?;
    }
    let installed = install_package(&args, &host, &packages).await?;
    let configured = match afresh {
        true => provision(&args, &host, &context, &wishes, &before).await?,
        false => amend(&args, &host, &wishes).await?,
    };
    let Configured { id, changed, started, kept } = configured;
    kept.iter()
        .try_for_each(|folder| args.say(format_args!("its earlier config is in {folder}")))?;
    args.say(match (changed, started) {
        (true, _) => format!("configured as {id}, and started"),
        (false, true) => format!("started as {id}"),
        (false, false) => format!("the config of {id} is unchanged"),
    })?;
    let replaced = before
        .view
        .device(&id)
        .filter(|_| installed || started)
        .map(|old| old.info.instance.as_str());
    match tokio::time::timeout(args.timeout, show_heartbeat(&context.target, &id, replaced)).await {
        Ok(shown) => shown,
        Err(_) => {
            host.doctor().await?.lines().for_each(output::note);
            bail!(
                "{id} is installed, but fleet {} got no heartbeat from it in {}; above is what `fleet-agent doctor` says there",
                context.target.fleet,
                humantime::format_duration(args.timeout)
            )
        }
    }
}

/// Tells whether it did.
async fn install_package(args: &Args, host: &Host, packages: &Packages) -> Result<bool> {
    let has = host.version().filter(|_| !args.reinstall);
    match (host.pick(packages), has) {
        (Ok(package), Some(has)) if has > package.version => args.say(format_args!(
            "keeps fleet-agent {has}, which is newer than {}; --reinstall goes back",
            package.name
        ))?,
        (Ok(package), Some(has)) if has == package.version => {
            args.say(format_args!("has fleet-agent {has} already"))?
        }
        (Err(_), Some(has)) if !args.packages.are_named() => {
            args.say(format_args!("keeps fleet-agent {has}; no package for it is at hand"))?
        }
        (package, _) => {
            let package = package?;
            args.say(format_args!("installing {}", package.name))?;
            host.install(package).await?;
            return Ok(true);
        }
    }
    Ok(false)
}

async fn provision(
    args: &Args,
    host: &Host,
    context: &Context,
    wishes: &Wishes,
    fleet: &FleetWatch,
) -> Result<Configured> {
    let had = if host.is_configured() { host.configured_id().await.ok() } else { None };
    let id = match args.device_id.clone().or(had.clone()) {
        Some(id) => id,
        None => host.hardware_id().await.context("pass --device-id")?,
    };
    let online =
        fleet.view.device(&id).filter(|other| other.liveness(fleet.now()) == Liveness::Online);
    if let Some(other) = online.filter(|_| had.as_ref() != Some(&id)) {
        bail!(
            "a device named {id} is online already, on the host {}; pass another --device-id, or stop that one first",
            text::quote(&other.info.inventory.hostname)
        );
    }
    host.provision(&issue(context, &id, wishes).await?).await
}

async fn amend(args: &Args, host: &Host, wishes: &Wishes) -> Result<Configured> {
    if let Some(wanted) = &args.device_id
        && let Ok(has) = host.configured_id().await
        && has != *wanted
    {
        bail!("{} is the device {has}; to make it {wanted}, pass --reconfigure", args.destination);
    }
    host.amend(wishes).await
}

/// Waits for a heartbeat from any run of the agent but `replaced`.
async fn show_heartbeat(target: &Target, id: &DeviceId, replaced: Option<&str>) -> Result<()> {
    let mut watch = FleetWatch::load(target, Some(id)).await?;
    loop {
        let now = watch.now();
        let is_new = |device: &&Device| {
            device.liveness(now) == Liveness::Online
                && Some(device.info.instance.as_str()) != replaced
        };
        if let Some(device) = watch.view.device(id).filter(is_new) {
            let mut table = devices::table(output::Format::Table);
            table.row(devices::row(device, now));
            return table.print();
        }
        watch.next().await;
    }
}
