//! `fleetctl`. Each command parses its arguments, calls `control::ops`, and prints the result.

mod act;
mod admin;
mod args;
mod dev;
mod device;
mod flags;
mod help;
mod ui;
mod workload;

pub use args::Args;

use crate::control::ops::device::CordonAction;
use crate::protocol::command::Pods;
use crate::sys::random;
use act::observe;
use admin::{
    audit, backup, context, controller, export, gc, init, install, keys, oidc, operators,
    provision, render, serve, tokens,
};
use anyhow::Result;
use args::{Command, Delete, Describe, Get};
use clap::{CommandFactory, Parser};
use device::{cordon, events, list, ping, reboot, records, ssh, tunnels, upgrade};
use flags::connection::ConnectionFlags;
use flags::words;
use std::process::ExitCode;
use ui::{failure, output};
use workload::resources::Kind;
use workload::{
    apply, cp, deployments, describe, edit, exec, images, logs, pods, resources, rollout, secrets,
    top, volumes, wait,
};

pub fn main() -> ExitCode {
    let args = Args::parse();
    random::seed();
    // The others have a log.
    let _printing = (!matches!(args.command, Command::Serve(_) | Command::Controller(_)))
        .then(ui::notices::print_lost_entries);
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
            let outcome = runtime.block_on(run(args));
            runtime.shutdown_background();
            outcome
        });
    match outcome.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(error),
    }
}

async fn run(Args { connection, command }: Args) -> Result<()> {
    let has_no_fleet =
        !connection.names_server() && connection.saved().is_ok_and(|one| one.is_none());
    let outcome = dispatch(connection, command).await;
    outcome.map_err(|error| if has_no_fleet { failure::without_context(error) } else { error })
}

async fn dispatch(connection: ConnectionFlags, command: Command) -> Result<()> {
    let target = || connection.target();
    match command {
        Command::Get(Get::Devices(args)) => list::get(&target()?, args).await,
        Command::Get(Get::Events(args)) => events::get(&target()?, args).await,
        Command::Describe(Describe::Device { id }) => device::describe::run(&target()?, &id).await,
        Command::Delete(Delete::Device { ids }) => list::delete(&target()?, &ids).await,
        Command::Apply(args) => apply::run(target(), args).await,
        Command::Diff(args) => apply::diff(target(), args).await,
        Command::Get(Get::Deployments(args)) => deployments::get(&target()?, args).await,
        Command::Get(Get::Pods(args)) => pods::get(&target()?, args).await,
        Command::Get(Get::Images(args)) => images::get(&target()?, args).await,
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
            let (id, pods) = words::device_and_pods(&words)?;
            describe::pods(&target()?, &id, &pods).await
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
        Command::Drain(args) => cordon::run(&target()?, CordonAction::Drain, args).await,
        Command::Pause(args) => cordon::run(&target()?, CordonAction::Pause, args).await,
        Command::Uncordon(args) => cordon::run(&target()?, CordonAction::Uncordon, args).await,
        Command::Reboot(args) => reboot::run(&target()?, args).await,
        Command::Cp(args) => cp::run(&target()?, args).await,
        Command::Ssh(args) => ssh::run(&connection, args).await,
        Command::Observe(args) => observe::run(&target()?, args).await,
        Command::Act(args) => act::run(&target()?, args).await,
        Command::Rollout(command) => rollout::run(&target()?, command).await,
        Command::Upgrade(args) => upgrade::run(&target()?, args).await,
        Command::Label(command) => records::label(&target()?, command).await,
        Command::Var(command) => records::var(&target()?, command).await,
        Command::Secret(command) => secrets::run(&target()?, command).await,
        Command::Backup(args) => backup::backup(&target()?, args).await,
        Command::Restore(args) => backup::restore(&connection.context()?, args).await,
        Command::Export(args) => export::run(&target()?, args).await,
        Command::Gc(args) => gc::run(&target()?, args).await,
        Command::Get(Get::Tunnels(args)) => tunnels::get(&connection, args).await,
        Command::PortForward(args) => tunnels::forward(&connection, args).await,
        Command::Connect(args) => tunnels::connect(&connection, args).await,
        Command::Init(args) => init::run(&connection, args).await,
        Command::Device(command) => provision::run(&connection, command).await,
        Command::Token(command) => tokens::run(&connection, command).await,
        Command::Oidc(command) => oidc::run(&connection, command).await,
        Command::Operator(command) => operators::run(&connection, command).await,
        Command::Whoami { output } => operators::whoami(&target()?, output).await,
        Command::Audit(args) => audit::run(&connection, args).await,
        Command::Key(command) => keys::run(&connection, command).await,
        Command::Ping(args) => ping::run(&target()?, args).await,
        Command::Install(args) => install::run(&connection, args).await,
        Command::Render(command) => render::run(&connection, command).await,
        Command::Serve(args) => serve::run(&connection, args).await,
        Command::Controller(args) => controller::run(&connection, args).await,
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
