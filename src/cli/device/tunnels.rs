//! `fleetctl port-forward`, `connect` and `get tunnels`.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::gateway::GatewayFlags;
use crate::cli::flags::words;
use crate::cli::ui::output::{self, Format, Table};
use crate::net::http::{self, ListenAddr};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::limits;
use crate::sys::signals::Signals;
use crate::tunnel::operator::{Break, Error, Operator};
use anyhow::{Context, Result};
use std::io::{ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

#[derive(Debug, clap::Args)]
pub struct ForwardArgs {
    device: DeviceId,
    /// A target's name, after the local PORT or IP:PORT to listen on [default: any port of 127.0.0.1]
    #[arg(required = true, value_name = "[LOCAL:]TARGET", value_parser = parse_forward)]
    targets: Vec<(ListenAddr, TargetName)>,
    #[command(flatten)]
    gateway: GatewayFlags,
}

#[derive(Debug, clap::Args)]
pub struct ConnectArgs {
    device: DeviceId,
    target: TargetName,
    #[command(flatten)]
    gateway: GatewayFlags,
}

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    #[command(flatten)]
    gateway: GatewayFlags,
}

fn parse_forward(given: &str) -> Result<(ListenAddr, TargetName), String> {
    let (local, target) = given.rsplit_once(':').unwrap_or(("", given));
    Ok((words::local_address(if local.is_empty() { "0" } else { local })?, target.parse()?))
}

pub(crate) async fn forward(connection: &ConnectionFlags, args: ForwardArgs) -> Result<()> {
    let operator = Arc::new(args.gateway.operator(connection)?);
    let mut signals = Signals::catch()?;
    limits::allow_many_files();
    let mut listeners = JoinSet::new();
    for (local, target) in args.targets {
        operator.probe(&args.device, &target).await?;
        let listener = http::listen_for_visitors(local)
            .await
            .with_context(|| format!("can't listen on {local}"))?;
        output::print(format_args!(
            "Forwarding from {} -> {}/{target}",
            listener.local_addr()?,
            args.device
        ))?;
        listeners.spawn(accept(listener, operator.clone(), args.device.clone(), target));
    }
    signals.next().await;
    Ok(())
}

async fn accept(
    listener: TcpListener,
    operator: Arc<Operator>,
    device: DeviceId,
    target: TargetName,
) {
    let serve = |socket, _| {
        let operator = operator.clone();
        let device = device.clone();
        let target = target.clone();
        async move {
            match operator.forward(socket, &device, &target).await {
                // Browsers reset connections all the time.
                Ok(()) | Err(Error::Stream(Break::Local(_))) => {}
                Err(error) => output::note(format_args!("{device}/{target}: {error}")),
            }
        }
    };
    http::for_each_visitor(listener, serve).await;
}

pub(crate) async fn connect(connection: &ConnectionFlags, args: ConnectArgs) -> Result<()> {
    // The standard handle would hold output back until a line ends, and could not be closed to
    // pass the target's half-close on.
    let output = tokio::fs::File::from_std(std::io::stdout().as_fd().try_clone_to_owned()?.into());
    rustix::stdio::dup2_stdout(std::fs::File::create("/dev/null")?)?;
    let operator = args.gateway.operator(connection)?;
    let is_typed = std::io::stdin().is_terminal();
    // ssh hangs up as soon as the output closes, which must not cut off the error that says why.
    let mut hangups = signal(SignalKind::hangup())?;
    let outcome = tokio::select! {
    biased;
    outcome = operator.pipe(tokio::io::stdin(), is_typed, output, &args.device, &args.target) => outcome,
    _ = hangups.recv() => Ok(()),
    };
    match outcome {
        Err(Error::Stream(Break::Local(error))) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub(crate) async fn get(connection: &ConnectionFlags, args: GetArgs) -> Result<()> {
    let tunnels = args.gateway.operator(connection)?.tunnels().await?;
    if args.output == Format::Json {
        return output::json(&tunnels);
    }
    const COLUMNS: [&str; 10] = [
        "DEVICE",
        "AGE",
        "FROM",
        "STREAMS",
        "TARGETS",
        "TO DEVICE",
        "FROM DEVICE",
        "SESSIONS",
        "VERSION",
        "EXPIRES",
    ];
    let mut table =
        Table::listing(args.output, if args.output.is_wide() { &COLUMNS } else { &COLUMNS[..5] });
    for one in tunnels {
        table.row([
            one.device_id.to_string(),
            humantime::parse_rfc3339(&one.since)
                .map(|since| output::age(since, SystemTime::now()))
                .unwrap_or_default(),
            one.address.ip().to_string(),
            one.streams.to_string(),
            output::join(&one.targets),
            output::bytes(one.bytes_to_device),
            output::bytes(one.bytes_from_device),
            one.sessions.to_string(),
            one.agent_version,
            one.certificate_expires,
        ]);
    }
    table.print_or("No tunnels. On a device, `fleet-agent doctor` tells why.")
}
