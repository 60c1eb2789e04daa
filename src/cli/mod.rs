//! `fleetctl`: arguments in, text out. The work itself is in `control`.

mod act;
mod apply;
mod args;
mod backup;
mod confirm;
mod connection;
mod context;
mod cordon;
mod deployments;
mod describe;
mod dev;
mod devices;
mod edit;
mod events;
mod exec;
mod init;
mod install;
mod keys;
mod logs;
mod observe;
mod operators;
mod outage;
mod output;
mod ping;
mod pods;
mod printer;
mod progress;
mod provision;
mod records;
mod remote;
mod render;
mod resources;
mod revoke;
mod rollout;
mod secrets;
mod serve;
mod tokens;
mod top;
mod tunnels;
mod upgrade;
mod volumes;
mod wait;

use crate::control::goal::Missed;
use crate::protocol::command::Pods;
use crate::sys::{random, text};
use anyhow::{Context, Result};
pub use args::Args;
use args::{Command, Delete, Describe, Get};
use clap::{CommandFactory, Parser};
use cordon::Verb;
use resources::Kind;
use std::io::{self, Write};
use std::process::ExitCode;

/// As for `curl` and `fleet-agent statuscheck`.
const TIMED_OUT: u8 = 28;

/// An exit code of its own, with anything that there is to say.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
struct Exit(u8, Option<anyhow::Error>);

impl Exit {
    const INTERRUPTED: Self = Self(130, None);
}

pub fn main() -> ExitCode {
    let args = Args::parse();
    random::seed();
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
            let outcome = runtime.block_on(run(args));
            runtime.shutdown_background();
            outcome
        });
    match outcome.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::PipeClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            let code = if matches!(error.downcast_ref(), Some(Missed::Timeout(_))) {
                TIMED_OUT
            } else {
                1
            };
            let Exit(code, error) =
                error.downcast().unwrap_or_else(|error| Exit(code, Some(error)));
            for line in error.map(|error| text::chain(error.as_ref())).unwrap_or_default().lines() {
                let _ = writeln!(io::stderr(), "error: {}", text::escape(line));
            }
            code.into()
        }
    }
}

async fn run(Args { mut connection, command }: Args) -> Result<()> {
    // That command's `--replicas` is its own.
    connection.replicas.take_if(|_| matches!(command, Command::Scale(_)));
    let target = || connection.target();
    match command {
        Command::Get(Get::Devices(args)) => devices::get(&target()?, args).await,
        Command::Get(Get::Events(args)) => events::get(&target()?, args).await,
        Command::Describe(Describe::Device { id }) => describe::device(&target()?, &id).await,
        Command::Delete(Delete::Device { ids }) => devices::delete(&target()?, &ids).await,
        Command::Apply(args) => apply::run(&target()?, args).await,
        Command::Get(Get::Deployments(args)) => deployments::get(&target()?, args).await,
        Command::Get(Get::Pods(args)) => pods::get(&target()?, args).await,
        Command::Get(Get::Secrets(args)) => secrets::list(&target()?, args).await,
        Command::Describe(Describe::Deployment { name, device: Some(id) }) => {
            describe::pods(
                &target()?,
                &id,
                &Pods { deployment: name, container: None, replica: None },
            )
            .await
        }
        Command::Describe(Describe::Pod { words }) => {
            let (id, pods) = remote::place(&words)?;
            describe::pods(&target()?, &id, &pods.context("name the deployment after the device")?)
                .await
        }
        Command::Describe(Describe::Deployment { name, device: None }) => {
            describe::deployment(&target()?, &name).await
        }
        Command::Delete(Delete::Deployment(args)) => deployments::delete(&target()?, args).await,
        Command::Delete(Delete::Pod { words }) => pods::delete(&target()?, &words).await,
        Command::Delete(Delete::Volumes(args)) => volumes::delete(&target()?, args).await,
        Command::Get(Get::Services(args)) => resources::get(&target()?, Kind::Services, args).await,
        Command::Get(Get::Configs(args)) => resources::get(&target()?, Kind::Configs, args).await,
        Command::Get(Get::Autoscalers(args)) => {
            resources::get(&target()?, Kind::Autoscalers, args).await
        }
        Command::Logs(args) => logs::run(&target()?, args).await,
        Command::Exec(args) => exec::run(target(), args).await,
        Command::Top(top) => top::run(&target()?, top).await,
        Command::Wait(args) => wait::run(&target()?, args).await,
        Command::Scale(args) => edit::scale(&target()?, args).await,
        Command::Autoscale(args) => edit::autoscale(&target()?, args).await,
        Command::Patch(args) => edit::patch(&target()?, args).await,
        Command::Set(command) => edit::set(&target()?, command).await,
        Command::Drain(args) => cordon::run(&target()?, Verb::Drain, args).await,
        Command::Pause(args) => cordon::run(&target()?, Verb::Pause, args).await,
        Command::Uncordon(args) => cordon::run(&target()?, Verb::Uncordon, args).await,
        Command::Reboot { id } => cordon::reboot(&target()?, &id).await,
        Command::Observe(args) => observe::run(&target()?, args).await,
        Command::Act(args) => act::run(&target()?, args).await,
        Command::Rollout(command) => rollout::run(&target()?, command).await,
        Command::Upgrade(args) => upgrade::run(&target()?, args).await,
        Command::Label(command) => records::label(&target()?, command).await,
        Command::Var(command) => records::var(&target()?, command).await,
        Command::Secret(command) => secrets::run(&target()?, command).await,
        Command::Backup(args) => backup::backup(&target()?, args).await,
        Command::Restore(args) => backup::restore(&connection.context()?, args).await,
        Command::Get(Get::Tunnels(args)) => tunnels::get(&connection, args).await,
        Command::PortForward(args) => tunnels::forward(&connection, args).await,
        Command::Connect(args) => tunnels::connect(&connection, args).await,
        Command::Init(args) => init::run(&connection, args),
        Command::Device(command) => provision::run(&connection, command).await,
        Command::Token(command) => tokens::run(&connection, command).await,
        Command::Operator(command) => operators::run(&connection, command).await,
        Command::Key(command) => keys::run(&connection, command).await,
        Command::Ping(args) => ping::run(&target()?, args).await,
        Command::Install(args) => install::run(&connection, args).await,
        Command::Render(command) => render::run(&connection, command).await,
        Command::Serve(args) => serve::run(&connection, args).await,
        Command::Context(command) => context::run(command, &connection),
        Command::Dev(args) => dev::run(args).await,
        Command::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "fleetctl", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}
