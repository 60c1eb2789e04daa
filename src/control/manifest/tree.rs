//! Finds the deployments in a folder and all below it. What is missed here may be pruned, so whatever
//! can't be read is an error.

use super::{
    COMPOSE_FILES, ComposeOptions, MAX_MANIFESTS, Manifest, Options, compose, load_with, read_all,
};
use crate::config::document::{Place, Problem, Problems, parse_toml, read_source};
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

/// Whether a file is meant as a deployment. A Compose project has sources, config files and overrides,
/// so in one that takes more. In doubt it is, so that reading it says what is wrong.
fn is_deployment(file: &Path, name: &str, is_in_project: bool) -> bool {
    let has_keys = |is_yaml: bool, wanted: &[&str]| {
        let Some(source) = read_source(file).ok().filter(|text| !text.trim().is_empty()) else {
            return true;
        };
        let parsed = match is_yaml {
            true => compose::documents(file, &source).ok(),
            false => parse_toml(file, &source).ok().map(|root| vec![root]),
        };
        match parsed {
            Some(mut roots) => {
                wanted.iter().all(|key| roots.iter_mut().any(|root| root.child_mut(key).is_some()))
            }
            None => wanted.iter().all(|key| source.contains(key)),
        }
    };
    let is_override = name.trim_start_matches("docker-").starts_with("compose.");
    match name.rsplit_once('.').map(|(_, end)| end) {
        Some("toml") => {
            !is_in_project
                || has_keys(false, &["containers"])
                || has_keys(false, &["name", "selector"])
        }
        Some("yaml" | "yml") if is_in_project && is_override => false,
        Some("yaml" | "yml") => {
            let keys: &[&str] = if is_in_project { &["name", "services"] } else { &["services"] };
            has_keys(true, keys) || has_keys(true, &["x-fleet"])
        }
        _ => false,
    }
}

impl Walk {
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
            if is_deployment(&path, &name, is_in_project) {
                self.files.push(path);
            }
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
    match manifests.is_empty() {
        true => Err(Place::whole(path)
            .problem("there is no manifest or Compose file in or below this folder")
            .into()),
        false => Ok(manifests),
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
                ("shop/db/compose.yaml", "services: { db: { image: a } }"),
                (
                    "shop/flow.yml",
                    "{ name: flow, services: { a: { extends: { file: ../lone.yaml, service: lone } } } }",
                ),
                ("shop/other/compose.yaml", &compose("other")),
                ("shop/src/Cargo.toml", "[dependencies]\ntestcontainers = '1'"),
                ("shop/till.toml", &toml("till").replace('[', "  [")),
            ],
            &[("deep/up", "..")],
        );
        assert_eq!(found.unwrap(), "a b lone shop flow other till");
    }

    #[test]
    fn what_might_hide_a_deployment_is_an_error() {
        let a = toml("a");
        for (files, links, words) in [
            (&[("README.md", "")][..], &[][..], "there is no manifest"),
            (&[("a.toml", &*a), ("sub/b.toml", "")], &[], "containers is missing"),
            (&[("a.toml", &*a), ("b.yaml", "")], &[], "b.yaml"),
            (&[("a.toml", &*a)], &[("shared", "../unmounted")], "shared: No such file"),
        ] {
            let said = names(files, links).unwrap_err();
            assert!(said.contains(words), "{said}");
        }
    }
}
