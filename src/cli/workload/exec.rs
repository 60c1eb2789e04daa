//! `fleetctl exec`.

use crate::cli::flags::job::JobFlags;
use crate::cli::flags::words;
use crate::cli::ui::failure::Exit;
use crate::cli::ui::jobs;
use crate::cli::ui::printer::{self, Style};
use crate::control::ops::remote::{Job, Remote, Scope, Task as JobTask};
use crate::control::store::target::Target;
use crate::protocol::command::{Exec, Input, MAX_INPUT_BYTES, Pods, Screen};
use crate::protocol::names::ContainerName;
use crate::protocol::selector::Selector;
use crate::protocol::stored::Blob;
use crate::sys::task::Task;
use anyhow::{Result, bail, ensure};
use rustix::termios::{self, OptionalActions, Termios};
use std::io::{self, IsTerminal};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// The exit code when fleetctl itself fails. podman and Docker use it too, and few commands do.
const OWN_FAILURE: u8 = 125;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "fleetctl exec ID DEPLOYMENT[/CONTAINER[/REPLICA]] [-it] -- COMMAND...\n       fleetctl exec -l SELECTOR DEPLOYMENT[/CONTAINER[/REPLICA]] -- COMMAND..."
)]
pub struct Args {
    /// The device, unless -l is given, and the pod. Without a replica, the first that runs
    #[arg(required = true, num_args = 1..=2, value_name = "WORD")]
    words: Vec<String>,
    /// On every device with these labels that has the deployment
    #[arg(short = 'l', long, conflicts_with_all = ["stdin", "tty"])]
    selector: Option<Selector>,
    /// In place of /CONTAINER
    #[arg(short, long)]
    container: Option<ContainerName>,
    /// Pass standard input on
    #[arg(short = 'i', long, alias = "interactive")]
    stdin: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[arg(last = true, required = true, value_name = "COMMAND")]
    argv: Vec<String>,
    #[command(flatten)]
    job: JobFlags,
}

/// The terminal passes every key on until this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn screen() -> Screen {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin()));
    size.ok()
        .map(|size| (size.ws_row, size.ws_col))
        .filter(|(rows, _)| *rows > 0)
        .unwrap_or((24, 80))
}

async fn pass_stdin(inputs: mpsc::Sender<Input>) {
    let mut stdin = tokio::io::stdin();
    let mut buffer = vec![0; MAX_INPUT_BYTES];
    while let Ok(length @ 1..) = stdin.read(&mut buffer).await {
        let _ = inputs.send(Input::Data(Blob(buffer[..length].into()))).await;
    }
    let _ = inputs.send(Input::End).await;
}

async fn pass_sizes(inputs: mpsc::Sender<Input>) {
    let Ok(mut changes) = signal(SignalKind::window_change()) else { return };
    while changes.recv().await.is_some() {
        let _ = inputs.send(Input::Resize(screen())).await;
    }
}

pub(crate) async fn run(target: Result<Target>, args: Args) -> Result<()> {
    match async { attend(&target?, args).await }.await {
        Ok(0) => Ok(()),
        Ok(code) => Err(Exit(code, None).into()),
        Err(error) => Err(Exit(OWN_FAILURE, Some(error)).into()),
    }
}

async fn attend(target: &Target, args: Args) -> Result<u8> {
    if let Some(selector) = args.selector {
        let [pods] = &args.words[..] else {
            bail!("name the devices either by id or with -l SELECTOR")
        };
        let pods: Pods = pods.parse().map_err(anyhow::Error::msg)?;
        let task =
            JobTask::Exec(Pods { container: args.container.or(pods.container), ..pods }, args.argv);
        let job = Job::prepare(target, &Scope::Matching(selector), task).await?;
        let has_succeeded =
            jobs::run(&job, args.job.pace(32, Duration::from_mins(1)), args.job.output, "ok")
                .await?;
        return Ok((!has_succeeded).into());
    }
    let (id, pods) = words::device_and_pods(&args.words)?;
    ensure!(
        !(args.stdin && args.tty) || io::stdin().is_terminal(),
        "standard input is not a terminal; leave out -t"
    );
    let remote = Remote::one(target, &id).await?;
    let exec = Exec { argv: args.argv, stdin: args.stdin, tty: args.tty.then(screen) };
    let pods = Pods { container: args.container.or(pods.container), ..pods };
    let _raw = (args.stdin && args.tty).then(Raw::enter).transpose()?;
    let (inputs, input) = mpsc::channel(1);
    let _feeders = [
        args.stdin.then(|| Task::spawn(pass_stdin(inputs.clone()))),
        args.tty.then(|| Task::spawn(pass_sizes(inputs))),
    ];
    let style = Style { raw: args.tty, ..Style::default() };
    let running =
        printer::run(style, async |pieces| Ok(remote.exec(pods, exec, input, &pieces).await?));
    Ok(match running.await? {
        (_, true) => Exit::INTERRUPTED.0,
        (Some(code), _) => code.try_into().unwrap_or(u8::MAX),
        // The reader closed the pipe.
        (None, _) => 0,
    })
}
