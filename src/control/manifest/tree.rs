//! Finds the deployments in a folder and all below it. What is missed here may be pruned, so whatever
//! can't be read is an error.

use super::{COMPOSE_FILES, ComposeOptions, MAX_MANIFESTS, Manifest, Options, load_with, read_all};
use crate::config::document::{Place, Problem, Problems, read_source};
use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

const MAX_ENTRIES: usize = 100_000;

#[derive(Default)]
struct Walk {
    files: Vec<PathBuf>,
    /// By their real paths, which also ends a loop of links.
    folders: BTreeSet<PathBuf>,
    entries: usize,
}

/// A file that can't be read counts, so that reading it says why.
fn has_line(file: &Path, starts: &[&str]) -> bool {
    let is_wanted = |line: &str| starts.iter().any(|start| line.trim_end().starts_with(start));
    read_source(file).map_or(true, |source| source.lines().any(is_wanted))
}

impl Walk {
    /// A Compose project has sources and config files, so in one a file must look like a manifest.
    fn enter(&mut self, folder: &Path, mut is_in_project: bool) -> Result<(), Problem> {
        let at = |path: &Path, error: io::Error| Place::whole(path).problem(error.to_string());
        if !self.folders.insert(folder.canonicalize().map_err(|error| at(folder, error))?) {
            return Ok(());
        }
        let project =
            COMPOSE_FILES.iter().map(|name| folder.join(name)).find(|file| file.is_file());
        is_in_project |= project.is_some();
        self.files.extend(project);
        let listed = fs::read_dir(folder).and_then(|all| all.map(|one| Ok(one?.path())).collect());
        let paths: BTreeSet<PathBuf> = listed.map_err(|error| at(folder, error))?;
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            self.entries += 1;
            if self.entries > MAX_ENTRIES || self.files.len() > MAX_MANIFESTS {
                let limit =
                    format!("-R reads at most {MAX_MANIFESTS} manifests among {MAX_ENTRIES} files");
                return Err(Place::whole(folder).problem(limit));
            } else if name.starts_with('.') {
                continue;
            } else if fs::metadata(&path).map_err(|error| at(&path, error))?.is_dir() {
                self.enter(&path, is_in_project)?;
                continue;
            }
            let is_deployment = match name.rsplit_once('.').map(|(_, end)| end) {
                Some("toml") => !is_in_project || has_line(&path, &["[containers", "containers"]),
                Some("yaml" | "yml") => {
                    !is_in_project && has_line(&path, &["services:", "x-fleet:"])
                }
                _ => false,
            };
            self.files.extend(is_deployment.then_some(path));
        }
        Ok(())
    }
}

/// As [`load_with`], through all of a folder's folders.
pub(crate) fn load_tree(
    path: &Path,
    options: &Options,
    compose: &ComposeOptions,
) -> Result<Vec<Manifest>, Problems> {
    let mut walk = Walk::default();
    if !path.is_dir() {
        return load_with(path, options, compose);
    }
    walk.enter(path, false)?;
    let manifests = read_all(&walk.files, options, compose)?;
    // A file that another includes or carries is a part of that one.
    let is_part = |one: &Manifest| {
        let own = one.place.file.canonicalize().unwrap_or_default();
        manifests
            .iter()
            .any(|other| other.place.file != one.place.file && other.read.contains(&own))
    };
    let parts = Vec::from_iter(manifests.iter().map(is_part));
    let whole = manifests.into_iter().zip(parts).filter(|(_, is_part)| !is_part);
    let whole = Vec::from_iter(whole.map(|(one, _)| one));
    match whole.is_empty() {
        true => Err(Place::whole(path)
            .problem("there is no manifest or Compose file in or below this folder")
            .into()),
        false => Ok(whole),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(files: &[(&str, &str)], links: &[(&str, &str)]) -> Result<String, String> {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        for (name, to) in links {
            std::os::unix::fs::symlink(to, dir.path().join(name)).unwrap();
        }
        let options = Options { selector: "*".parse().ok(), ..Options::default() };
        let all = load_tree(dir.path(), &options, &Default::default());
        let all = all.map_err(|problems| problems.to_string())?;
        Ok(Vec::from_iter(all.iter().map(|one| one.deployment.name.as_str())).join(" "))
    }

    fn toml(name: &str) -> String {
        format!("name = '{name}'\n[containers.a]\nimage = 'a'\n")
    }

    fn compose(name: &str) -> String {
        format!("name: {name}\nservices:\n  {name}: {{ image: a }}\n")
    }

    #[test]
    fn every_deployment_is_found_and_no_part_of_one_is() {
        let found = names(
            &[
                (".git/x.toml", "["),
                ("a.toml", &(toml("a") + "files = { '/c' = 'conf/app.toml' }")),
                ("conf/app.toml", "port = 80"),
                ("conf/prometheus.yml", "global:"),
                ("deep/er/B.TOML", &toml("b")),
                ("lone.yaml", &compose("lone")),
                ("shop/compose.yaml", &(compose("shop") + "include: [db/compose.yaml]")),
                ("shop/compose.prod.yaml", &compose("prod")),
                ("shop/db/compose.yaml", &compose("db")),
                ("shop/other/compose.yaml", &compose("other")),
                ("shop/src/Cargo.toml", "[package]"),
                ("shop/till.toml", &toml("till")),
            ],
            &[("deep/up", "..")],
        );
        assert_eq!(found.unwrap(), "a b lone shop other till");
    }

    #[test]
    fn what_might_hide_a_deployment_is_an_error() {
        let a = toml("a");
        for (files, links, words) in [
            (&[("README.md", "")][..], &[][..], "there is no manifest"),
            (&[("a.toml", &*a), ("sub/b.toml", "")], &[], "containers is missing"),
            (&[("a.toml", &*a)], &[("shared", "../unmounted")], "shared: No such file"),
        ] {
            let said = names(files, links).unwrap_err();
            assert!(said.contains(words), "{said}");
        }
    }
}
