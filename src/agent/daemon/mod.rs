//! The `fleet-agent` process: its arguments, exit codes, signals, reloads and systemd.

mod doctor;
mod findings;
mod join;
mod keeper;
mod notify;
mod reload;
mod run;
mod statuscheck;
mod tunnel_only;

use crate::config::document::Problems;
use crate::config::{self, Source};
use crate::net::http::ListenAddr;
use crate::sys::{logging, random, text};
use clap::{Parser, Subcommand};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

/// `EX_CONFIG` of sysexits.h. A restart won't help, so a service manager should not try one.
const EXIT_CONFIG: u8 = 78;

const NOT_SET_UP: &str = "this device is not set up yet. Run `fleetctl install USER@HOST` on your \
    own machine, or write that file and start the agent again";

/// Reports this device to its fleet, runs its containers, and keeps its tunnel up.
#[derive(Debug, Parser)]
#[command(
    name = "fleet-agent",
    version = crate::sys::version(),
    after_help = "RUST_LOG sets the log level: error, warn, info (default), debug or trace.
SIGHUP reloads the config. Exit code 78 means a mistake in it.
Packages have the manual in /usr/share/doc/fleet-agent/docs."
)]
pub struct Args {
    /// The config file; config.d/*.toml beside it is read too
    #[arg(short, long, global = true, value_name = "PATH", default_value = config::DEFAULT_PATH)]
    config: PathBuf,

    /// Serve /healthz, /readyz and /metrics here, such as :7777 for all interfaces
    #[arg(long, value_name = "ADDR")]
    debug_addr: Option<ListenAddr>,

    /// How log lines look
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    log_format: logging::Format,

    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    tunnel_only: tunnel_only::Args,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Validate the config and print it as the agent understands it, without secrets
    Check,
    /// Try each step from the config to a working connection, and name the first that fails
    Doctor,
    /// Make this device's keys, and have the hub certify them by a join token
    Enroll(join::Args),
    /// Take a file from `fleetctl export`, for a device without a network. The agent may be running
    Import { file: PathBuf },
    /// Ask the gateway whether this device is connected and ready; exit 28 if time runs out
    Statuscheck(statuscheck::Args),
    /// What fleet-agent-reboot.service runs, as root
    #[command(hide = true)]
    ObeyReboot,
    /// What fleet-agent-host.service runs, as root
    #[command(hide = true)]
    ChangeHost {
        #[arg(long)]
        at_boot: bool,
    },
    /// What fleet-agent-helper.service runs, as root
    #[command(hide = true)]
    Helper,
    /// What the agent runs in a container, to write sent files to its volumes
    #[command(hide = true)]
    Seed {
        #[arg(long)]
        staging: bool,
    },
    /// What fleet-agent-upgrade.service runs, as root
    #[command(hide = true)]
    InstallUpgrade {
        #[arg(long)]
        rehearse: bool,
    },
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Config(#[from] Problems),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn main() -> ExitCode {
    let args = Args::parse();
    random::seed();
    let source = Source::new(&args.config);
    let outcome = match &args.command {
        Some(Command::Check) => check(&source),
        Some(Command::Doctor) => block_on(doctor::examine(&source)),
        Some(Command::Enroll(args)) => block_on(join::once(&source, args)),
        Some(Command::Import { file }) => import(&source, file),
        Some(Command::Statuscheck(args)) => block_on(statuscheck::run(args)),
        Some(Command::Helper) => plain(super::helper::serve()),
        Some(Command::Seed { staging }) => plain(super::seed::run(*staging)),
        Some(Command::ChangeHost { at_boot }) => {
            logging::init(args.log_format);
            let done = if *at_boot {
                super::host_change::settle_at_boot()
            } else {
                super::host_change::apply(&source)
            };
            plain(done)
        }
        Some(Command::ObeyReboot) => plain(super::reboot::obey(&source)),
        Some(Command::InstallUpgrade { rehearse: true }) => {
            plain(super::upgrade::rehearse(&source))
        }
        Some(Command::InstallUpgrade { .. }) => {
            logging::init(args.log_format);
            plain(super::upgrade::install(&source))
        }
        None => {
            logging::init(args.log_format);
            match args.tunnel_only.tunnel() {
                Some(tunnel) => block_on(tunnel_only::until_stopped(tunnel, args.debug_addr)),
                None => block_on(run::until_stopped(source, args.debug_addr)),
            }
        }
    };
    outcome.unwrap_or_else(|failure| {
        let mut words = failure.to_string();
        if args.config == Path::new(config::DEFAULT_PATH)
            && args.config.try_exists().is_ok_and(|exists| !exists)
            && matches!(failure, Failure::Config(_))
        {
            words = format!("{}: no such file; {NOT_SET_UP}", config::DEFAULT_PATH);
        }
        notify::gave_up(words.lines().next().unwrap_or_default());
        for line in words.lines() {
            match args.command {
                None => tracing::error!("{line}"),
                Some(_) => drop(writeln!(io::stderr(), "error: {line}")),
            }
        }
        match failure {
            Failure::Config(_) => EXIT_CONFIG.into(),
            Failure::Io(_) => ExitCode::FAILURE,
        }
    })
}

fn plain(done: std::io::Result<()>) -> Result<ExitCode, Failure> {
    done.map(|()| ExitCode::SUCCESS).map_err(Failure::Io)
}

fn check(source: &Source) -> Result<ExitCode, Failure> {
    match io::stdout().write_all(source.load_with_files()?.effective().as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn import(source: &Source, file: &Path) -> Result<ExitCode, Failure> {
    let refusal = |cause| {
        io::Error::other(text::escape(&format!("{}: {cause}", file.display())).into_owned())
    };
    for line in super::import::command::run(source.load()?, file).map_err(refusal)? {
        let _ = writeln!(io::stdout(), "{}", text::escape(&line));
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on(work: impl Future<Output = Result<ExitCode, Failure>>) -> Result<ExitCode, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(Duration::from_secs(1))
        .build()?;
    let outcome = runtime.block_on(work);
    // Don't wait for a DNS lookup that is stuck on its thread.
    runtime.shutdown_background();
    outcome
}
