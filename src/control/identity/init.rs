//! Fills a fleet's folder with whichever of its keys and configs are missing. It replaces none.

use super::accounts::Account;
use super::authority::{self, Authority, CA, Filler, OPERATOR, PUBLIC};
use super::keyring::{ACCOUNTS, Accounts, Keyring, OPERATOR_KEY, issuer_file, read_key};
use super::register::{Holder, LocalRegister, Principal};
use super::server;
use super::signer::{ROOT_KEY, SIGNING_KEY};
use crate::config::tunnel::Access;
use crate::control::context::{self, Context};
use crate::control::store::signer::{ADMIN, Signer};
use crate::control::store::target::Target;
use crate::control::store::value::unix_millis;
use crate::net::address::{HostPort, HttpsUrl};
use crate::net::nats::{Credentials, Endpoint};
use crate::net::tls::TlsFiles;
use crate::protocol::names::FleetName;
use crate::sys::atomic::PRIVATE;
use crate::sys::secret::Secrets;
use crate::tunnel::gateway::Role;
use anyhow::{Error, Result, bail, ensure};
use nkeys::KeyPair;
use std::path::{Path, PathBuf};

/// The folder for keys that day-to-day work doesn't need.
pub const OFFLINE: &str = "offline";
/// How the hub reaches NATS, in the format of a context.
const HUB_CONTEXT: &str = "hub.toml";
pub const SYSTEM_CREDS: &str = "system.creds";
pub const OPERATOR_CREDS: &str = "operator.creds";
const HUB_CREDS: &str = "hub.creds";

/// The fleet that a folder gives the hub a login to, if any.
pub fn hub_target(folder: &Path) -> Result<Option<Target>> {
    let path = std::path::absolute(folder.join(HUB_CONTEXT))?;
    Ok(path.exists().then(|| Context::read(&path)).transpose()?.map(|context| context.target))
}
/// The root's public key, for `[trust] root_keys`.
const ROOT: &str = "root.pub";
const NATS_ROOT: &str = "offline/nats-root.nk";

pub struct Layout {
    pub fleet: FleetName,
    /// The names by which devices reach the servers. The first is the hub's.
    pub hosts: Vec<String>,
    pub gateway_port: u16,
    /// One NATS server, or a cluster's.
    pub nodes: Vec<HostPort>,
    /// Where the servers will have their files.
    pub server_home: PathBuf,
}

impl Layout {
    /// The first operator's context, which uses the NATS that the folder configures.
    pub fn context(&self, folder: &Path) -> Result<Context> {
        let gateway = Access {
            url: HttpsUrl(HostPort { host: self.hosts[0].clone(), port: self.gateway_port }),
            identity: folder.join(OPERATOR),
            ca: Some(folder.join(CA)),
        };
        let target = Target {
            signing_key: Some(folder.join(SIGNING_KEY)),
            ..self.target(folder, OPERATOR_CREDS)?
        };
        Ok(Context { target, gateway: Some(gateway), authority: Some(folder.into()) })
    }

    fn target(&self, folder: &Path, creds: &str) -> Result<Target> {
        let urls =
            self.nodes.iter().map(|node| format!("tls://{node}").parse().map_err(Error::msg));
        let nats = Endpoint {
            urls: urls.collect::<Result<_>>()?,
            credentials: Credentials::Creds(folder.join(creds)),
            tls: TlsFiles { ca: Some(folder.join(CA)), ..TlsFiles::default() },
        };
        Ok(Target { replicas: self.nodes.len() as u8, ..Target::new(nats, self.fleet.clone()) })
    }

    /// Replaces `nodes` with the servers that the folder configures already. With `is_told`, a
    /// difference is an error.
    pub fn keep_nodes(&mut self, folder: &Path, is_told: bool) -> Result<()> {
        if folder.join(ACCOUNTS).exists()
            && let Some(target) = hub_target(folder)?
        {
            let known: Vec<HostPort> = target.nats.urls.iter().map(|url| url.place()).collect();
            ensure!(
                !is_told || known == self.nodes,
                "the folder is set up for NATS at {}; to change that, move {HUB_CONTEXT} and nats-server*.conf away",
                known[0]
            );
            self.nodes = known;
        }
        Ok(())
    }

    pub fn server_configs(&self) -> impl Iterator<Item = String> {
        (0..self.nodes.len()).map(|node| server::file_name(node, self.nodes.len()))
    }
}

/// Gives the names of the files that it made. With `own_nats`, the fleet has a server already, and
/// gets none.
pub fn init(folder: &Path, layout: &Layout, own_nats: bool) -> Result<Vec<String>> {
    if folder.join(ACCOUNTS).exists() {
        let known = Keyring::open(folder)?.known.fleet;
        ensure!(
            known == layout.fleet,
            "{} is the folder of the fleet {known}; pass --fleet {known}, or name another folder",
            folder.display()
        );
    }
    let mut filler = Filler::new(folder)?;
    Authority::init(&mut filler, &layout.hosts)?;
    // The first signing key is made only once: another would carry a list of keys without those
    // added since.
    if !folder.join(ROOT).exists() {
        if !folder.join(SIGNING_KEY).exists() {
            filler.ensure(ROOT_KEY, PRIVATE, || seed(KeyPair::new_operator()))?;
        }
        filler.ensure(SIGNING_KEY, PRIVATE, || {
            Signer::first(&layout.fleet, &read_key(&folder.join(ROOT_KEY))?)?.file()
        })?;
        filler.ensure(ROOT, PUBLIC, || {
            Signer::read(&folder.join(SIGNING_KEY)).map(|own| format!("{}\n", own.root))
        })?;
    } else if !folder.join(SIGNING_KEY).exists() {
        let path = folder.join(SIGNING_KEY);
        bail!(
            "{0} is missing; put it back, or make another with `fleetctl key add {ADMIN} --out {0}`",
            path.display()
        );
    }
    if !own_nats {
        nats(&mut filler, layout)?;
    }
    Ok(filler.made)
}

fn seed(key: KeyPair) -> Result<String> {
    Ok(key.seed()? + "\n")
}

fn nats(filler: &mut Filler<'_>, layout: &Layout) -> Result<()> {
    let folder = filler.folder;
    let key = |name: &str| read_key(&folder.join(name));
    if !folder.join(ACCOUNTS).exists() {
        for name in [NATS_ROOT, OPERATOR_KEY] {
            filler.ensure(name, PRIVATE, || seed(KeyPair::new_operator()))?;
        }
        for account in Account::ALL {
            filler.ensure(&issuer_file(account), PRIVATE, || seed(KeyPair::new_account()))?;
        }
        filler.ensure(ACCOUNTS, PUBLIC, || {
            let accounts =
                Accounts::new(&layout.fleet, &key(NATS_ROOT)?, &key(OPERATOR_KEY)?, |account| {
                    key(&issuer_file(account))
                })?;
            Ok::<_, Error>(serde_json::to_string_pretty(&accounts)? + "\n")
        })?;
    }
    let keyring = Keyring::open(folder)?;
    filler.ensure(SYSTEM_CREDS, PRIVATE, || {
        keyring.creds(Account::System, "revoker").map(|(_, creds)| creds)
    })?;
    for (file, name) in [(OPERATOR_CREDS, ADMIN), (HUB_CREDS, "hub")] {
        filler.ensure(file, PRIVATE, || {
            let (user, creds) = keyring.creds(Account::Control, name)?;
            let principal =
                Principal { role: Role::Operator, name: name.parse().map_err(Error::msg)? };
            LocalRegister::at(folder)
                .note(&principal, Holder::new(unix_millis()).with_login(Account::Control, user))?;
            Ok::<_, Error>(creds)
        })?;
    }
    filler.ensure(HUB_CONTEXT, PUBLIC, || {
        let hub = Context {
            target: layout.target(Path::new(""), HUB_CREDS)?,
            gateway: None,
            authority: None,
        };
        Ok::<_, Error>(context::render(&hub, Secrets::Included))
    })?;
    // A device that comes through the hub expects the hub's name.
    let mut hosts: Vec<String> =
        layout.hosts.iter().chain(layout.nodes.iter().map(|node| &node.host)).cloned().collect();
    hosts.sort();
    hosts.dedup();
    filler.ensure(server::IDENTITY, PRIVATE, || {
        Authority::open(folder)?.issue_server("fleet nats", &hosts)
    })?;
    authority::check_hosts(&folder.join(server::IDENTITY), &hosts)?;
    if layout.nodes.len() > 1 {
        filler.ensure(server::CLUSTER_IDENTITY, PRIVATE, || {
            authority::self_signed("fleet nats cluster", &hosts)
        })?;
    }
    for (node, name) in layout.server_configs().enumerate() {
        filler.ensure(&name, PUBLIC, || {
            server::config(&keyring, &layout.nodes, node, &layout.server_home)
        })?;
    }
    Ok(())
}
