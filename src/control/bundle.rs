//! The folder of files that makes a machine one device of a fleet. It works from any place.

use super::authority::{Authority, AuthorityError, CA, PUBLIC, at};
use super::context::Context;
use crate::config::document::{Problem, Problems, read_source};
use crate::config::{Config, Source, TomlWriter};
use crate::net::address::HostPort;
use crate::net::nats::NatsUrl;
use crate::protocol::labels::Labels;
use crate::protocol::names::{DeviceId, PortName};
use crate::protocol::permission::Permission;
use crate::sys::atomic::{self, PRIVATE};
use crate::sys::secret::Secrets;
use crate::tunnel::gateway::Role;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub const IDENTITY: &str = "identity.pem";
pub const CONFIG: &str = "config.toml";
const NATS_CA: &str = "nats-ca.pem";

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error(transparent)]
    Authority(#[from] AuthorityError),
    #[error(transparent)]
    Config(#[from] Problems),
    #[error("{} exists; keys are never overwritten, so name an empty folder", .0.display())]
    Taken(PathBuf),
    #[error("--target needs a tunnel, which needs a device id and a context from `fleetctl init`")]
    NoTunnel,
}

/// What the operator says of a device.
#[derive(Debug, Default)]
pub struct Wishes {
    /// In place of the context's, if there are any.
    pub nats_urls: Vec<NatsUrl>,
    pub labels: Labels,
    pub allow: Vec<Permission>,
    pub targets: BTreeMap<PortName, HostPort>,
    /// Copied into `config.d`.
    pub fragments: Vec<PathBuf>,
}

pub struct File {
    /// From the config's folder.
    pub name: String,
    pub content: String,
    pub mode: u32,
}

impl File {
    pub fn private(name: &str, content: String) -> Self {
        Self { name: name.into(), content, mode: PRIVATE }
    }

    fn public(name: &str, content: String) -> Self {
        Self { name: name.into(), content, mode: PUBLIC }
    }
}

impl Wishes {
    pub fn fragment_files(&self) -> Result<Vec<File>, Problems> {
        let copies = (1..).zip(&self.fragments).map(|(number, path)| {
            let stem = path.file_stem().unwrap_or_default().display();
            Ok(File::private(&format!("config.d/{number:02}-{stem}.toml"), read_source(path)?))
        });
        copies.collect()
    }

    pub fn urls_with_logins(&self) -> Vec<String> {
        self.nats_urls.iter().map(|url| url.with_login(Secrets::Included)).collect()
    }
}

pub struct Bundle {
    /// The config comes last: a folder that has it has the rest.
    pub files: Vec<File>,
    /// As the device will read it, but for its paths.
    pub config: Config,
}

impl Bundle {
    /// Fails if the config would not be valid. Without an id it has no identity, and serves many
    /// devices. It never holds the operator's login.
    pub fn new(
        context: &Context,
        id: Option<&DeviceId>,
        wishes: &Wishes,
    ) -> Result<Self, BundleError> {
        let (mut files, mut out) = (wishes.fragment_files()?, TomlWriter::new(Secrets::Hidden));
        out.section("agent");
        id.iter().for_each(|id| out.text("device_id", id));
        out.text("fleet", &context.target.fleet);
        out.list("allow", &wishes.allow);
        out.section("nats");
        match wishes.nats_urls.is_empty() {
            true => out.list("urls", &context.target.nats.urls),
            false => out.list("urls", wishes.urls_with_logins()),
        }
        if let Some(path) = &context.target.nats.tls.ca {
            files.push(File::public(NATS_CA, certificates_of(path)?));
            out.section("nats.tls");
            out.text("ca", NATS_CA);
        }
        if let (Some(id), Some(gateway), Some(folder)) = (id, &context.gateway, &context.authority)
        {
            let authority = Authority::open(folder)?;
            files.push(File::private(IDENTITY, authority.issue(Role::Device, id)?));
            files.push(File::public(CA, authority.certificate));
            out.section("tunnel");
            out.text("url", &gateway.url);
            out.text("identity", IDENTITY);
            out.section("tunnel.targets");
            wishes.targets.iter().for_each(|(name, place)| out.text(name.as_str(), place));
        } else if !wishes.targets.is_empty() {
            return Err(BundleError::NoTunnel);
        }
        out.section("labels");
        wishes.labels.iter().for_each(|(key, value)| out.text(key, value));
        files.push(File::private(CONFIG, out.finish()));
        Ok(Self { config: try_out(&files, id.is_some(), wishes)?, files })
    }

    pub fn write(&self, folder: &Path) -> Result<(), BundleError> {
        let mut own = [IDENTITY, CONFIG].into_iter().map(|name| folder.join(name));
        match own.find(|path| path.exists()) {
            Some(taken) => Err(BundleError::Taken(taken)),
            None => Ok(put(&self.files, folder)?),
        }
    }
}

/// Without any key that shares their file.
fn certificates_of(path: &Path) -> Result<String, AuthorityError> {
    let certificates = crate::net::pem::Pem::read(path)?.certificates()?;
    let blocks: Vec<_> =
        certificates.iter().map(|one| pem::Pem::new("CERTIFICATE", one.to_vec())).collect();
    Ok(pem::encode_many_config(
        &blocks,
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    ))
}

fn put(files: &[File], folder: &Path) -> Result<(), AuthorityError> {
    files.iter().try_for_each(|File { name, content, mode }| {
        let path = folder.join(name);
        let made = atomic::private_folder(folder)
            .and_then(|()| atomic::private_folder(path.parent().unwrap_or(folder)));
        made.and_then(|()| atomic::write(&path, content.as_bytes(), *mode)).map_err(at(&path))
    })
}

/// Reads the files as an agent would, and names a fragment's mistakes by the original.
fn try_out(files: &[File], has_id: bool, wishes: &Wishes) -> Result<Config, BundleError> {
    let trial = tempfile::tempdir().map_err(at(&std::env::temp_dir()))?;
    put(files, trial.path())?;
    if !has_id {
        // This machine may have no hardware to make one from.
        put(&[File::private("config.d/0.toml", "agent.device_id = 'any'".into())], trial.path())?;
    }
    let original = |mut problem: Problem| {
        let mut copies = files.iter().zip(&wishes.fragments);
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
