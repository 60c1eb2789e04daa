//! `fleetctl install`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::device::{DeviceArgs, PackageArgs};
use crate::cli::ui::output;
use crate::cli::ui::{notices, tables};
use crate::control::ops::provision::install::{InstallRequest, InstallStep, install};
use crate::control::provision::install::{Configured, Ssh};
use crate::protocol::names::DeviceId;
use crate::sys::secret::Secret;
use crate::sys::text;
use anyhow::{Context as _, Result};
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
    async fn connect(&self) -> Result<Ssh> {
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
        Ssh::open(&self.destination, options.collect(), password).await
    }

    fn show(&self, step: InstallStep<'_>) -> Result<()> {
        let say = |words: String| output::print(format_args!("{}: {words}", self.destination));
        say(match step {
            InstallStep::KeepsNewer(has, package) => {
                format!(
                    "keeps fleet-agent {has}, which is newer than {}; --reinstall goes back",
                    package.name
                )
            }
            InstallStep::HasAlready(has) => format!("has fleet-agent {has} already"),
            InstallStep::KeepsForLackOfPackage(has) => {
                format!("keeps fleet-agent {has}; no package for it is at hand")
            }
            InstallStep::Installing(package) => format!("installing {}", package.name),
            InstallStep::Configured(Configured { id, changed, started, kept }) => {
                if let Some(folder) = kept {
                    say(format!("its earlier config is in {folder}"))?;
                }
                match (changed, started) {
                    (true, _) => format!("configured as {id}, and started"),
                    (false, true) => format!("started as {id}"),
                    (false, false) => format!("the config of {id} is unchanged"),
                }
            }
            InstallStep::Diagnosis(lines) => {
                lines.lines().for_each(output::note);
                return Ok(());
            }
        })
    }
}

pub(crate) async fn run(flags: &ConnectionFlags, args: Args) -> Result<()> {
    let context = flags.context()?;
    let request = InstallRequest {
        id: args.device_id.clone(),
        device: args.device.options(&context)?,
        packages: args.packages.find()?,
        needs_package: args.packages.are_named(),
        reinstall: args.reinstall,
        reconfigure: args.reconfigure,
        timeout: args.timeout,
    };
    let device =
        install(&context, &request, args.connect(), |step| args.show(step), notices::PRINT).await?;
    tables::print_devices(&device)
}
