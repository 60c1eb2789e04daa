//! The deployment that the demo starts with, and a bad release of it to try.

use super::podman::IMAGE;
use crate::cli::ui::output;
use crate::control::context::HOME_VARIABLE;
use crate::control::manifest::{self, Options};
use crate::control::ops;
use crate::control::store::target::Target;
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
pub(super) async fn deploy(target: &Target, folder: &Path) -> Result<Option<u16>> {
    let file = folder.join("web.toml");
    let good = manifest(r#"["httpd", "-f", "-h", "/www"]"#);
    std::fs::write(&file, &good)?;
    std::fs::write(
        folder.join("broken.toml"),
        manifest(r#"["sh", "-c", "echo no database; exit 1"]"#),
    )?;
    let manifest = manifest::parse(&file, &good, &Options::default())?;
    let name = manifest.deployment.name.clone();
    let applied = ops::deploy::apply(target, vec![manifest], &Default::default(), &mut ()).await?;
    let outcome = ops::wait::settle(applied.pending, None, &mut ()).await?;
    let mut failed = outcome.deployments.iter().flat_map(|one| one.unfinished());
    if let Some((_, status)) = failed.next() {
        output::note(format_args!("note: the demo's container does not run here: {status}"));
        return Ok(None);
    }
    let list = ops::query::devices(target, None).await?;
    let workloads = list.watch().view.devices().flat_map(|device| &device.info.workloads);
    Ok(workloads
        .filter(|one| one.name == name)
        .find_map(|one| one.pods.first()?.ports.first()?.host))
}

pub(super) fn next_steps(port: u16) -> String {
    format!(
        "  curl http://127.0.0.1:{port}
  fleetctl get pods
  fleetctl exec demo-1 web -- cat /www/index.html
  fleetctl port-forward demo-1 8080:web.http
  fleetctl apply -f \"${HOME_VARIABLE}/broken.toml\" --wait || fleetctl describe deployment web
"
    )
}
