//! Puts the agent on a host over SSH. Each step leaves alone what is right already, so a run that
//! broke off can simply be made again.

mod amend;
mod ssh;

pub use ssh::Ssh;

use super::bundle::{Bundle, CONFIG, DeviceOptions, File};
use super::package::{Format, Package, Packages};
use crate::protocol::names::DeviceId;
use crate::sys::text;
use anyhow::{Context, Error, Result, bail};
use semver::Version;
use ssh::Lost;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const COMEBACK: Duration = Duration::from_mins(2);

/// The `KEY=VALUE` lines that a step printed.
struct Answers(BTreeMap<String, String>);

impl Answers {
    fn parse(printed: &[u8]) -> Self {
        let printed = text::decode(printed);
        let pairs = printed.lines().filter_map(|line| line.split_once('='));
        Self(
            pairs
                .filter(|(_, value)| !value.is_empty())
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }

    fn version(&self) -> Option<Version> {
        self.get("version")?.replace('~', "-").parse().ok()
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

pub struct Host {
    ssh: Ssh,
    facts: Answers,
}

pub struct Configured {
    pub id: DeviceId,
    pub changed: bool,
    pub started: bool,
    /// The folder that has a copy of the files from before.
    pub kept: Option<String>,
}

impl Host {
    pub async fn survey(ssh: Ssh) -> Result<Self> {
        let facts = Answers::parse(&ssh.step("survey", &[]).await?);
        if facts.get("systemd").is_none() {
            bail!(
                "{} doesn't run systemd; copy the binary and a bundle from `fleetctl device add` by hand",
                ssh.destination
            );
        }
        Ok(Self { ssh, facts })
    }

    pub fn is_configured(&self) -> bool {
        self.facts.get("configured").is_some()
    }

    /// The version of the agent that it had when it was surveyed.
    pub fn version(&self) -> Option<Version> {
        self.facts.version()
    }

    /// Whether someone has turned its service off, as for a rootless agent.
    pub fn is_turned_off(&self) -> bool {
        self.version().is_some() && matches!(self.facts.get("unit"), Some("disabled" | "masked"))
    }

    /// The kinds of package that suit it, the best first. It keeps its format, since a tarball's
    /// files would hide a .deb's.
    fn kinds(&self) -> Vec<(Format, &str)> {
        let is_32_bit = self.facts.get("bits") == Some("32");
        let tarballs = crate::protocol::upgrade::arches(
            self.facts.get("machine").unwrap_or_default(),
            is_32_bit,
        );
        let deb = self.facts.get("dpkg").filter(|_| self.facts.get("format") != Some("tarball"));
        let tarballs = tarballs.iter().filter(|_| self.facts.get("format") != Some("deb"));
        deb.map(|arch| (Format::Deb, arch))
            .into_iter()
            .chain(tarballs.map(|arch| (Format::Tarball, *arch)))
            .collect()
    }

    pub fn pick<'a>(&self, packages: &'a Packages) -> Result<&'a Package> {
        let kinds = self.kinds();
        if let Some(package) = packages.best(&kinds) {
            return Ok(package);
        }
        let names = kinds.iter().map(|(format, arch)| match format {
            Format::Deb => format!("fleet-agent_VERSION_{arch}.deb"),
            Format::Tarball => format!("fleet-agent_VERSION_{arch}.tar.gz"),
        });
        let host = &self.ssh.destination;
        let names = names.collect::<Vec<_>>().join(" or ");
        match names.is_empty() {
            true => bail!(
                "there are no builds for {host}, which is {}",
                self.facts.get("machine").unwrap_or("unknown")
            ),
            false => bail!("{host} needs {names}; pass --package with that file, or its folder"),
        }
    }

    pub async fn install(&self, package: &Package) -> Result<()> {
        let step = if package.format == Format::Deb { "deb" } else { "tarball" };
        match self.ssh.step(step, &[("package", &package.read()?)]).await {
            Err(error) if error.is::<Lost>() => {
                let has_it = |printed: &[u8]| {
                    Answers::parse(printed).version().as_ref() == Some(&package.version)
                };
                self.once_back("survey", &[], has_it).await.map(drop).context(error)
            }
            outcome => outcome.map(drop),
        }
    }

    /// Restarting the agent ends a connection that runs through its tunnel. This tries a step that is
    /// safe to repeat until it gives what is `wanted`.
    async fn once_back(
        &self,
        step: &'static str,
        files: &[(&str, &[u8])],
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<u8>> {
        let deadline = Instant::now() + COMEBACK;
        loop {
            sleep(Duration::from_secs(2)).await;
            match self.ssh.step(step, files).await {
                Ok(printed) if wanted(&printed) => return Ok(printed),
                Err(error) if !error.is::<Lost>() => return Err(error),
                _ if Instant::now() > deadline => {
                    bail!("it did not come back with that done; run this again")
                }
                _ => {}
            }
        }
    }

    /// The id that its agent goes by.
    pub async fn configured_id(&self) -> Result<DeviceId> {
        self.id("configured-id").await
    }

    /// The id that its agent would make for itself.
    pub async fn hardware_id(&self) -> Result<DeviceId> {
        self.id("hardware-id").await
    }

    async fn id(&self, step: &'static str) -> Result<DeviceId> {
        text::decode(&self.ssh.step(step, &[]).await?).trim().parse().map_err(Error::msg)
    }

    /// Sets aside whatever config it has.
    pub async fn provision(&self, bundle: &Bundle) -> Result<Configured> {
        self.configure("afresh", &bundle.files).await
    }

    /// Changes the settings that `options` names, and keeps the host's identity and all else.
    pub async fn amend(&self, options: &DeviceOptions) -> Result<Configured> {
        let old = text::decode(&self.ssh.step("config", &[]).await?);
        let mut files = options.fragment_files()?;
        files.extend(amend::amend(&old, options)?.map(|new| File::private(CONFIG, new)));
        self.configure("amend", &files).await
    }

    async fn configure(&self, step: &'static str, files: &[File]) -> Result<Configured> {
        let paths: Vec<String> = files.iter().map(|file| format!("new/{}", file.name)).collect();
        let sent: Vec<_> = paths
            .iter()
            .zip(files)
            .map(|(path, file)| (path.as_str(), file.content.as_bytes()))
            .collect();
        let printed = match self.ssh.step(step, &sent).await {
            Err(error) if error.is::<Lost>() => [
                self.once_back("amend", &sent, |_| true).await.context(error)?,
                b"changed=yes\nstarted=yes".into(),
            ]
            .concat(),
            printed => printed?,
        };
        let answers = Answers::parse(&printed);
        Ok(Configured {
            id: answers.get("id").unwrap_or_default().parse().map_err(Error::msg)?,
            changed: answers.get("changed").is_some(),
            started: answers.get("started").is_some(),
            kept: answers.get("kept").map(Into::into),
        })
    }

    /// What `fleet-agent doctor` says there.
    pub async fn doctor(&self) -> Result<String> {
        Ok(text::decode(&self.ssh.step("doctor", &[]).await?))
    }
}
