//! `fleetctl port-forward`, `connect` and `get tunnels`.

use super::connection::{self, file};
use super::output::{self, Format, Table};
use crate::config::tunnel::Access;
use crate::net::address::HttpsUrl;
use crate::net::expiry::{self, Expiries};
use crate::net::http::{self, ListenAddr};
use crate::protocol::names::{DeviceId, TargetName};
use crate::sys::limits;
use crate::sys::signals::Signals;
use crate::tunnel::operator::{Break, Error, Operator};
use anyhow::{Context, Result, bail};
use std::io::{ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Gateway")]
#[group(id = "gateway-access")]
pub struct Flags {
    /// The gateway [default: the saved context's]
    #[arg(short, long, env = "FLEETCTL_GATEWAY")]
    url: Option<HttpsUrl>,
    /// An operator's certificate and key [default: the saved context's]
    #[arg(short, long, value_name = "PEM", env = "FLEETCTL_IDENTITY", value_parser = file())]
    identity: Option<PathBuf>,
    /// Trust only this authority, rather than the PEM's or the system's
    #[arg(long, value_name = "FILE", value_parser = file())]
    ca_crt: Option<PathBuf>,
}

impl Flags {
    pub fn over(&self, saved: Option<Access>) -> Result<Option<Access>> {
        let (url, identity, ca) = saved
            .map(|saved| (Some(saved.url), Some(saved.identity), saved.ca))
            .unwrap_or_default();
        match (self.url.clone().or(url), self.identity.clone().or(identity)) {
            (Some(url), Some(identity)) => {
                Ok(Some(Access { url, identity, ca: self.ca_crt.clone().or(ca) }))
            }
            (None, None) => Ok(None),
            _ => bail!("--url and --identity go together"),
        }
    }

    fn operator(&self, connection: &connection::Flags) -> Result<Operator> {
        let access = self.over(connection.saved()?.and_then(|context| context.gateway))?;
        let own = access
            .as_ref()
            .filter(|access| access.identity.is_file())
            .and_then(|access| expiry::of_chain(&access.identity));
        let ends = Expiries(own.map(|end| ("operator", end)).into_iter().collect());
        ends.warning(SystemTime::now()).iter().for_each(|warning| {
            output::note(format_args!("warning: {warning}; ask for a new one"))
        });
        Ok(Operator::new(
            access.context(
                "no gateway is known; run `fleetctl init`, or pass --url and --identity. A read-only operator has none",
            )?,
        ))
    }
}

#[derive(Debug, clap::Args)]
pub struct ForwardArgs {
    device: DeviceId,
    /// A target's name, after the local PORT or IP:PORT to listen on [default: any port of 127.0.0.1]
    #[arg(required = true, value_name = "[LOCAL:]TARGET", value_parser = parse_forward)]
    targets: Vec<(ListenAddr, TargetName)>,
    #[command(flatten)]
    gateway: Flags,
}

#[derive(Debug, clap::Args)]
pub struct ConnectArgs {
    device: DeviceId,
    target: TargetName,
    #[command(flatten)]
    gateway: Flags,
}

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    #[command(flatten)]
    gateway: Flags,
}

/// A port alone stays on loopback: whoever can reach the listener can reach the device.
pub fn parse_local(given: &str) -> Result<ListenAddr, String> {
    if given.contains(':') { given.parse() } else { format!("localhost:{given}").parse() }
}

fn parse_forward(given: &str) -> Result<(ListenAddr, TargetName), String> {
    let (local, target) = given.rsplit_once(':').unwrap_or(("", given));
    Ok((parse_local(if local.is_empty() { "0" } else { local })?, target.parse()?))
}

pub async fn forward(connection: &connection::Flags, args: ForwardArgs) -> Result<()> {
    let (operator, mut signals) = (Arc::new(args.gateway.operator(connection)?), Signals::catch()?);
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
    let mut visitors = JoinSet::new();
    loop {
        let (socket, _) = http::accept(&listener).await;
        while visitors.try_join_next().is_some() {}
        let (operator, device, target) = (operator.clone(), device.clone(), target.clone());
        visitors.spawn(async move {
            match operator.forward(socket, &device, &target).await {
                // Browsers reset connections all the time.
                Ok(()) | Err(Error::Stream(Break::Local(_))) => {}
                Err(error) => output::note(format_args!("{device}/{target}: {error}")),
            }
        });
    }
}

pub async fn connect(connection: &connection::Flags, args: ConnectArgs) -> Result<()> {
    // The standard handle would hold output back until a line ends, and could not be closed to
    // pass the target's half-close on.
    let output = tokio::fs::File::from_std(std::io::stdout().as_fd().try_clone_to_owned()?.into());
    rustix::stdio::dup2_stdout(std::fs::File::create("/dev/null")?)?;
    let (operator, is_typed) = (args.gateway.operator(connection)?, std::io::stdin().is_terminal());
    match operator.pipe(tokio::io::stdin(), is_typed, output, &args.device, &args.target).await {
        Err(Error::Stream(Break::Local(error))) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub async fn get(connection: &connection::Flags, args: GetArgs) -> Result<()> {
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
    let mut table = Table::new(if args.output == Format::Wide { &COLUMNS } else { &COLUMNS[..5] });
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
