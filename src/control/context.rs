//! Saved ways to reach a fleet: one private file each, in the agent's own `[nats]` and
//! `[credentials]` format, and a file `current` that names the default.

use super::store::target::Target;
use crate::config::document::{Problems, Reader, read_toml};
use crate::config::tunnel::{self, Access};
use crate::config::{TomlWriter, endpoint};
use crate::protocol::names::ContextName;
use crate::sys::secret::Secrets;
use crate::sys::{atomic, text};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// The environment variable that names another folder for contexts.
pub const HOME_VARIABLE: &str = "FLEETCTL_HOME";

#[derive(Debug, thiserror::Error)]
pub enum ContextError {
    #[error("there is no context \"{0}\"; `fleetctl context list` shows the saved ones")]
    Unknown(ContextName),
    #[error("there is nowhere to save contexts; set HOME or {HOME_VARIABLE}")]
    NoHome,
    #[error(transparent)]
    Invalid(#[from] Problems),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> ContextError {
    |cause| ContextError::File { path: path.to_owned(), cause }
}

/// All that is saved under one name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Context {
    pub target: Target,
    pub gateway: Option<Access>,
    /// The folder that `fleetctl init` made.
    pub authority: Option<PathBuf>,
}

impl Context {
    /// Relative paths start at the file's folder.
    pub fn read(path: &Path) -> Result<Self, Problems> {
        let document = read_toml(path)?;
        let reader = Reader::new(path.parent().unwrap_or(path));
        let root = reader.root(&document).map();
        let sections = [&endpoint::KEYS[..], &[("tunnel", tunnel::ACCESS_KEYS)]].concat();
        root.refuse_unknown_in(
            &["fleet", "authority", "signing_key", "replicas", "nats", "credentials", "tunnel"],
            &sections,
        );
        let gateway = root.get("tunnel").and_then(|field| Access::read(&field.map()));
        let [authority, signing_key] =
            ["authority", "signing_key"].map(|key| root.get(key).and_then(|field| field.path()));
        let fleet = root.get("fleet").and_then(|field| field.parse()).unwrap_or_default();
        let replicas = root.get("replicas").and_then(|field| field.number()).unwrap_or(1);
        reader.finish(endpoint::read(&root, false).map(|nats| Self {
            target: Target { nats, fleet, signing_key, replicas },
            gateway,
            authority,
        }))
    }
}

pub struct Contexts {
    folder: PathBuf,
}

impl Contexts {
    pub fn at(home: &Path) -> Self {
        Self { folder: home.join("contexts") }
    }

    /// In the user's config folder.
    pub fn locate() -> Result<Self, ContextError> {
        let variable =
            |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let config =
            || variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
        let home = variable(HOME_VARIABLE).or_else(|| Some(config()?.join("fleetctl")));
        home.map(|home| Self::at(&home)).ok_or(ContextError::NoHome)
    }

    fn path(&self, name: &ContextName) -> PathBuf {
        self.folder.join(format!("{name}.toml"))
    }

    fn existing(&self, name: &ContextName) -> Result<PathBuf, ContextError> {
        Some(self.path(name))
            .filter(|path| path.exists())
            .ok_or(ContextError::Unknown(name.clone()))
    }

    pub fn names(&self) -> Result<Vec<ContextName>, ContextError> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(at(&self.folder))?,
        };
        let mut names: Vec<ContextName> = entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".toml")?.parse().ok())
            .collect();
        names.sort();
        Ok(names)
    }

    pub fn current(&self) -> Result<Option<ContextName>, ContextError> {
        let path = self.folder.join("current");
        match text::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .and_then(|name| name.trim().parse().map_err(io::Error::other))
                .map(Some)
                .map_err(at(&path)),
        }
    }

    pub fn select(&self, name: &ContextName) -> Result<(), ContextError> {
        self.existing(name)?;
        let path = self.folder.join("current");
        atomic::write(&path, format!("{name}\n").as_bytes(), atomic::PRIVATE).map_err(at(&path))
    }

    pub fn load(&self, name: &ContextName) -> Result<Context, ContextError> {
        Ok(Context::read(&self.existing(name)?)?)
    }

    /// Saves `context`, and makes it the current one.
    pub fn save(&self, name: &ContextName, context: &Context) -> Result<(), ContextError> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
            .map_err(at(&self.folder))?;
        let path = self.path(name);
        let content = render(context, Secrets::Included);
        atomic::write(&path, content.as_bytes(), atomic::PRIVATE).map_err(at(&path))?;
        self.select(name)
    }

    pub fn delete(&self, name: &ContextName) -> Result<(), ContextError> {
        let path = self.existing(name)?;
        if self.current()?.as_ref() == Some(name) {
            let current = self.folder.join("current");
            fs::remove_file(&current).map_err(at(&current))?;
        }
        fs::remove_file(&path).map_err(at(&path))
    }
}

pub fn render(Context { target, gateway, authority }: &Context, secrets: Secrets) -> String {
    let mut out = TomlWriter::new(secrets);
    out.text("fleet", &target.fleet);
    if let Some(folder) = authority {
        out.path("authority", folder);
    }
    if let Some(file) = &target.signing_key {
        out.path("signing_key", file);
    }
    if target.replicas != 1 {
        out.number("replicas", target.replicas);
    }
    endpoint::write(&mut out, &target.nats);
    if let Some(access) = gateway {
        access.write(&mut out);
    }
    out.finish()
}
