//! `fleetctl operator`.

use super::keys::{RootArgs, approve_signing};
use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::words;
use crate::cli::ui::confirm::Consent;
use crate::cli::ui::notices;
use crate::cli::ui::output::{self, Format, Table};
use crate::control::deployment::scoped::Legacy;
use crate::control::ops::access::keys::Withdrawal;
use crate::control::ops::access::operators::{self, Access, OperatorSummary, Whoami};
use crate::control::provision::issue::ScopeOptions;
use crate::control::store::target::Target;
use crate::protocol::names::{DeviceId, SecretName};
use crate::protocol::permission::Permission;
use crate::protocol::scope::{Glob, Grant};
use crate::protocol::selector::Selector;
use crate::sys::text;
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Write a colleague's or a dashboard's own credentials into a folder
    Add {
        #[arg(value_parser = words::operator)]
        name: DeviceId,
        #[command(flatten)]
        access: AccessFlags,
        /// Where to write them [default: NAME]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        root: RootArgs,
    },
    /// List the operators
    #[command(alias = "ls")]
    List {
        #[arg(short, long, value_name = "FORMAT", default_value = "table")]
        output: Format,
    },
    /// Shut an operator out of NATS and the hub, and end their signing keys and tokens
    Revoke {
        #[arg(value_parser = words::operator)]
        name: DeviceId,
        /// Sign nothing that a deployer leaves. What they applied keeps running, outside the plan, and what they deleted or replaced of an admin's comes back into it
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        root: RootArgs,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Role {
    /// Sees the fleet, but can't change it, read a secret or open a tunnel
    Viewer,
    /// Sees the fleet, and uses logs, exec, restarts and tunnels within the scope
    Support,
    /// Sees the fleet, and applies, rolls out and deletes deployments within the scope, with their secrets
    Deployer,
    /// Can do everything
    Admin,
}

#[derive(Debug, clap::Args)]
pub struct AccessFlags {
    /// [default: admin]
    #[arg(long, value_enum, conflicts_with = "read_only")]
    role: Option<Role>,
    /// The same as --role viewer
    #[arg(long)]
    read_only: bool,
    /// The scope has only the devices with these labels [default: all]
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// The scope has only the deployments with these names, such as 'shop-*,web' [default: all]
    #[arg(long, value_name = "GLOB", value_parser = |given: &str| Glob::try_from(given.to_owned()))]
    deployments: Option<Glob>,
    /// The words of devices' `allow` that their specs may use [default: none]
    #[arg(long, value_name = "WORDS", value_delimiter = ',')]
    allow: Vec<Permission>,
}

impl AccessFlags {
    fn read(self) -> Result<Access> {
        let role = self.role.unwrap_or(if self.read_only { Role::Viewer } else { Role::Admin });
        if let Role::Viewer | Role::Admin = role {
            ensure!(
                self.selector.is_none() && self.deployments.is_none() && self.allow.is_empty(),
                "only --role support and --role deployer have a scope; a viewer sees the whole fleet, and an admin can do everything"
            );
            return Ok(if role == Role::Admin { Access::Admin } else { Access::Viewer });
        }
        let deploys = role == Role::Deployer;
        for word in &self.allow {
            match word {
                Permission::Reboot | Permission::Host => {
                    bail!("--allow {word}: that is for admins alone")
                }
                Permission::Upgrade => bail!("--allow upgrade: only an admin upgrades agents"),
                Permission::Exec if deploys => {
                    bail!("--allow exec: that goes with the role support")
                }
                Permission::Exec => {}
                _ => ensure!(
                    deploys,
                    "--allow {word}: that is for specs, and the role support applies none"
                ),
            }
        }
        Ok(Access::Scoped(ScopeOptions {
            deploys,
            selector: self.selector.unwrap_or_default(),
            deployments: self.deployments.unwrap_or_else(Glob::all),
            allow: self.allow,
        }))
    }
}

/// Tells whether to sign it.
fn approve_legacy(
    consent: Consent,
    discard: bool,
    Legacy { slots, secrets, contested }: &Legacy,
) -> Result<bool> {
    if !contested.is_empty() {
        let names = text::counted(contested, "deployment");
        output::note(format_args!(
            "warning: their {names} won't be signed, since that would remove what runs outside their scope under the same name"
        ));
    }
    let names = |is_live| {
        Vec::from_iter(
            slots.iter().filter(|one| one.1.live().is_some() == is_live).map(|one| one.0.as_str()),
        )
    };
    let parts = [
        (names(true), "deployment"),
        (names(false), "deletion"),
        (secrets.keys().map(SecretName::as_str).collect(), "secret"),
    ];
    let parts = parts.iter().filter(|(names, _)| !names.is_empty());
    let all = Vec::from_iter(parts.map(|(names, noun)| text::counted(names, noun))).join(" and ");
    if !all.is_empty() {
        consent.require_or(&[match discard {
            true => format!("This takes their {all} out of the plan. Devices keep what they run."),
            false => format!("Your key will sign their {all} as they stand. If their key was stolen, look at `fleetctl audit` first."),
        }], "the key stays")?;
    }
    Ok(!discard)
}

fn scope_json(grant: Option<&Grant>) -> Value {
    let of = |grant: &Grant| json!({ "selector": grant.selector, "deployments": grant.deployments, "allow": grant.allow });
    grant.map(of).unwrap_or_default()
}

pub(crate) async fn whoami(target: &Target, format: Format) -> Result<()> {
    let Whoami { name, role, grant, key } = operators::whoami(target).await?;
    if format == Format::Json {
        return output::json(&json!({
            "name": name,
            "fleet": target.fleet,
            "role": role,
            "scope": scope_json(grant.as_ref()),
            "key": key.as_ref().map(|(key, _)| key),
            "key_trusted": key.as_ref().map(|(_, is_trusted)| is_trusted),
        }));
    }
    let mut lines = vec![
        ("Operator", name.map_or("(the login has no name)".into(), |name| name.to_string())),
        ("Fleet", target.fleet.to_string()),
        ("Role", role.into()),
    ];
    if let Some(Grant { selector, deployments, allow, .. }) = grant {
        let allow = if allow.is_empty() { "nothing".into() } else { allow.join(", ") };
        lines.extend([
            ("Devices", selector.to_string()),
            ("Deployments", deployments.to_string()),
            ("Allow", allow),
        ]);
    }
    lines.extend(key.map(|(key, is_trusted)| {
        (
            "Key",
            format!(
                "{}{}",
                key.short(),
                if is_trusted { "" } else { ", which devices don't trust" }
            ),
        )
    }));
    lines.iter().try_for_each(|(label, value)| {
        output::print(format_args!("{:13}{value}", format!("{label}:")))
    })
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let context = flags.context()?;
    match command {
        Command::List { output } => list(&operators::list(&context).await?, output),
        Command::Add { name, access, out, root } => {
            let out = out.unwrap_or(name.as_str().into());
            let root = || root.read(&context);
            operators::add(&context, &name, access.read()?, &out, root, notices::PRINT).await?;
            output::print(format_args!(
                "operator {name}: wrote {}. Give them that folder, to run:\n\n  fleetctl context import FOLDER",
                out.display()
            ))
        }
        Command::Revoke { name, discard, root, consent } => {
            let withdrawal = Withdrawal {
                root: &|| root.read(&context),
                approve: &|values| approve_signing(consent, values),
                notices: notices::PRINT,
            };
            Ok(operators::revoke(&context, &name, &withdrawal, |left| {
                approve_legacy(consent, discard, left)
            })
            .await?)
        }
    }
}

fn list(all: &[OperatorSummary], format: Format) -> Result<()> {
    let mut table =
        Table::listing(format, &["OPERATOR", "STATUS", "ACCESS", "ISSUED", "ROLE", "SCOPE"]);
    let mut objects = Vec::new();
    for one in all {
        let status = if one.is_revoked { "revoked" } else { "valid" };
        let (access, role) = match &one.grant {
            Some(grant) => ("scoped", Some(grant.role())),
            None if one.is_scoped => ("scoped", None),
            None if one.is_read_only => ("read-only", Some("viewer")),
            None => ("full", Some("admin")),
        };
        let issued = output::timestamp(one.issued);
        objects.push(json!({
            "name": one.name,
            "status": status,
            "access": access,
            "issued": issued,
            "role": role,
            "scope": scope_json(one.grant.as_ref()),
        }));
        let scope = one.grant.as_ref().map(|Grant { selector, deployments, allow, .. }| {
            let allow = if allow.is_empty() {
                String::new()
            } else {
                format!(", allow {}", allow.join(","))
            };
            format!("{deployments} on {selector}{allow}")
        });
        let role = role.unwrap_or_default().into();
        table.row([
            one.name.to_string(),
            status.into(),
            access.into(),
            issued,
            role,
            scope.unwrap_or_default(),
        ]);
    }
    match format {
        Format::Json => output::json(&objects),
        _ => table.print_or("No operators. `fleetctl operator add NAME` makes one."),
    }
}
