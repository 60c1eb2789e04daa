//! `fleetctl controller`.

use crate::cli::flags::connection::{ConnectionFlags, file};
use crate::cli::flags::words::namespace;
use crate::control::context::Context;
use crate::control::deployment::owners::Owner;
use crate::control::provision::bundle::CONTEXT;
use crate::control::store::signer::Signer;
use crate::control::store::target::Target;
use crate::controller::{self, Settings};
use crate::net::http::ListenAddr;
use crate::sys::logging;
use crate::sys::signals::{Signal, Signals};
use anyhow::{Result, bail, ensure};
use std::path::{Path, PathBuf};

const DEFAULT_OWNER: &str = "kubernetes";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Serve only this namespace's FleetDeployments [default: all]
    #[arg(short, long, value_name = "NS", value_parser = namespace)]
    namespace: Option<String>,
    /// Where the Lease is that all copies share [default: --namespace, or else the login's]
    #[arg(long, value_name = "NS", value_parser = namespace)]
    lease_namespace: Option<String>,
    #[command(flatten)]
    shared: SharedArgs,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    debug_addr: Option<ListenAddr>,
    /// How log lines look
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    log_format: logging::Format,
}

/// The flags that `render controller` has too.
#[derive(Debug, clap::Args)]
pub(super) struct SharedArgs {
    /// The controller's login to the fleet: a folder from `fleetctl operator add`
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub dir: Option<PathBuf>,
    /// A resource owns its deployment as NAME/NAMESPACE/RESOURCE. Give each cluster its own
    #[arg(long, value_name = "NAME", default_value = DEFAULT_OWNER)]
    owner: Owner,
    /// Ask this registry over plain HTTP, or without checking its certificate
    #[arg(long, value_name = "HOST[:PORT]")]
    insecure_registry: Vec<String>,
}

impl SharedArgs {
    /// All but the folder.
    pub(super) fn to_flags(&self) -> Vec<String> {
        let owner =
            (self.owner.as_str() != DEFAULT_OWNER).then(|| format!("--owner={}", self.owner));
        let registries =
            self.insecure_registry.iter().map(|host| format!("--insecure-registry={host}"));
        owner.into_iter().chain(registries).collect()
    }
}

/// From `folder` with the flags over it, or else as for any command. Its files are checked now, since
/// the controller would only keep trying them.
pub(super) fn login(flags: &ConnectionFlags, folder: Option<&Path>) -> Result<Target> {
    let target = match folder {
        Some(folder) if !folder.join(CONTEXT).exists() => {
            bail!(
                "{} has no {CONTEXT}; `fleetctl operator add NAME` makes such a folder",
                folder.display()
            )
        }
        Some(folder) => flags.over(Context::read(&folder.join(CONTEXT))?.target)?,
        None => flags.target()?,
    };
    target.nats.credentials.load()?;
    target.nats.tls.load()?;
    target.signing_key.as_deref().map(Signer::read).transpose()?;
    ensure!(
        !target.is_read_only(),
        "these credentials are read-only or scoped, and the controller needs the role admin"
    );
    Ok(target)
}

pub(crate) async fn run(flags: &ConnectionFlags, args: Args) -> Result<()> {
    let settings = Settings {
        target: login(flags, args.shared.dir.as_deref())?,
        namespace: args.namespace,
        lease_namespace: args.lease_namespace,
        owner: args.shared.owner,
        insecure_registries: args.shared.insecure_registry,
        health: args.debug_addr,
    };
    let mut signals = Signals::catch()?;
    logging::init(args.log_format);
    controller::run(settings, async { while signals.next().await != Signal::Stop {} }).await
}
