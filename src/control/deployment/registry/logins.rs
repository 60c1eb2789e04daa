//! Finds what `podman login` or `docker login` has saved on this machine.

use crate::protocol::login::Login;
use crate::sys::text;
use serde_json::Value;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// The user name by which helpers mark a password as an OAuth refresh token.
pub(super) const TOKEN_USER: &str = "<token>";
/// A keychain may ask the person first.
const HELPER_DEADLINE: Duration = Duration::from_mins(1);

/// In the order of containers-auth.json(5).
fn configs() -> impl Iterator<Item = Value> {
    let under =
        |variable: &str, file: &str| Some(PathBuf::from(std::env::var_os(variable)?).join(file));
    let roots = format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw());
    let paths = [
        std::env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from),
        under("XDG_RUNTIME_DIR", "containers/auth.json").or(Some(roots.into())),
        under("XDG_CONFIG_HOME", "containers/auth.json")
            .or(under("HOME", ".config/containers/auth.json")),
        under("DOCKER_CONFIG", "config.json"),
        under("HOME", ".docker/config.json"),
    ];
    paths
        .into_iter()
        .flatten()
        .filter_map(|path| serde_json::from_str(&text::read_leniently(&path).ok()?).ok())
}

/// Only what the files themselves hold.
pub fn local_login(registry: &str) -> Option<Login> {
    configs().find_map(|config| Login::nearest(&config, registry))
}

/// For `place`, which is a repository with its registry. It asks the credential helpers that the files name.
pub(crate) async fn find(registry: &str, place: &str) -> Option<Login> {
    // Docker files its own registry under a URL.
    let names: &[&str] = if registry == "docker.io" {
        &["https://index.docker.io/v1/", registry]
    } else {
        &[registry]
    };
    for config in configs().collect::<Vec<_>>() {
        let own_helper = names.iter().find_map(|name| config["credHelpers"][name].as_str());
        let token = names.iter().find_map(|name| config["auths"][name]["identitytoken"].as_str());
        let token =
            token.map(|token| Login { user: TOKEN_USER.into(), password: token.to_owned().into() });
        let saved =
            token.or_else(|| Login::nearest(&config, place)).filter(|_| own_helper.is_none());
        if saved.is_some() {
            return saved;
        }
        for name in names {
            if let Some(helper) = own_helper.or(config["credsStore"].as_str())
                && let Ok(Some(login)) =
                    tokio::time::timeout(HELPER_DEADLINE, ask(helper, name)).await
            {
                return Some(login);
            }
        }
    }
    None
}

async fn ask(helper: &str, registry: &str) -> Option<Login> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().ok()?;
    // A helper that has only one login may not read this.
    let _ = child.stdin.take()?.write_all(registry.as_bytes()).await;
    let answer: Value =
        serde_json::from_slice(&child.wait_with_output().await.ok()?.stdout).ok()?;
    let password = answer["Secret"].as_str().filter(|secret| !secret.is_empty())?;
    Some(Login { user: answer["Username"].as_str()?.into(), password: password.to_owned().into() })
}
