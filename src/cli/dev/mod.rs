//! `fleetctl dev`: a whole fleet on this machine, in a temporary folder.

mod podman;
mod process;
mod sample;
mod tunnel;

use super::devices;
use super::output::{self, Format};
use crate::config::Config;
use crate::control::context::{Context as Saved, Contexts, HOME_VARIABLE};
use crate::control::watch::FleetWatch;
use crate::control::{Fleet, Target};
use crate::net::nats::{Credentials, Endpoint, NatsUrl, SecretSource};
use crate::net::tls::TlsFiles;
use crate::protocol::names::FleetName;
use crate::sys::secret::Secrets;
use crate::sys::signals::Signals;
use crate::sys::{atomic, random};
use anyhow::{Context, Error, Result};
use podman::Podman;
use process::Processes;
use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const START_DEADLINE: Duration = Duration::from_secs(90);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many agents to run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=50))]
    devices: u8,
}

pub async fn run(args: Args) -> Result<()> {
    let mut signals = Signals::catch()?;
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("fleetctl-dev-").permissions(private).tempdir()?;
    let mut processes = Processes::new(folder.path());
    let fleet: FleetName = format!("demo-{}", random::token::<2>()?).parse().map_err(Error::msg)?;
    let podman = Podman::new(folder.path(), fleet.as_str());
    let demo = Demo { devices: args.devices, fleet, folder: folder.path(), podman: &podman };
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
}

impl Demo<'_> {
    async fn host(&self, processes: &mut Processes) -> Result<Infallible> {
        let started = timeout(START_DEADLINE, self.start(processes)).await;
        let (watch, port) = started.context("the fleet did not come up in time")??;
        let mut table = devices::table(Format::Table);
        watch.view.devices().for_each(|device| table.row(devices::row(device, watch.now())));
        drop(watch);
        table.print()?;
        output::print(next_steps(self.folder, port)?)?;
        Err(processes.server_failure().await)
    }

    /// Gives the fleet, and the sample deployment's port if that runs.
    async fn start(&self, processes: &mut Processes) -> Result<(FleetWatch, Option<u16>)> {
        let target =
            Target { nats: start_server(self.folder, processes).await?, fleet: self.fleet.clone() };
        Fleet::connect(&target).await?.create_streams().await?;
        let keys = self.folder.join("keys");
        let gateway = tunnel::start_gateway(&keys, processes).await?;
        let context =
            Saved { target: target.clone(), gateway: Some(gateway), authority: Some(keys) };
        Contexts::at(self.folder).save(&"dev".parse().map_err(Error::msg)?, &context)?;
        let socket = self.podman.start(processes).await.map(|()| self.podman.socket());
        let socket = socket
            .inspect_err(|cause| {
                output::note(format_args!("note: no containers in this demo: {cause}"))
            })
            .ok();
        for number in 1..=self.devices {
            start_agent(number, &context, socket.clone(), self.folder, processes)?;
        }
        let mut watch = FleetWatch::load(&target, None).await?;
        while watch.view.devices().count() < self.devices.into() {
            processes.check()?;
            let _ = timeout(Duration::from_millis(100), watch.next()).await;
        }
        tunnel::wait_for(&context, self.devices.into()).await?;
        let port = match socket {
            Some(_) => sample::deploy(&target, self.folder).await?,
            None => None,
        };
        Ok((FleetWatch::load(&target, None).await?, port))
    }
}

async fn start_server(folder: &Path, processes: &mut Processes) -> Result<Endpoint> {
    // Loopback alone would let in every other user of this machine.
    let token = format!("dev{}", random::token::<16>()?);
    let settings = serde_json::json!({
        "listen": "127.0.0.1:-1",
        "ports_file_dir": ".",
        "jetstream": { "store_dir": "nats" },
        "authorization": { "token": token },
    });
    atomic::write(
        &folder.join("nats.conf"),
        format!("{settings:#}\n").as_bytes(),
        atomic::PRIVATE,
    )?;
    let pid = processes.start("nats-server", "nats-server", &["-c", "nats.conf"])?;
    let url = loop {
        processes.check()?;
        let ports = fs::read(folder.join(format!("nats-server_{pid}.ports"))).unwrap_or_default();
        let ports: serde_json::Value = serde_json::from_slice(&ports).unwrap_or_default();
        match ports["nats"][0].as_str() {
            Some(url) => break url.parse::<NatsUrl>().map_err(Error::msg)?,
            None => sleep(Duration::from_millis(20)).await,
        }
    };
    let credentials = Credentials::Token(SecretSource::Inline(token.into()));
    Ok(Endpoint { urls: vec![url], credentials, tls: TlsFiles::default() })
}

fn start_agent(
    number: u8,
    context: &Saved,
    runtime_socket: Option<PathBuf>,
    folder: &Path,
    processes: &mut Processes,
) -> Result<()> {
    let id = format!("demo-{number}");
    let (home, target) = (folder.join(&id), &context.target);
    let places = [("paris", "edge"), ("paris", "lab"), ("oslo", "edge")];
    let (site, tier) = places[usize::from(number - 1) % places.len()];
    let mut config = Config {
        heartbeat_interval: Duration::from_secs(5),
        fleet: target.fleet.clone(),
        runtime_enabled: runtime_socket.is_some(),
        runtime_socket,
        state_dir: home.join("state"),
        labels: [("site".into(), site.into()), ("tier".into(), tier.into())].into(),
        ..Config::new(id.parse().map_err(Error::msg)?, target.nats.clone())
    };
    fs::create_dir(&home)?;
    tunnel::equip(&mut config, context, &home)?;
    atomic::write(
        &home.join("config.toml"),
        config.render(Secrets::Included).as_bytes(),
        atomic::PRIVATE,
    )?;
    processes.start(&id, "fleet-agent", &["--config", &format!("{id}/config.toml")]).map(drop)
}

fn next_steps(folder: &Path, port: Option<u16>) -> Result<String> {
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let program = std::env::current_exe()?;
    let programs = quoted(program.parent().unwrap_or(&program));
    let home = quoted(folder);
    let workloads = port.map(sample::next_steps).unwrap_or_default();
    Ok(format!(
        "
The fleet is up. In another terminal:

  export {HOME_VARIABLE}={home} PATH={programs}:\"$PATH\"
  fleetctl get devices -l site=paris -o wide
  fleetctl describe device demo-1
  echo 'colour = \"red\"' >> \"${HOME_VARIABLE}/demo-1/config.toml\"
{workloads}  fleetctl get tunnels
  printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' | fleetctl connect demo-1 health
  fleetctl get devices --watch
  fleetctl get events

Ctrl-C stops everything and removes the folder."
    ))
}
