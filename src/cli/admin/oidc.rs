//! `fleetctl oidc`.

use crate::cli::flags::connection::{ConnectionFlags, file};
use crate::cli::ui::output::{self, Format};
use crate::control::identity::access_token::Rules;
use crate::control::ops::access::oidc::{self, Enabled};
use crate::protocol::names::DeviceId;
use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser as Filled;
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Let devices log in with a provider's tokens. It needs nats-server 2.10 or later
    Enable(EnableArgs),
    /// Show what the hub expects of a token
    Show {
        #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = output::no_listing())]
        output: Format,
    },
    /// Let a device that was revoked log in by OIDC again
    Readmit { id: DeviceId },
    /// Take no more tokens. Devices that are connected stay until theirs end
    Disable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Kind {
    /// Zitadel, with service users named device-ID that have the project's role `device`
    #[value(alias = "zitadel")]
    ZitadelJwt,
    /// Any other provider
    Oidc,
}

#[derive(Debug, clap::Args)]
pub struct EnableArgs {
    /// The `type` under [credentials] in the devices' configs
    #[arg(long = "type", value_name = "TYPE")]
    kind: Kind,
    /// The provider's URL
    #[arg(long, value_name = "URL")]
    issuer: String,
    /// What a token's `aud` must have. For Zitadel, the project's id
    #[arg(long, value_parser = Filled::new())]
    audience: String,
    /// The claim that has the device's id
    #[arg(long, value_name = "CLAIM", default_value = "client_id", value_parser = Filled::new())]
    id_claim: String,
    /// What comes before the id in that claim [default: device- for Zitadel, and else nothing]
    #[arg(long, value_name = "TEXT")]
    id_prefix: Option<String>,
    /// The claim that has the roles, or a path to it such as realm_access.roles [default: the project's for Zitadel, and else roles]
    #[arg(long, value_name = "CLAIM", value_parser = Filled::new())]
    role_claim: Option<String>,
    /// The role that a token must have
    #[arg(long, default_value = "device", value_parser = Filled::new())]
    role: String,
    /// The authority that has certified the provider, unless that is a public one
    #[arg(long, value_name = "FILE", value_parser = file())]
    issuer_ca: Option<PathBuf>,
}

impl EnableArgs {
    fn rules(&self) -> Result<Rules> {
        let is_zitadel = self.kind == Kind::ZitadelJwt;
        // Zitadel puts any audience into a token that is asked for, so only that claim ties it to the project.
        ensure!(
            !is_zitadel || self.role_claim.is_none(),
            "--role-claim is for --type oidc; Zitadel's follows from --audience"
        );
        let (prefix, roles) = match is_zitadel {
            true => ("device-", format!("urn:zitadel:iam:org:project:{}:roles", self.audience)),
            false => ("", "roles".into()),
        };
        Ok(Rules {
            issuer: self.issuer.clone(),
            audience: self.audience.clone(),
            id_claim: self.id_claim.clone(),
            id_prefix: self.id_prefix.clone().unwrap_or(prefix.into()),
            role_claim: self.role_claim.clone().unwrap_or(roles),
            role: self.role.clone(),
        })
    }
}

fn restart_advice(configs: &[PathBuf]) -> Result<()> {
    configs.iter().try_for_each(|path| {
        output::print(format_args!("Restart NATS with {}, which has changed.", path.display()))
    })
}

fn report(Enabled { version, sentinel, configs, root }: Enabled) -> Result<()> {
    output::print(
        "Devices can log in by OIDC while a hub is up. One that runs from this folder follows by itself.",
    )?;
    restart_advice(&configs)?;
    if let Some(path) = sentinel {
        output::print(format_args!(
            "nats-server {version} has no default sentinel, so give each device {} as sentinel_file under [credentials].",
            path.display()
        ))?;
    }
    root.map_or(Ok(()), |root| {
        output::print(format_args!(
            "Such a device checks signatures, and obeys scoped operators, only with this in its config:\n\n  [trust]\n  root_keys = [\"{root}\"]"
        ))
    })
}

pub(crate) async fn run(flags: &ConnectionFlags, command: Command) -> Result<()> {
    let context = &flags.context()?;
    match command {
        Command::Enable(args) => {
            report(oidc::enable(context, args.rules()?, args.issuer_ca).await?)
        }
        Command::Disable => {
            let configs = oidc::disable(context).await?;
            output::print("No device can log in by OIDC any more.")?;
            restart_advice(&configs)
        }
        Command::Readmit { id } => {
            oidc::readmit(context, &id).await?;
            output::print(format_args!(
                "device {id} may log in by OIDC, with any key that the provider takes for it"
            ))
        }
        Command::Show { output } => match oidc::rules(context).await? {
            rules if output == Format::Json => output::json(&rules),
            None => output::print("Logging in by OIDC is off. `fleetctl oidc enable` turns it on."),
            Some(Rules { issuer, audience, id_claim, id_prefix, role_claim, role }) => {
                output::print(format_args!(
                    "Issuer:    {issuer}\nAudience:  {audience}\nId:        {id_prefix}ID in {id_claim}\nRole:      {role} in {role_claim}"
                ))
            }
        },
    }
}
