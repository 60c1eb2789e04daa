//! Runs many devices in one process, each with a login, a TLS connection and the agent's own code.
//! Only the container runtime, the disk and the hardware readings are stand-ins.
//!
//! It prints a line for each thing that happens to a device, with the Unix time in microseconds:
//! `TIME connected`, `TIME plan GENERATION`, and with `--bare`, `TIME message`. With `--bare`, a message
//! that has a signature first has that checked, and nothing else done.
#![allow(clippy::print_stdout)]

mod echoes;
mod stand_ins;

use anyhow::{Context, Result};
use clap::Parser;
use fleet_agent::agent::{Agent, Platform, Status};
use fleet_agent::config::{Config, Source};
use fleet_agent::control::authority::{Authority, Subject};
use fleet_agent::control::identity::accounts::Account;
use fleet_agent::control::identity::keyring::Keyring;
use fleet_agent::net::nats::{Credentials, Dial};
use fleet_agent::protocol::keys::{self, Key};
use fleet_agent::protocol::signature::{self, Statement};
use fleet_agent::protocol::subjects;
use fleet_agent::sys::{clock, limits, task::lock};
use fleet_agent::tunnel::gateway::Role;
use futures_util::StreamExt;
use std::fmt::{Display, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::sync::watch;

/// Devices have the labels `site=0` and up, in turns.
const SITES: usize = 99;
const START_EVERY: Duration = Duration::from_millis(2);

#[derive(Parser)]
struct Args {
    /// The folder that `fleetctl init` made
    #[arg(long)]
    keys: PathBuf,
    /// The config of one device, from `fleetctl device add`. The others' files go beside it
    #[arg(long)]
    model: PathBuf,
    #[arg(long)]
    devices: usize,
    /// How many of them hold a tunnel
    #[arg(long, default_value_t = 0)]
    tunnels: usize,
    /// In place of agents, clients that only subscribe to the plan
    #[arg(long)]
    bare: bool,
    /// So many devices in all: the further ones repeat what these report, over one connection
    #[arg(long)]
    echoed_to: Option<usize>,
}

static LINES: Mutex<String> = Mutex::new(String::new());

fn tell(what: impl Display) {
    let _ = writeln!(lock(&LINES), "{} {what}", clock::since_epoch(SystemTime::now()).as_micros());
}

fn name(index: usize) -> String {
    format!("till-{index:05}")
}

fn configs(args: &Args) -> Result<Vec<Config>> {
    let model = Source::new(&args.model).load()?;
    let (keyring, authority) = (Keyring::open(&args.keys)?, Authority::open(&args.keys)?);
    let each = (0..args.devices).map(|index| {
        let (name, mut config) = (name(index), model.clone());
        let file = |ending| args.model.with_file_name(format!("{name}.{ending}"));
        std::fs::write(file("creds"), keyring.creds(Account::Devices, &name)?.1)?;
        config.nats.credentials = Credentials::Creds(file("creds"));
        config.device_id = name.parse().map_err(anyhow::Error::msg)?;
        config.labels.insert("site".into(), (index % SITES).to_string());
        config.tunnel = config.tunnel.filter(|_| index < args.tunnels);
        if let Some(tunnel) = &mut config.tunnel {
            let subject = Subject { role: Role::Device, name: &name, generation: 1 };
            std::fs::write(file("pem"), authority.issue(&subject)?)?;
            tunnel.access.identity = file("pem");
        }
        Ok(config)
    });
    each.collect()
}

async fn agent(config: Config) -> Result<()> {
    let (status, host) = (Status::default(), stand_ins::Board::new(&config));
    let (_live, config) = watch::channel(Arc::new(config));
    let (runtime, store) = (stand_ins::Containers::default(), stand_ins::Memory::default());
    let platform = Some(Platform { runtime, store: Arc::new(store) });
    let mut changes = status.changes();
    tokio::spawn(async move {
        let (mut was_connected, mut known) = (false, 0);
        while changes.changed().await.is_ok() {
            let state = changes.borrow();
            if !std::mem::replace(&mut was_connected, state.server.is_some()) && was_connected {
                tell("connected");
            }
            if std::mem::replace(&mut known, state.plan_generation) != known {
                tell(format_args!("plan {known}"));
            }
        }
    });
    Agent { config, host, platform, status }.run(std::future::pending()).await;
    Ok(())
}

async fn subscriber(config: Config) -> Result<()> {
    let (name, timeout) = (config.device_id.to_string(), Duration::from_mins(1));
    let inbox_prefix = subjects::inbox(&config.device_id);
    let dial = Dial { name, inbox_prefix, timeout, ping_interval: timeout, backlog: 64 };
    let session = config.nats.connect(&dial).await?;
    let mut plans = session.client.subscribe(keys::republished(&config.fleet, Key::Plan)).await?;
    session.client.flush().await?;
    tell("connected");
    loop {
        let message = plans.next().await.context("the connection was lost")?;
        if let Some(signature) = message.headers.as_ref().and_then(|all| all.get(signature::HEADER))
        {
            let statement =
                Statement { fleet: &config.fleet, place: "plan", body: &message.payload };
            statement.verify(Some(signature.as_str()), &|_| true)?;
        }
        tell("message");
    }
}

async fn run(configs: Vec<Config>, bare: bool) -> Result<()> {
    let mut devices = tokio::task::JoinSet::new();
    for config in configs {
        match bare {
            true => devices.spawn_local(subscriber(config)),
            false => devices.spawn_local(agent(config)),
        };
        tokio::time::sleep(START_EVERY).await;
    }
    devices.join_next().await.context("there are no devices")??
}

fn main() -> Result<()> {
    let args = Args::parse();
    limits::allow_many_files();
    let (all, cores) = (configs(&args)?, std::thread::available_parallelism()?.get());
    // An agent runs on one thread, so each core takes a share of them.
    let threads =
        all.chunks(all.len().div_ceil(cores).max(1)).map(<[Config]>::to_vec).map(|share| {
            std::thread::spawn(move || {
                let mut builder = tokio::runtime::Builder::new_current_thread();
                let runtime = builder.enable_all().max_blocking_threads(1).build()?;
                tokio::task::LocalSet::new().block_on(&runtime, run(share, args.bare))
            })
        });
    let mut threads: Vec<_> = threads.collect();
    if let Some(total) = args.echoed_to {
        let (model, keys) = (all[0].clone(), args.keys.clone());
        threads.push(std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(echoes::run(model, &keys, args.devices, total))
        }));
    }
    loop {
        std::thread::sleep(Duration::from_millis(50));
        let lines = std::mem::take(&mut *lock(&LINES));
        print!("{lines}");
        if let Some(ended) = threads.extract_if(.., |thread| thread.is_finished()).next() {
            return ended.join().ok().context("a thread panicked")?;
        }
    }
}
