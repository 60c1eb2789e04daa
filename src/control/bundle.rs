//! The folder of files that makes a machine one device of a fleet. It works from any place.

use super::Target;
use super::authority::{Authority, AuthorityError, CA, PUBLIC, at};
use crate::config::document::{Problem, Problems, read_source};
use crate::config::{Source, TomlWriter};
use crate::net::address::{HostPort, HttpsUrl};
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

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error(transparent)]
    Authority(#[from] AuthorityError),
    #[error(transparent)]
    Config(#[from] Problems),
    #[error("{} exists; keys are never overwritten, so name an empty folder", .0.display())]
    Taken(PathBuf),
}

pub struct Bundle<'a> {
    pub id: DeviceId,
    pub fleet: &'a Target,
    pub gateway: &'a HttpsUrl,
    pub labels: Labels,
    pub allow: Vec<Permission>,
    pub targets: BTreeMap<PortName, HostPort>,
    /// Copied into `config.d`.
    pub fragments: Vec<PathBuf>,
}

impl Bundle<'_> {
    /// Writes it all, or nothing if the config would not be valid.
    pub fn write(&self, authority: &Authority, folder: &Path) -> Result<(), BundleError> {
        let mut files = vec![
            (PathBuf::from(CA), authority.certificate.clone(), PUBLIC),
            (CONFIG.into(), self.config(), PRIVATE),
        ];
        for (index, fragment) in self.fragments.iter().enumerate() {
            let name = format!(
                "config.d/{:02}-{}.toml",
                index + 1,
                fragment.file_stem().unwrap_or_default().display()
            );
            files.push((name.into(), read_source(fragment).map_err(Problems::from)?, PRIVATE));
        }
        files.push((IDENTITY.into(), authority.issue(Role::Device, &self.id)?, PRIVATE));
        if let Some(taken) =
            [IDENTITY, CONFIG].map(|name| folder.join(name)).into_iter().find(|path| path.exists())
        {
            return Err(BundleError::Taken(taken));
        }
        let put = |folder: &Path| {
            files.iter().try_for_each(|(name, content, mode)| {
                let path = folder.join(name);
                let made = atomic::private_folder(folder)
                    .and_then(|()| atomic::private_folder(path.parent().unwrap_or(folder)));
                made.and_then(|()| atomic::write(&path, content.as_bytes(), *mode))
                    .map_err(at(&path))
            })
        };
        let trial = tempfile::tempdir().map_err(at(&std::env::temp_dir()))?;
        put(trial.path())?;
        Source::new(&trial.path().join(CONFIG)).load().map_err(|Problems(problems)| {
            let original = |mut problem: Problem| {
                let mut copies = files[2..].iter().zip(&self.fragments);
                if let Some((_, fragment)) =
                    copies.find(|((name, ..), _)| problem.place.file.ends_with(name))
                {
                    problem.place.file = fragment.as_path().into();
                }
                problem
            };
            Problems(problems.into_iter().map(original).collect())
        })?;
        Ok(put(folder)?)
    }

    /// Without the operator's login, which is not the device's to have.
    fn config(&self) -> String {
        let mut out = TomlWriter::new(Secrets::Hidden);
        out.section("agent");
        out.text("device_id", &self.id);
        out.text("fleet", &self.fleet.fleet);
        out.list("allow", &self.allow);
        out.section("nats");
        out.list("urls", &self.fleet.nats.urls);
        out.section("tunnel");
        out.text("url", self.gateway);
        out.text("identity", IDENTITY);
        out.section("tunnel.targets");
        self.targets.iter().for_each(|(name, place)| out.text(name.as_str(), place));
        out.section("labels");
        self.labels.iter().for_each(|(key, value)| out.text(key, value));
        out.finish()
    }
}
