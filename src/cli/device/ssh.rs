//! `fleetctl ssh`: the user's own ssh, with `fleetctl connect` as its proxy.

use crate::cli::flags::connection::ConnectionFlags;
use crate::cli::flags::gateway::GatewayFlags;
use crate::cli::ui::output;
use crate::protocol::names::{DeviceId, TargetName};
use crate::tunnel::operator::Operator;
use anyhow::{Context, Error, Result};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example: fleetctl ssh pi@till-07 -- -L 8080:localhost:80 uptime")]
pub struct Args {
    #[arg(value_name = "[USER@]ID")]
    destination: String,
    /// For ssh: its options, and then any command
    #[arg(trailing_var_arg = true, value_name = "WORD")]
    words: Vec<String>,
    /// The device's target that leads to its sshd
    #[arg(long, default_value = "ssh")]
    target: TargetName,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub(crate) async fn run(connection: &ConnectionFlags, args: Args) -> Result<()> {
    let (user, id) = args
        .destination
        .rsplit_once('@')
        .map_or((None, &*args.destination), |(user, id)| (Some(user), id));
    let id: DeviceId = id.parse().map_err(Error::msg)?;
    let access = args.gateway.access(connection)?;
    // ssh would only say that the connection was closed.
    let probed = Operator::new(access.clone()).probe(&id, &args.target).await;
    if probed.is_err() && args.gateway.names_identity() {
        output::note(
            "note: -i here is your identity for the gateway; a key for ssh goes last, as in `-- -i KEY`",
        );
    }
    probed?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut proxy = vec![
        text(&std::env::current_exe()?),
        "connect".into(),
        id.to_string(),
        args.target.to_string(),
    ];
    proxy.extend([
        format!("--url={}", access.url),
        format!("--identity={}", text(&access.identity)),
    ]);
    proxy.extend(access.ca.map(|ca| format!("--ca-crt={}", text(&ca))));
    // ssh fills in `%h` and the like, and then hands the line to a shell.
    let proxy = shlex::try_join(proxy.iter().map(String::as_str))?.replace('%', "%%");
    let mut ssh = Command::new("ssh");
    ssh.arg("-o")
        .arg(format!("ProxyCommand={proxy}"))
        .args(user.iter().flat_map(|user| ["-l", user]));
    Err(ssh.arg(id.as_str()).args(&args.words).exec()).context("can't run ssh")
}
