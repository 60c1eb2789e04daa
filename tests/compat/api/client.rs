//! A user's Cargo package. It depends on the release, on the current library, and on the crates that
//! the release depends on, at the versions that the release asked for.

use super::claims::Claim;
use super::docs::Docs;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use toml::Table;

pub enum Library {
    Released,
    Current,
}

pub struct Client {
    folder: PathBuf,
    /// Shared with other packages, for what they have compiled already.
    build_folder: PathBuf,
    released_source: PathBuf,
}

impl Client {
    pub fn new(
        folder: &str,
        build_folder: &str,
        released: &str,
        current: &str,
        default_features: bool,
    ) -> Self {
        let client = Self {
            folder: folder.into(),
            build_folder: fs::canonicalize(build_folder).unwrap(),
            released_source: fs::canonicalize(released).expect("no release; try `make test-api`"),
        };
        fs::create_dir_all(client.folder.join("examples")).unwrap();
        client.write("Cargo.toml", &client.manifest(Path::new(current), default_features));
        client.write("Cargo.lock", &fs::read_to_string(format!("{current}/Cargo.lock")).unwrap());
        client.write("lib.rs", "");
        client
    }

    fn manifest(&self, current: &Path, default_features: bool) -> String {
        let released = &self.released_source;
        let mut manifest: Table = toml::from_str(&format!(
            r#"package = {{ name = "client", edition = "2024" }}
            lib.path = "lib.rs"
            workspace = {{}}
            features.default = []
            target."cfg(unix)".dependencies = {{}}
            [dependencies]
            fleet-agent = {{ path = {current:?}, default-features = {default_features} }}
            released = {{ path = {released:?}, default-features = {default_features}, package = "fleet-agent" }}"#
        ))
        .unwrap();
        for (name, mut dependency) in section(released, "dependencies") {
            if let Some(settings) = dependency.as_table_mut() {
                settings.remove("optional");
            }
            manifest["dependencies"].as_table_mut().unwrap().insert(name, dependency);
        }

        // The rest only gives the dependencies the features and settings that `make lint` has
        // compiled them with, whichever build of the library is checked.
        let features = section(released, "features").remove("operator");
        let mut features = features.and_then(|it| it.as_array().cloned()).unwrap_or_default();
        features.retain(|feature| feature.as_str().unwrap().contains('/'));
        manifest["features"]["default"] = features.into();
        manifest["target"]["cfg(unix)"]["dependencies"] =
            section(current, "dev-dependencies").into();
        manifest.insert("profile".into(), section(current, "profile").into());
        let mut patches = section(current, "patch");
        for (_, registry) in patches.iter_mut() {
            for (_, patch) in registry.as_table_mut().unwrap().iter_mut() {
                let path = current.join(patch["path"].as_str().unwrap());
                patch["path"] = path.to_str().unwrap().into();
            }
        }
        manifest.insert("patch".into(), patches.into());
        manifest.to_string()
    }

    pub fn document_release(&self) -> Docs {
        let package = format!("path+file://{}", self.released_source.display());
        let version = &section(&self.released_source, "package")["version"];
        let package = format!("{package}#fleet-agent@{}", version.as_str().unwrap());
        assert_succeeded(&self.cargo(&["rustdoc", "--lib", "--package", &package]));
        let json = fs::read(self.folder.join("target/doc/fleet_agent.json")).unwrap();
        Docs::new(serde_json::from_slice(&json).unwrap())
    }

    /// The claims that don't compile against `library`, each with the compiler's words.
    pub fn rejected<'a>(&self, library: Library, claims: &'a [Claim]) -> Vec<(&'a Claim, String)> {
        let (example, dependency) = match library {
            Library::Released => ("on_released", "released"),
            Library::Current => ("on_current", "fleet_agent"),
        };
        let file = format!("examples/{example}.rs");
        let mut program = format!("#![allow(warnings)] use {dependency} as api; fn main() {{}}\n");
        program.extend(claims.iter().map(|claim| format!("const _: () = {{ {} }};\n", claim.code)));
        self.write(&file, &program);

        let output = self.cargo(&["check", "--example", example, "--message-format=json"]);
        let mut rejected = Vec::new();
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            let message = &serde_json::from_str::<Value>(line).unwrap()["message"];
            let mut spans = message["spans"].as_array().into_iter().flatten();
            if message["level"] == "error"
                && let Some(span) = spans.find(|span| span["is_primary"] == true)
            {
                let words = message["rendered"].as_str().unwrap();
                assert_eq!(span["file_name"], file, "a library does not compile:\n{words}");
                // Lines count from one, and the first holds no claim.
                let line = span["line_start"].as_u64().unwrap() as usize;
                rejected.push((&claims[line - 2], words.to_owned()));
            }
        }
        if rejected.is_empty() {
            assert_succeeded(&output);
        }
        rejected
    }

    /// Checks the program in `folder` against the current library.
    #[track_caller]
    pub fn assert_compiles(&self, folder: &str) {
        let manifest = fs::read_to_string(self.folder.join("Cargo.toml")).unwrap();
        let example = format!("[[example]]\nname = \"program\"\npath = \"{folder}/main.rs\"\n");
        self.write("Cargo.toml", &(manifest + &example));
        assert_succeeded(&self.cargo(&["check", "--example", "program"]));
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.join(name), text).unwrap();
    }

    fn cargo(&self, args: &[&str]) -> Output {
        let mut cargo = Command::new(env!("CARGO"));
        // cargo sets these for a test. ring's build script watches them, and would run again.
        for (name, _) in std::env::vars() {
            if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|it| name.starts_with(it)) {
                cargo.env_remove(name);
            }
        }
        cargo
            .args(args)
            .current_dir(&self.folder)
            .env("CARGO_TARGET_DIR", self.folder.join("target"))
            .env("CARGO_BUILD_BUILD_DIR", &self.build_folder)
            .env("RUSTDOC", concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/rustdoc-json.sh"))
            .output()
            .unwrap()
    }
}

/// A section of a package's manifest, which is empty if it has none.
fn section(package: &Path, name: &str) -> Table {
    let manifest: Table = fs::read_to_string(package.join("Cargo.toml")).unwrap().parse().unwrap();
    manifest.get(name).map(|section| section.as_table().unwrap().clone()).unwrap_or_default()
}

#[track_caller]
fn assert_succeeded(output: &Output) {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
