//! Deploys a manifest to the fleet of the current context, and waits until the devices run it.
//!
//!     cargo run --example deploy -- web.toml

use anyhow::{Context, Result, ensure};
use fleet_agent::control::context::Contexts;
use fleet_agent::control::manifest;
use fleet_agent::control::ops::{Phase, deploy, wait};
use std::io::{Write, stdout};
use std::path::PathBuf;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let file = PathBuf::from(std::env::args_os().nth(1).context("name a manifest")?);
    let manifests = manifest::load(&file, &manifest::Options::default())?;
    let contexts = Contexts::locate()?;
    let target = contexts.load(&contexts.current()?.context("no context is in use")?)?.target;

    // `()` ignores progress, and declines a change that would remove a workload from a device.
    let applied = deploy::apply(&target, manifests, &Default::default(), &mut ()).await?;
    for one in &applied.deployments {
        writeln!(stdout(), "{}: {:?}", one.preview.new.name, one.preview.effect)?;
    }

    let outcome = wait::settle(applied.pending, None, &mut ()).await?;
    let in_waves = outcome.unfinished.iter().flat_map(|one| one.report.in_phase(Phase::Failed));
    for (device, status) in
        in_waves.chain(outcome.deployments.iter().flat_map(|one| one.unfinished()))
    {
        // A reason is the device's own text.
        writeln!(stdout(), "{device}: {}", status.to_string().escape_debug())?;
    }
    ensure!(outcome.is_success(), "it does not run everywhere");
    Ok(())
}
