//! `fleetctl secret`. No command prints a value.

use crate::cli::flags::rollout::RolloutFlags;
use crate::cli::flags::wait::WaitFlags;
use crate::cli::ui::output::{self, Format, Table};
use crate::cli::ui::terminal::Terminal;
use crate::control::ops;
use crate::control::ops::secrets::{SecretChanged, SecretSummary, SetSecret};
use crate::control::rollout::propose::RolloutOptions;
use crate::control::store::target::Target;
use crate::protocol::names::{DeviceId, SecretName};
use crate::protocol::stored::{Blob, MAX_SECRET_BYTES};
use crate::sys::secret::Secret;
use crate::sys::text;
use anyhow::{Context, Error, Result, bail};
use serde_json::json;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Set a secret from standard input or a file. Deployments that use it get a new version, through their waves
    Set(Box<SetArgs>),
    /// List secrets, without their values
    List(ListArgs),
    /// Erase a secret
    Delete {
        name: SecretName,
        /// This device's own, rather than the fleet's
        #[arg(short, long, value_name = "ID")]
        device: Option<DeviceId>,
    },
}

#[derive(Debug, clap::Args)]
pub struct SetArgs {
    // Parsed later, since clap would echo a NAME=VALUE given by mistake.
    #[arg(value_name = "NAME")]
    name: Secret,
    /// The value itself. Others on this machine can see it, so prefer standard input
    #[arg(value_name = "VALUE", conflicts_with = "from_file")]
    value: Option<Secret>,
    /// Read the value from this file
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// For this device alone, in place of the fleet's
    #[arg(short, long, value_name = "ID", conflicts_with_all = ["wait", "timeout"])]
    device: Option<DeviceId>,
    /// Keep the line end of a one-line value
    #[arg(long)]
    raw: bool,
    /// Don't wait for devices' update windows
    #[arg(long, conflicts_with = "device")]
    now: bool,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    rollout: RolloutFlags,
}

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only the fleet's, and this device's
    #[arg(short, long, value_name = "ID")]
    device: Option<DeviceId>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<()> {
    match command {
        Command::Set(args) => set(target, *args).await,
        Command::List(args) => list(target, args).await,
        Command::Delete { name, device } => {
            let name = ops::secrets::whole_name(target, &name)?;
            ops::secrets::delete(target, &name, device.as_ref()).await?;
            output::print(format_args!("secret {name} deleted {}", scope(device.as_ref())))
        }
    }
}

fn scope(device: Option<&DeviceId>) -> String {
    device.map_or("for the fleet".into(), |id| format!("for {id}"))
}

async fn set(target: &Target, args: SetArgs) -> Result<()> {
    if args.name.expose().contains('=') {
        bail!("give the name alone, and the value on standard input");
    }
    let name: SecretName = args.name.expose().parse().map_err(Error::msg)?;
    let name = ops::secrets::whole_name(target, &name)?;
    let value = read_value(&args, &name)?;
    let rollout = RolloutOptions { now: args.now, ..args.rollout.options()? };
    let request = SetSecret { name: name.clone(), value, device: args.device.clone(), rollout };
    let terminal = &mut Terminal::default();
    let Some(SecretChanged { used_by, pending }) =
        ops::secrets::set(target, request, terminal).await?
    else {
        return output::print(format_args!("secret {name} unchanged"));
    };
    let used = match used_by.is_empty() {
        true => String::new(),
        false => format!("; used by {}", output::join(&used_by)),
    };
    output::print(format_args!("secret {name} set {}{used}", scope(args.device.as_ref())))?;
    args.wait.finish(pending, terminal).await
}

fn read_value(args: &SetArgs, name: &SecretName) -> Result<Blob> {
    let limit = MAX_SECRET_BYTES as u64;
    let bytes = match (&args.value, &args.from_file) {
        (Some(value), _) => value.expose().into(),
        (_, Some(path)) => File::open(path)
            .and_then(|file| text::read_limited(file, limit))
            .with_context(|| path.display().to_string())?,
        _ if io::stdin().is_terminal() => {
            rpassword::prompt_password(format!("Value of {name}: "))?.into_bytes()
        }
        _ => text::read_limited(io::stdin(), limit).context("standard input")?,
    };
    match if args.raw { bytes } else { one_line(&bytes).unwrap_or(bytes) } {
        none if none.is_empty() => bail!("the value is empty; is a variable unset?"),
        bytes => Ok(Blob(bytes)),
    }
}

/// A password as an editor or `echo` saved it, without what they added. Anything else is exact.
fn one_line(bytes: &[u8]) -> Option<Vec<u8>> {
    let is_text = str::from_utf8(bytes).is_ok_and(|text| !text.contains('\0'))
        || bytes.starts_with(&[0xff, 0xfe]);
    let decoded = text::decode(bytes);
    let line = decoded.trim_end_matches('\n');
    let odd = |c: char| (c.is_control() && c != '\t') || c == char::REPLACEMENT_CHARACTER;
    // Random bytes can pass for UTF-16, but hardly for ASCII in UTF-16.
    (is_text && !line.contains(odd) && (bytes.first() != Some(&0xff) || line.is_ascii()))
        .then(|| line.into())
}

pub(crate) async fn list(target: &Target, args: ListArgs) -> Result<()> {
    let all = ops::secrets::list(target, args.device.as_ref()).await?;
    if args.output == Format::Json {
        let objects = all.iter().map(|SecretSummary { name, device, version, used_by }| {
            json!({ "name": name, "device_id": device, "version": version, "used_by": used_by })
        });
        return output::json(&objects.collect::<Vec<_>>());
    }
    let mut table = Table::listing(args.output, &["NAME", "DEVICE", "SET", "USED BY"]);
    for SecretSummary { name, device, version, used_by } in all {
        let owner = device.map_or("(all)".into(), |id| id.to_string());
        table.row([name.to_string(), owner, output::timestamp(version), output::join(used_by)]);
    }
    table.print_or("No secrets. `fleetctl secret set NAME` sets one.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_single_line_of_text_is_trimmed() {
        for saved in [&b"pa ss\n"[..], b"\xef\xbb\xbfpa ss\r\n", b"\xff\xfep\0a\0 \0s\0s\0\r\0\n\0"]
        {
            assert_eq!(one_line(saved).unwrap(), b"pa ss");
        }
        for exact in [&b"a\nb\n"[..], b"\x80\n", b"a\0\n", b"\xff\xfe\x12\x34"] {
            assert_eq!(one_line(exact), None);
        }
    }
}
