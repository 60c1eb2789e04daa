//! `fleetctl dev`: a whole fleet on this machine, in a temporary folder.

mod fleet;
mod podman;
mod process;
mod sample;

use super::ui::output;
use super::ui::tables;
use crate::control::context::{Contexts, HOME_VARIABLE};
use crate::control::state::watch::FleetWatch;
use crate::control::store::bucket::Bucket;
use crate::net::address::HostPort;
use crate::protocol::names::FleetName;
use crate::sys::random;
use crate::sys::signals::Signals;
use anyhow::{Context, Error, Result};
use podman::Podman;
use process::Processes;
use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use tokio::time::timeout;

const START_DEADLINE: Duration = Duration::from_secs(90);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many agents to run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=50))]
    devices: u8,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let mut signals = Signals::catch()?;
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("fleetctl-dev-").permissions(private).tempdir()?;
    let mut processes = Processes::new(folder.path());
    let fleet: FleetName = format!("demo-{}", random::token::<2>()?).parse().map_err(Error::msg)?;
    let podman = Podman::new(folder.path(), fleet.as_str());
    let demo = Demo {
        devices: args.devices,
        fleet,
        folder: folder.path(),
        podman: &podman,
        page: fleet::free_address()?,
    };
    let outcome = tokio::select! {
        // Ctrl-C reaches the children too, and their ending then is no failure.
        biased;
        _ = signals.next() => Ok(()),
        Err(error) = demo.host(&mut processes) => Err(error),
    };
    processes.stop().await;
    podman.clear().await;
    folder.close().context("can't remove the temporary folder")?;
    outcome
}

struct Demo<'a> {
    devices: u8,
    fleet: FleetName,
    folder: &'a Path,
    podman: &'a Podman,
    page: HostPort,
}

impl Demo<'_> {
    async fn host(&self, processes: &mut Processes) -> Result<Infallible> {
        let started = timeout(START_DEADLINE, self.start(processes)).await;
        let (watch, port) = started.context("the fleet did not come up in time")??;
        tables::print_devices(&watch.into())?;
        output::print(next_steps(self.folder, &self.page, port)?)?;
        Err(processes.server_failure().await)
    }

    /// Gives the fleet, and the sample deployment's port if that runs.
    async fn start(&self, processes: &mut Processes) -> Result<(FleetWatch, Option<u16>)> {
        let context =
            fleet::start_servers(&self.fleet, &self.folder.join("keys"), &self.page, processes)
                .await?;
        let target = context.target.clone();
        let bucket = Bucket::open(&context.target).await?;
        Contexts::at(self.folder).save(&"dev".parse().map_err(Error::msg)?, &context)?;
        let socket = self.podman.start(processes).await.map(|()| self.podman.socket());
        let socket = socket
            .inspect_err(|cause| {
                output::note(format_args!("note: no containers in this demo: {cause}"))
            })
            .ok();
        for number in 1..=self.devices {
            fleet::start_agent(
                number,
                &context,
                &bucket,
                socket.as_deref(),
                self.folder,
                processes,
            )
            .await?;
        }
        let mut watch = FleetWatch::load(&target, None).await?;
        while watch.view.devices().count() < self.devices.into() {
            processes.check()?;
            let _ = timeout(Duration::from_millis(100), watch.next()).await;
        }
        fleet::wait_for_tunnels(&context, self.devices.into()).await?;
        let port = match socket {
            Some(_) => sample::deploy(&target, self.folder).await?,
            None => None,
        };
        Ok((FleetWatch::load(&target, None).await?, port))
    }
}

fn next_steps(folder: &Path, page: &HostPort, port: Option<u16>) -> Result<String> {
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let program = std::env::current_exe()?;
    let programs = quoted(program.parent().unwrap_or(&program));
    let home = quoted(folder);
    let workloads = port.map(sample::next_steps).unwrap_or_default();
    Ok(format!(
        "
The fleet is up. See it at http://{page}/ and, in another terminal:

  export {HOME_VARIABLE}={home} PATH={programs}:\"$PATH\"
  fleetctl get devices -l site=paris -o wide
  fleetctl describe device demo-1
  fleetctl ping demo-1
  echo 'colour = \"red\"' >> \"${HOME_VARIABLE}/demo-1/config.toml\"
{workloads}  fleetctl get tunnels
  printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' | fleetctl connect demo-1 health
  fleetctl get devices --watch
  fleetctl get events

Ctrl-C stops everything and removes the folder."
    ))
}
