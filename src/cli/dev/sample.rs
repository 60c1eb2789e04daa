//! The deployment that the demo starts with, and a bad release of it to try.

use super::podman::IMAGE;
use crate::cli::output;
use crate::control::census::Census;
use crate::control::context::HOME_VARIABLE;
use crate::control::manifest::{self, Options};
use crate::control::outlook::{self, Phase};
use crate::control::{Target, deploy};
use anyhow::Result;
use std::path::Path;

fn manifest(command: &str) -> String {
    format!(
        r#"name = "web"
selector = "site=paris"
probation = "2s"

[containers.web]
image = "{IMAGE}"
command = {command}
ports = ["127.0.0.1::80"]
health = {{ http = "/", port = 80 }}
tunnel = {{ http = 80 }}
stop_timeout = 0
files."/www/index.html" = {{ text = "Hello from ${{device.id}} in ${{label.site}}\n", template = true }}

[services.web]
tags = ["traefik.http.routers.web.rule=Host(`web.localhost`)"]
"#
    )
}

/// Gives the port on which the first device serves it, unless it fails there.
pub async fn deploy(target: &Target, folder: &Path) -> Result<Option<u16>> {
    let (file, good) = (folder.join("web.toml"), manifest(r#"["httpd", "-f", "-h", "/www"]"#));
    std::fs::write(&file, &good)?;
    std::fs::write(
        folder.join("broken.toml"),
        manifest(r#"["sh", "-c", "echo no database; exit 1"]"#),
    )?;
    let deployment = manifest::parse(&file, &good, &Options::default())?.deployment;
    let (name, mut census) = (deployment.name.clone(), Census::take(target).await?);
    let preview = deploy::preview(&mut census, deployment).await?;
    deploy::apply(&mut census, &[preview], &Default::default(), "dev").await?;
    while outlook::survey(&census, &name).any(|(_, outlook)| outlook.phase == Phase::Working) {
        census.watch.next().await;
    }
    if let Some(reason) = outlook::survey(&census, &name).find_map(|(_, outlook)| outlook.reason) {
        output::note(format_args!("note: the demo's container does not run here: {reason}"));
        return Ok(None);
    }
    Ok(census
        .members()
        .find_map(|member| member.workload(&name)?.pods.first()?.ports.first()?.host))
}

pub fn next_steps(port: u16) -> String {
    format!(
        "  curl http://127.0.0.1:{port}
  fleetctl get pods
  fleetctl exec demo-1 web -- cat /www/index.html
  fleetctl port-forward demo-1 8080:web.http
  fleetctl apply -f \"${HOME_VARIABLE}/broken.toml\" --wait || fleetctl describe deployment web
"
    )
}
