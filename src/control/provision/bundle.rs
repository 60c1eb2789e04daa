//! The folder of files that makes a machine one device of a fleet. It works from any place.

use crate::config::document::{Problem, Problems, read_source};
use crate::config::enroll::Enroll;
use crate::config::{Config, Source, TomlWriter};
use crate::control::context::Context;
use crate::control::identity::accounts::Account;
use crate::control::identity::authority::{
    Authority, AuthorityError, CA, CertificateSubject, OPERATOR, PUBLIC, at,
};
use crate::control::identity::keyring::Keyring;
use crate::control::identity::register::{Holder, Principal};
use crate::control::identity::revocation::Revoked;
use crate::control::store::signer::Signer;
use crate::net::address::HostPort;
use crate::net::nats::NatsUrl;
use crate::net::pem::{self, Pem};
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeviceId, PortName};
use crate::protocol::permission::Permission;
use crate::sys::atomic::{self, PRIVATE};
use crate::sys::secret::Secrets;
use crate::tunnel::gateway::Role;
use anyhow::{Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub use crate::config::enroll::{CREDS, IDENTITY};

/// The context's file in an operator's bundle.
pub const CONTEXT: &str = "context.toml";
pub const CONFIG: &str = "config.toml";
const NATS_CA: &str = "nats-ca.pem";

const NO_TUNNEL: &str = "--target needs a tunnel, which needs a context from `fleetctl init`, and a device id or a join token";

/// The settings that the operator gives a new device.
#[derive(Debug, Default)]
pub struct DeviceOptions {
    /// How the device reaches NATS. If there are none, it gets the context's.
    pub nats_urls: Vec<NatsUrl>,
    pub labels: Labels,
    pub allow: Vec<Permission>,
    pub targets: BTreeMap<PortName, HostPort>,
    /// Copied into `config.d`.
    pub fragments: Vec<PathBuf>,
}

pub struct File {
    /// Its path, from the config's folder.
    pub name: String,
    pub content: String,
    pub mode: u32,
}

impl File {
    pub fn private(name: &str, content: String) -> Self {
        Self { name: name.into(), content, mode: PRIVATE }
    }

    pub fn public(name: &str, content: String) -> Self {
        Self { name: name.into(), content, mode: PUBLIC }
    }
}

impl DeviceOptions {
    pub fn fragment_files(&self) -> Result<Vec<File>> {
        let mut stems = BTreeSet::new();
        let copies = (1..).zip(&self.fragments).map(|(number, path)| {
            let stem = path.file_stem().unwrap_or_default().display().to_string();
            // A later `install` finds a fragment again by its name.
            ensure!(stems.insert(stem.clone()), "two fragments are named {stem}; rename one");
            Ok(File::private(
                &format!("config.d/{number:02}-{stem}.toml"),
                read_source(path).map_err(Problems::from)?,
            ))
        });
        copies.collect()
    }

    pub fn urls_with_logins(&self) -> Vec<String> {
        self.nats_urls.iter().map(|url| url.with_login(Secrets::Included)).collect()
    }
}

/// How a bundle's device gets its identity.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// With the bundle, where the context has an authority.
    Issued(&'a DeviceId),
    /// By enrolling. Without an id, the bundle serves many devices.
    Enrolled(&'a Enroll, Option<&'a DeviceId>),
    /// It has none, so the bundle serves many devices.
    Shared,
}

pub struct Bundle {
    /// The config comes last: a folder that has it has the rest.
    pub files: Vec<File>,
    /// As the device will read it, but for its paths.
    pub config: Config,
    /// To be registered before the bundle is handed out.
    pub holder: Option<Holder>,
}

impl Bundle {
    /// Fails if the config would not be valid. It never holds the operator's login.
    pub fn new(
        context: &Context,
        origin: Origin<'_>,
        options: &DeviceOptions,
        revoked: &Revoked,
    ) -> Result<Self> {
        let mut files = options.fragment_files()?;
        let mut out = TomlWriter::new(Secrets::Included);
        let id = match origin {
            Origin::Issued(id) => Some(id),
            Origin::Enrolled(_, id) => id,
            Origin::Shared => None,
        };
        out.section("agent");
        if let Some(id) = id {
            out.text("device_id", id);
        }
        out.text("fleet", &context.target.fleet);
        out.list("allow", &options.allow);
        let mut holder = None;
        if let Origin::Enrolled(enroll, _) = origin {
            enroll.write(&mut out);
            if !options.nats_urls.is_empty() {
                out.section("nats");
                out.list("urls", options.urls_with_logins());
            }
        } else {
            connection(context, options, &mut files, &mut out)?;
            if let (Some(id), Some(gateway), Some(folder)) =
                (id, &context.gateway, &context.authority)
            {
                let authority = Authority::open(folder)?;
                let generation = revoked.next_generation(&Principal::device(id));
                let new = holder.insert(Holder::new(generation));
                if let Some(keyring) = Keyring::behind(folder, &context.target.nats.credentials)? {
                    let (user, creds) = keyring.creds(Account::Devices, id.as_str())?;
                    new.login = Some((Account::Devices, user));
                    files.push(File::private(CREDS, creds));
                    out.section("credentials");
                    out.text("creds_file", CREDS);
                }
                files.push(File::private(
                    IDENTITY,
                    authority.issue(&CertificateSubject {
                        role: Role::Device,
                        name: id.as_str(),
                        generation,
                    })?,
                ));
                files.retain(|file| file.name != CA);
                files.push(File::public(CA, authority.certificate));
                out.section("tunnel");
                out.text("url", &gateway.url);
                out.text("identity", IDENTITY);
            }
        }
        if holder.is_some() || matches!(origin, Origin::Enrolled(..)) {
            out.section("tunnel.targets");
            options.targets.iter().for_each(|(name, place)| out.text(name.as_str(), place));
        } else if !options.targets.is_empty() {
            bail!(NO_TUNNEL);
        }
        out.section("labels");
        options.labels.iter().for_each(|(key, value)| out.text(key, value));
        files.push(File::private(CONFIG, out.finish()));
        Ok(Self { config: try_out(&files, id.is_some(), options)?, files, holder })
    }
}

fn connection(
    context: &Context,
    options: &DeviceOptions,
    files: &mut Vec<File>,
    out: &mut TomlWriter,
) -> Result<()> {
    out.section("nats");
    match options.nats_urls.is_empty() {
        true => out.list("urls", &context.target.nats.urls),
        false => out.list("urls", options.urls_with_logins()),
    }
    if let Some(path) = &context.target.nats.tls.ca {
        let is_the_fleets =
            context.authority.as_ref().is_some_and(|folder| folder.join(CA) == *path);
        let name = if is_the_fleets { CA } else { NATS_CA };
        files.push(File::public(name, certificates_of(path)?));
        out.section("nats.tls");
        out.text("ca", name);
    }
    if let Some(path) = &context.target.signing_key {
        out.section("trust");
        out.list("root_keys", [Signer::read(path)?.root]);
    }
    Ok(())
}

/// The certificates in a PEM file, without any key that it also holds.
pub fn certificates_of(path: &Path) -> Result<String> {
    Ok(Pem::read(path)?.certificates()?.iter().map(|one| pem::block("CERTIFICATE", one)).collect())
}

/// Fails if `folder` has a bundle's files already.
pub fn check_vacant(folder: &Path) -> Result<()> {
    match [IDENTITY, CREDS, CONFIG, OPERATOR, CONTEXT]
        .into_iter()
        .map(|name| folder.join(name))
        .find(|path| path.exists())
    {
        Some(taken) => {
            bail!("{} exists; keys are never overwritten, so name an empty folder", taken.display())
        }
        None => Ok(()),
    }
}

pub fn put(files: &[File], folder: &Path) -> Result<(), AuthorityError> {
    files.iter().try_for_each(|File { name, content, mode }| {
        let path = folder.join(name);
        let made = atomic::private_folder(folder)
            .and_then(|()| atomic::private_folder(path.parent().unwrap_or(folder)));
        made.and_then(|()| atomic::write(&path, content.as_bytes(), *mode)).map_err(at(&path))
    })
}

/// Reads the files as an agent would, and names a fragment's mistakes by the original.
fn try_out(files: &[File], has_id: bool, options: &DeviceOptions) -> Result<Config> {
    let trial = tempfile::tempdir().map_err(at(&std::env::temp_dir()))?;
    put(files, trial.path())?;
    if !has_id {
        // This machine may have no hardware to make one from.
        put(&[File::private("config.d/0.toml", "agent.device_id = 'any'".into())], trial.path())?;
    }
    let original = |mut problem: Problem| {
        let mut copies = files.iter().zip(&options.fragments);
        if let Some((_, fragment)) =
            copies.find(|(copy, _)| problem.place.file.ends_with(&copy.name))
        {
            problem.place.file = fragment.as_path().into();
        }
        problem
    };
    let loaded = Source::new(&trial.path().join(CONFIG)).load();
    Ok(loaded
        .map_err(|Problems(problems)| Problems(problems.into_iter().map(original).collect()))?)
}
