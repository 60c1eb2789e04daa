//! cloud-init user data that installs the agent at a machine's first boot.

use super::bundle::Bundle;
use super::package::{Format, Package, Packages};
use crate::protocol::stored::Blob;
use crate::sys::digest;
use anyhow::{Result, bail};
use serde_json::{Value, json};

const SCRIPT: &str = include_str!("first-boot.sh");
const FOLDER: &str = "/var/lib/fleet-agent-first-boot";
const UNIT: &str = "fleet-agent-first-boot.service";
const KINDS: [(Format, &str); 7] = [
    (Format::Deb, "amd64"),
    (Format::Deb, "arm64"),
    (Format::Deb, "armhf"),
    (Format::Tarball, "amd64"),
    (Format::Tarball, "arm64"),
    (Format::Tarball, "armv7"),
    (Format::Tarball, "armv6"),
];

/// The machine fetches its package from under `base_url`, and takes it only if it matches `packages`.
pub fn user_data(bundle: &Bundle, packages: &Packages, base_url: &str) -> Result<Value> {
    let offered: Vec<&Package> = KINDS.iter().filter_map(|kind| packages.best(&[*kind])).collect();
    if offered.is_empty() {
        bail!(
            "pass --package with the packages that --package-url serves, or their folder, for their checksums"
        );
    }
    let mut sums = String::new();
    for package in offered {
        sums += &format!("{}  {}\n", digest::sha256(&package.read()?), package.name);
    }
    // cloud-init tries a command once, which a bad network or a power cut would defeat.
    let unit = format!(
        "[Unit]\nDescription=Install the fleet agent\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=exec\nWorkingDirectory={FOLDER}\nExecStart=sh install.sh\nRestart=on-failure\nRestartSec=30s\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    let plain = |path: String, content: &str| json!({ "path": path, "content": content });
    let mut files = vec![
        plain(format!("{FOLDER}/install.sh"), SCRIPT),
        plain(format!("{FOLDER}/SHA256SUMS"), &sums),
        plain(format!("/etc/systemd/system/{UNIT}"), &unit),
        json!({ "path": format!("{FOLDER}/url"), "content": base_url.trim_end_matches('/'), "permissions": "0600" }),
    ];
    files.extend(bundle.files.iter().map(|file| {
        let content = Blob(file.content.as_bytes().into());
        json!({ "path": format!("/etc/fleet-agent/{}", file.name), "encoding": "b64", "content": content, "permissions": "0600" })
    }));
    files.extend(bundle.config.runtime_enabled.then(|| plain(format!("{FOLDER}/with-podman"), "")));
    Ok(
        json!({ "write_files": files, "runcmd": [["systemctl", "enable", "--now", "--no-block", UNIT]] }),
    )
}
