//! The agent's packages on the operator's machine, and which of them suits a host.

use crate::sys::{digest, text};
use anyhow::{Context, Result, bail};
use semver::Version;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 64 << 20;
const SUMS: &str = "SHA256SUMS";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Deb,
    Tarball,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Package {
    pub path: PathBuf,
    /// `fleet-agent_VERSION_ARCH.deb` or `.tar.gz`.
    pub name: String,
    pub version: Version,
    pub arch: String,
    pub format: Format,
}

impl Package {
    fn named(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.to_owned();
        let (stem, format) = match name.strip_suffix(".deb") {
            Some(stem) => (stem, Format::Deb),
            None => (name.strip_suffix(".tar.gz")?, Format::Tarball),
        };
        let (version, arch) = stem.strip_prefix("fleet-agent_")?.split_once('_')?;
        let arch =
            Some(arch).filter(|arch| arch.bytes().all(|byte| byte.is_ascii_alphanumeric()))?;
        Some(Self { version: version.parse().ok()?, arch: arch.into(), format, path, name })
    }

    /// Its bytes, checked against any list of sums beside it.
    pub fn read(&self) -> Result<Vec<u8>> {
        let bytes = File::open(&self.path)
            .and_then(|file| text::read_limited(file, MAX_BYTES))
            .with_context(|| self.path.display().to_string())?;
        let list = self.path.with_file_name(SUMS);
        let sums = match text::read(&list) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(bytes),
            read => read.with_context(|| list.display().to_string())?,
        };
        let mut listed = sums.lines().filter_map(|line| line.split_once(' '));
        let own = listed.find(|(_, name)| name.trim().trim_start_matches('*') == self.name);
        if own.is_some_and(|(sum, _)| !sum.eq_ignore_ascii_case(&digest::sha256(&bytes))) {
            bail!(
                "{} doesn't match the {SUMS} beside it; fetch or build it again",
                self.path.display()
            );
        }
        Ok(bytes)
    }
}

/// Packages of the agent, the newest first.
pub struct Packages(Vec<Package>);

impl Packages {
    /// From files and folders. With none, from the places where a download or `make dist` leaves them.
    pub fn find(places: &[PathBuf]) -> Result<Self> {
        let mut all = Vec::new();
        if places.is_empty() {
            all.extend(
                [".", "target/dist"]
                    .into_iter()
                    .flat_map(|folder| listed(Path::new(folder)))
                    .flatten(),
            );
        }
        for place in places {
            let found =
                match fs::metadata(place).with_context(|| place.display().to_string())?.is_dir() {
                    true => listed(place).with_context(|| place.display().to_string())?,
                    false => Vec::from_iter(Package::named(place.clone())),
                };
            if found.is_empty() {
                bail!(
                    "{}: no package named like fleet-agent_1.2.3_arm64.deb or .tar.gz",
                    place.display()
                );
            }
            all.extend(found);
        }
        all.sort_by(|a, b| b.version.cmp(&a.version));
        Ok(Self(all))
    }

    /// Those of the newest version.
    pub fn newest(&self) -> impl Iterator<Item = &Package> {
        self.0.iter().take_while(|one| one.version == self.0[0].version)
    }

    /// The newest of these kinds, and of those the kind named first.
    pub fn best(&self, kinds: &[(Format, &str)]) -> Option<&Package> {
        let newest = kinds.iter().filter_map(|(format, arch)| {
            self.0.iter().find(|one| one.format == *format && one.arch == *arch)
        });
        newest.min_by_key(|one| std::cmp::Reverse(&one.version))
    }
}

fn listed(folder: &Path) -> std::io::Result<Vec<Package>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| Package::named(entry.path())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::upgrade::arches;

    #[test]
    fn a_list_of_sums_that_cannot_be_read_passes_no_package() {
        let dir = tempfile::tempdir().unwrap();
        let name = "fleet-agent_1.0.0_arm64.deb";
        fs::write(dir.path().join(name), "content").unwrap();
        let package = Packages::find(&[dir.path().into()]).unwrap().0.remove(0);
        assert!(package.read().is_ok());
        let read_with = |sums: String| {
            fs::write(dir.path().join(SUMS), sums).unwrap();
            package.read().map(drop).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(read_with(format!("{}  {name}\n", digest::sha256(b"content"))), Ok(()));
        assert!(read_with(format!("00  {name}\n")).unwrap_err().contains("doesn't match"));
        assert!(read_with(format!("00  {name}\n\0\0")).unwrap_err().contains("NUL bytes"));
    }

    #[test]
    fn the_newest_package_that_runs_on_the_host_is_picked() {
        let dir = tempfile::tempdir().unwrap();
        for name in [
            "0.9.0_armhf.deb",
            "0.10.0_armhf.deb",
            "0.10.0-rc.1_armhf.deb",
            "0.10.0_armv6.tar.gz",
            "0.10.0_armv7.tar.gz",
            "0.11.0_arm64.tar.gz",
            "0.12.0_armhf (1).deb",
            "0.12.0_armv7",
        ] {
            fs::write(dir.path().join(format!("fleet-agent_{name}")), name).unwrap();
        }
        let packages = Packages::find(&[dir.path().into()]).unwrap();
        let pick = |deb: Option<&'static str>, machine, is_32_bit| {
            let tarballs = arches(machine, is_32_bit).iter().map(|arch| (Format::Tarball, *arch));
            let kinds: Vec<_> =
                deb.map(|arch| (Format::Deb, arch)).into_iter().chain(tarballs).collect();
            packages.best(&kinds).map(|one| &one.name["fleet-agent_".len()..])
        };
        assert_eq!(pick(Some("armhf"), "aarch64", true), Some("0.10.0_armhf.deb"));
        assert_eq!(pick(None, "aarch64", true), Some("0.10.0_armv7.tar.gz"));
        assert_eq!(pick(None, "armv6l", true), Some("0.10.0_armv6.tar.gz"));
        assert_eq!(pick(Some("arm64"), "aarch64", false), Some("0.11.0_arm64.tar.gz"));
        assert_eq!(pick(Some("riscv64"), "riscv64", false), None);

        let one = packages.best(&[(Format::Deb, "armhf")]).unwrap();
        fs::write(
            dir.path().join(SUMS),
            format!("{} *{}\r\n", digest::sha256(b"0.10.0_armhf.deb"), one.name),
        )
        .unwrap();
        assert!(one.read().is_ok());
        fs::write(&one.path, "cut").unwrap();
        assert!(one.read().unwrap_err().to_string().contains("doesn't match"));
    }
}
