//! Making a fleet's folder, and the context that leads to it.

use crate::control::context::{ContextError, Contexts};
use crate::control::error::{ErrorKind, OpResult, Remedy};
use crate::control::identity::accounts::Account;
use crate::control::identity::authority::CA;
use crate::control::identity::init::{self, Layout};
use crate::control::identity::keyring::Keyring;
use crate::control::identity::resolver::Resolver;
use crate::control::identity::server::{self, Addition};
use crate::control::identity::{callout, revocation, scopes};
use crate::control::store::audit::Trail;
use crate::control::store::bucket::Bucket;
use crate::control::store::target::Target;
use crate::net::address::HostPort;
use crate::protocol::names::{ContextName, FleetName};
use crate::sys::text;
use std::path::{Path, PathBuf};

const GATEWAY_PORT: u16 = 8443;

/// What is left out here stays as the folder or the saved context has it.
pub(crate) struct InitRequest {
    pub folder: PathBuf,
    /// The name to save the context under.
    pub name: ContextName,
    pub fleet: Option<FleetName>,
    /// By which devices reach the hub and NATS.
    pub hosts: Vec<String>,
    pub gateway_port: Option<u16>,
    /// The NATS servers to configure.
    pub nodes: Vec<HostPort>,
    /// Otherwise `nodes` are only the default.
    pub are_nodes_given: bool,
    /// Where NATS will have its files.
    pub server_home: PathBuf,
}

pub(crate) struct Initialised {
    /// The files that were missing.
    pub made: Vec<String>,
    /// Empty if the fleet has a NATS of its own.
    pub server_configs: Vec<PathBuf>,
    pub gateway_port: u16,
    /// The server's configs in the folder, each with an addition that it lacks.
    pub outdated: Vec<(PathBuf, &'static Addition)>,
    /// The fleet, if the folder had set it up before.
    pub existing: Option<Target>,
}

/// Makes whichever of the folder's files are missing, and saves the context.
///
/// `own_nats` says how to reach a NATS that the fleet has already, which then gets no config. It is
/// given the saved context's, unless that is one that this folder configures.
pub(crate) fn init(
    contexts: &Contexts,
    request: InitRequest,
    own_nats: impl FnOnce(Option<&Target>) -> anyhow::Result<Option<Target>>,
) -> OpResult<Initialised> {
    let folder = &request.folder;
    let name = &request.name;
    let old = match contexts.load(name) {
        Err(ContextError::Unknown(_)) => None,
        Ok(old) if old.authority.as_ref().is_some_and(|other| other != folder) => {
            let cause = format!("the context {name} belongs to another folder");
            return Err(ErrorKind::Conflict.because(cause).with(Remedy::NameContext));
        }
        old => Some(old.map_err(anyhow::Error::from)?),
    };
    let old_target = old.as_ref().map(|old| &old.target);
    let is_ours = |old: &Target| {
        Keyring::behind(folder, &old.nats.credentials).is_ok_and(|found| found.is_some())
    };
    let own_nats = own_nats(old_target.filter(|old| !is_ours(old)))?;
    let known_fleet = Keyring::open(folder).ok().map(|keyring| keyring.known.fleet);
    let old_port = old.as_ref().and_then(|old| old.gateway.as_ref()).map(|old| old.url.0.port);
    let mut layout = Layout {
        fleet: request
            .fleet
            .or(known_fleet)
            .or(old_target.map(|old| old.fleet.clone()))
            .unwrap_or_default(),
        hosts: request.hosts,
        gateway_port: request.gateway_port.or(old_port).unwrap_or(GATEWAY_PORT),
        nodes: request.nodes,
        server_home: request.server_home,
    };
    layout.keep_nodes(folder, request.are_nodes_given)?;
    let is_again = folder.join(CA).exists();
    let made = init::init(folder, &layout, own_nats.is_some())?;
    let mut context = layout.context(folder)?;
    let mut server_configs = Vec::new();
    match own_nats {
        Some(target) => {
            context.target = Target {
                signing_key: context.target.signing_key,
                fleet: layout.fleet.clone(),
                ..target
            };
        }
        None => {
            server_configs.extend(layout.server_configs().map(|file| layout.server_home.join(file)))
        }
    }
    contexts.save(name, &context).map_err(anyhow::Error::from)?;
    let lacking = |file| {
        let path = folder.join(file);
        let additions =
            text::read(&path).map(|config| server::lacking(&config)).unwrap_or_default();
        additions.into_iter().map(move |addition| (path.clone(), addition))
    };
    Ok(Initialised {
        made,
        server_configs,
        gateway_port: layout.gateway_port,
        outdated: layout.server_configs().flat_map(lacking).collect(),
        existing: is_again.then_some(context.target),
    })
}

/// What a running server lacked.
pub(crate) struct Renewed {
    /// Those that got new rights.
    pub accounts: Vec<Account>,
    /// A stream had a limit that a large fleet outgrows.
    pub had_limit: bool,
    pub warning: Option<String>,
}

/// Brings the running NATS of an existing fleet up to today's settings.
pub(crate) async fn renew(target: &Target, folder: &Path) -> OpResult<Renewed> {
    let bucket = Bucket::open(target).await?;
    // A NATS of the user's own may not allow it, and each change then says so.
    drop(Trail::open(target).await);
    Ok(Renewed {
        accounts: renew_accounts(target, &bucket, folder).await?,
        had_limit: bucket.grow_with_fleet().await,
        warning: bucket.server_warning(),
    })
}

/// Gives NATS' accounts today's rights and every revocation, and names those that lacked a right.
pub(crate) async fn renew_accounts(
    target: &Target,
    bucket: &Bucket,
    folder: &Path,
) -> anyhow::Result<Vec<Account>> {
    let renewed = match Resolver::open(target, folder).await? {
        Some(resolver) => {
            callout::put_account(&resolver, folder).await?;
            resolver.renew_rights().await?
        }
        None => Vec::new(),
    };
    // This comes last, since it also mends a revocation that the change of rights has crossed.
    revocation::spread(target, bucket, folder).await?;
    scopes::spread(bucket, folder).await?;
    Ok(renewed)
}
