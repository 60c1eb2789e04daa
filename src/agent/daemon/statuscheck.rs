//! `fleet-agent statuscheck`: asks the gateway about this device until it is satisfied.

use super::{EXIT_CONFIG, Failure};
use crate::config::tunnel::Access;
use crate::net::address::HttpsUrl;
use crate::sys::text;
use crate::tunnel::device::renewal;
use crate::tunnel::dial;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use tokio::time::{Instant, sleep_until, timeout_at};

/// curl's code for a timeout, which scripts written for cloud-connect expect.
const EXIT_TIMEOUT: u8 = 28;
/// What the first attempt gets, however short the wait.
const ONE_ATTEMPT: Duration = Duration::from_secs(20);
const LONGEST: Duration = Duration::from_hours(24 * 365);

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The gateway
    #[arg(short, long)]
    url: HttpsUrl,
    /// The device's PEM file. It may be a pipe
    #[arg(long, value_name = "PEM")]
    cert: PathBuf,
    /// Trust only this authority, rather than the PEM's or the system's
    #[arg(long, value_name = "FILE")]
    ca_crt: Option<PathBuf>,
    /// Keep asking for this many seconds
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = text::duration)]
    wait: Duration,
    /// Seconds between attempts
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = text::duration)]
    interval: Duration,
    /// Being connected is enough, whether or not the targets answer
    #[arg(long)]
    connected: bool,
}

pub(super) async fn run(args: &Args) -> Result<ExitCode, Failure> {
    let say =
        |line: &str| drop(writeln!(io::stderr(), "{}", text::escape(&text::shorten(line, 1000))));
    let access =
        Access { url: args.url.clone(), identity: args.cert.clone(), ca: args.ca_crt.clone() };
    let Ok(keys) =
        renewal::usable(&access).await.inspect_err(|error| say(&format!("error: {error}")))
    else {
        return Ok(EXIT_CONFIG.into());
    };
    let path = if args.connected { "/statuscheck?connected" } else { "/statuscheck" };
    let deadline = Instant::now() + args.wait.min(LONGEST);
    let (mut cut_off, mut said) =
        (if args.wait.is_zero() { deadline + ONE_ATTEMPT } else { deadline }, String::new());
    while let Ok(answer) = timeout_at(cut_off, dial::get(&access.url, &keys, path)).await {
        let reason = match answer {
            Ok((status, body)) if status.is_success() && body == b"OK" => {
                let _ = writeln!(io::stdout(), "OK");
                return Ok(ExitCode::SUCCESS);
            }
            Ok((_, body)) => String::from_utf8_lossy(&body).trim().into(),
            Err(error) => error.to_string(),
        };
        if reason != said {
            say(&reason);
            said = reason;
        }
        if Instant::now() >= deadline {
            break;
        }
        // The last attempt is made at the deadline, and needs a moment.
        cut_off = deadline + Duration::from_secs(2);
        sleep_until(
            deadline.min(Instant::now() + args.interval.clamp(Duration::from_millis(50), LONGEST)),
        )
        .await;
    }
    say("error: time ran out");
    Ok(EXIT_TIMEOUT.into())
}
