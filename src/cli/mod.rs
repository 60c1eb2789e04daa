//! `fleetctl`: arguments in, text out. The work itself is in `control`.

mod apply;
mod args;
mod backup;
mod confirm;
mod connection;
mod context;
mod deployments;
mod describe;
mod dev;
mod devices;
mod events;
mod init;
mod install;
mod keys;
mod operators;
mod outage;
mod output;
mod ping;
mod pods;
mod progress;
mod provision;
mod records;
mod render;
mod revoke;
mod rollout;
mod secrets;
mod serve;
mod tokens;
mod tunnels;
mod upgrade;

use crate::sys::{random, text};
use anyhow::Result;
pub use args::Args;
use args::{Command, Delete, Describe, Get};
use clap::{CommandFactory, Parser};
use std::io::{self, Write};
use std::process::ExitCode;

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
            for line in text::chain(error.as_ref()).lines() {
                let _ = writeln!(io::stderr(), "error: {}", text::escape(line));
            }
            ExitCode::FAILURE
        }
    }
}

async fn run(Args { connection, command }: Args) -> Result<()> {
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
        Command::Describe(Describe::Deployment { name }) => {
            describe::deployment(&target()?, &name).await
        }
        Command::Delete(Delete::Deployment(args)) => deployments::delete(&target()?, args).await,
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
