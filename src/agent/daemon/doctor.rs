//! `fleet-agent doctor`: the way to the server, one step at a time. It leaves no trace in the
//! fleet's records, so it is safe beside a running agent.

use super::{EXIT_CONFIG, Failure};
use crate::agent::link;
use crate::agent::runtime::facts::Needs;
use crate::agent::runtime::{Podman, Runtime};
use crate::agent::source::{self, Answer};
use crate::config::tunnel::Access as Gateway;
use crate::config::{Config, Source};
use crate::net::nats::{ConnectError, Credentials, Fault, NatsUrl, Notice, Session};
use crate::protocol::condition::HostCode;
use crate::protocol::keys::{self, Key};
use crate::protocol::subjects::{self, Report};
use crate::sys::{clock, random};
use crate::tunnel::device::renewal;
use crate::tunnel::dial::{self, DialError};
use async_nats::HeaderMap;
use async_nats::header::NATS_EXPECTED_STREAM;
use futures_util::StreamExt;
use rustix::fs::Access;
use std::fmt::Display;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

const STEP_DEADLINE: Duration = Duration::from_secs(10);

/// The first thing that is wrong.
struct Finding {
    step: &'static str,
    cause: String,
    fix: &'static str,
}

fn finding(step: &'static str, cause: impl Display, fix: &'static str) -> Finding {
    Finding { step, cause: cause.to_string(), fix }
}

fn say(verdict: &str, step: &str, detail: impl Display) {
    let _ = writeln!(io::stdout(), "{verdict:<5}{step:<12}{detail}");
}

pub(super) async fn examine(source: &Source) -> Result<ExitCode, Failure> {
    let config = match source.load_with_files() {
        Ok(config) => config,
        Err(problems) => {
            problems.to_string().lines().for_each(|line| say("FAIL", "config", line));
            return Ok(EXIT_CONFIG.into());
        }
    };
    let path = source.path().display();
    say(
        "ok",
        "config",
        format_args!("{path}: device {} of fleet {}", config.device_id, config.fleet),
    );
    let mut exit = ExitCode::SUCCESS;
    let mut judge = |outcome| {
        if let Err(Finding { step, cause, fix }) = outcome {
            say("FAIL", step, cause);
            say("", "fix", fix);
            exit = ExitCode::FAILURE;
        }
    };
    if let Some(settings) = &config.enroll {
        let cause = format_args!("this device has not enrolled at {} yet", settings.url);
        judge(Err(finding(
            "enroll",
            cause,
            "`fleet-agent enroll` tries now, and says what is in the way",
        )));
        return Ok(exit);
    }
    let token = examine_provider(&config).await;
    for url in config.nats.urls.iter().filter(|_| token.is_ok()) {
        judge(examine_server(&config, url).await);
    }
    judge(token);
    if let Some(tunnel) = &config.tunnel {
        judge(examine_gateway(&config, &tunnel.access).await);
    }
    if config.runtime_enabled {
        judge(examine_runtime(&config).await);
    }
    if config.takes_deployments() {
        for condition in super::findings::read(&config) {
            let code = HostCode::ALL.iter().find(|code| code.as_str() == condition.code);
            let cause = format!("{}: {}", condition.code, condition.message);
            judge(Err(finding(
                "workloads",
                crate::sys::text::escape(&cause),
                code.map_or("", |code| code.remedy()),
            )));
        }
    }
    Ok(exit)
}

/// Asks for a page, since a tunnel of its own would take the running agent's visitors.
async fn examine_gateway(config: &Config, access: &Gateway) -> Result<(), Finding> {
    let failed = |error: DialError| finding("gateway", error.cause, error.fix);
    let keys = renewal::usable(access).await.map_err(failed)?;
    let (status, body) =
        dial::get(&access.url, &keys, "/statuscheck?connected").await.map_err(failed)?;
    let (name, answer) = (crate::agent::tunnel::name(&keys), String::from_utf8_lossy(&body));
    let reissue = "`fleetctl device add` issues this device's identity";
    let tunnel = match status.as_u16() {
        200 => "up",
        503 => "not up",
        _ => {
            return Err(finding(
                "gateway",
                format_args!("{status}: {}", crate::sys::text::quote(answer.trim())),
                reissue,
            ));
        }
    };
    if name != config.device_id.as_str() {
        return Err(finding(
            "gateway",
            format_args!("the certificate is that of {}", crate::sys::text::quote(&name)),
            reissue,
        ));
    }
    say(
        "ok",
        "gateway",
        format_args!("{} accepts this device, whose tunnel is {tunnel}", access.url),
    );
    Ok(())
}

async fn examine_runtime(config: &Config) -> Result<(), Finding> {
    let podman = Podman::new(config);
    let described = podman.describe().await.map_err(|fault| {
        let fix = "under the package, install podman 4.3 or later and restart fleet-agent; otherwise `systemctl enable --now podman.socket`, with --user for rootless podman";
        finding("podman", crate::sys::text::escape(&fault.to_string()), fix)
    })?;
    say("ok", "podman", described);
    let lacking = podman.look(&Needs { controllers: true, ..Needs::default() }).await.lacking;
    if !lacking.is_empty() {
        let names = Vec::from_iter(lacking).join(" and ");
        say(
            "-",
            "cgroups",
            format_args!("{names} limits can't be kept, so containers run without them"),
        );
        say("", "fix", HostCode::CgroupMissing.remedy());
    }
    // The agent makes the folder when it first has something to save.
    let folder = config.own_state_dir();
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK).map_err(|error| {
        let fix = "give the agent's user that folder, or set state_dir";
        finding("state", format_args!("can't write in {}: {error}", nearest.display()), fix)
    })?;
    say("ok", "state", folder.display());
    Ok(())
}

async fn examine_provider(config: &Config) -> Result<(), Finding> {
    let Credentials::Oidc(oidc) = &config.nats.credentials else { return Ok(()) };
    oidc.renew()
        .await
        .map_err(ConnectError::from)
        .map_err(|error| finding("oidc", error.cause, error.fix))?;
    say("ok", "oidc", format_args!("{} gave this device a token", oidc.provider.issuer));
    if config.root_keys.is_empty() {
        say(
            "-",
            "trust",
            "without [trust] root_keys it checks no signature, and ignores scoped operators",
        );
    }
    Ok(())
}

/// Why the hub refuses this device's token, in its own words.
async fn ask_hub(config: &Config, url: &NatsUrl) -> Finding {
    let subject = format!("{}{}", subjects::WHY, random::token::<16>().unwrap_or_default());
    let mut dial = link::dial(config);
    dial.name += &format!(" {subject}");
    let asking = async {
        let session = Session::open(&config.nats, url, &dial).await.ok()?;
        session.client.subscribe(subject).await.ok()?.next().await
    };
    match timeout(STEP_DEADLINE * 2, asking).await {
        Ok(Some(told)) => {
            let cause =
                format!("the hub refuses the token: {}", String::from_utf8_lossy(&told.payload));
            let fix = "mend that at the provider or in this config; `fleetctl oidc show` has what the hub expects";
            finding("auth", crate::sys::text::escape(&cause), fix)
        }
        _ => finding(
            "auth",
            "the server refuses the token, and no hub says why",
            "check that a hub is up, that `fleetctl oidc show` names this issuer, that NATS was restarted after `oidc enable`, and before nats-server 2.11.2 that this config has the sentinel",
        ),
    }
}

async fn examine_server(config: &Config, url: &NatsUrl) -> Result<(), Finding> {
    // Behind a proxy, the device can do neither by itself.
    if url.hub().is_none() {
        reach(url.address().host(), url.address().port()).await?;
    }
    let started = Instant::now();
    let opened = Session::open(&config.nats, url, &link::dial(config)).await;
    let handshake = started.elapsed();
    let by_oidc = matches!(config.nats.credentials, Credentials::Oidc(_));
    if let Err(error) = &opened {
        match error.fault {
            Fault::Files => return Err(finding("config", &error.cause, error.fix)),
            Fault::Tls => return Err(finding("tls", &error.cause, error.fix)),
            Fault::Dropped if by_oidc => return Err(finding("auth", &error.cause, error.fix)),
            Fault::Unreachable | Fault::Dropped if url.hub().is_some() => {
                return Err(finding("hub", &error.cause, error.fix));
            }
            Fault::Unreachable | Fault::Dropped => {
                let fix =
                    "check that this is NATS' client port, and that the URL's scheme suits it";
                return Err(finding("nats", &error.cause, fix));
            }
            Fault::AuthRejected if by_oidc => return Err(ask_hub(config, url).await),
            Fault::AuthRejected => {}
        }
    }
    let is_offered = opened.as_ref().is_ok_and(|session| session.client.server_info().tls_required);
    match is_offered || url.demands_tls() || config.nats.tls.paths().next().is_some() {
        true => say("ok", "tls", "the server's certificate is valid"),
        false => say("-", "tls", "not required by this config"),
    }
    check_clock()?;
    let mut session = opened.map_err(|error| finding("auth", error.cause, error.fix))?;
    say("ok", "auth", format_args!("{url} let this device in"));
    check_permissions(config, &mut session, handshake).await?;
    if config.takes_deployments() {
        check_plan(config, &session, handshake).await?;
    }
    Ok(())
}

async fn check_plan(
    config: &Config,
    session: &Session,
    handshake: Duration,
) -> Result<(), Finding> {
    let patience = handshake * 4 + Duration::from_secs(1);
    match source::request(&session.client, &config.fleet, &Key::Head, patience).await {
        Ok(_) | Err(Answer::Absent) => {
            say("ok", "plan", "the server answers for this fleet's bucket")
        }
        Err(Answer::Unserved) => {
            let fix = "turn JetStream on, or set the leaf node up as \"Leaf nodes\" in configuration.md says";
            return Err(finding("plan", source::UNSERVED, fix));
        }
        Err(_) => say(
            "-",
            "plan",
            "no answer: nothing has been applied yet, or a leaf node keeps the request to itself",
        ),
    }
    Ok(())
}

/// DNS, then TCP.
async fn reach(host: &str, port: u16) -> Result<(), Finding> {
    let addresses: Vec<SocketAddr> = within_deadline(lookup_host((host, port)))
        .await
        .map_err(|error| {
            finding(
                "dns",
                format_args!("{host}: {error}"),
                "check the host name and /etc/resolv.conf",
            )
        })?
        .collect();
    let shown: Vec<String> = addresses.iter().map(|address| address.ip().to_string()).collect();
    say("ok", "dns", format_args!("{host} is {}", shown.join(", ")));
    let mut failures = Vec::new();
    for address in addresses {
        match within_deadline(TcpStream::connect(address)).await {
            Ok(_) => {
                say("ok", "tcp", format_args!("{address} accepts connections"));
                return Ok(());
            }
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    let fix = "start the server, or check the port and any firewall between";
    Err(finding("tcp", failures.join("; "), fix))
}

async fn within_deadline<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(STEP_DEADLINE, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

fn check_clock() -> Result<(), Finding> {
    let now = SystemTime::now();
    if clock::is_behind(now) {
        let cause = format!("it says {}, before this agent was built", clock::rfc3339(now));
        return Err(finding("clock", cause, "set the clock, or let NTP through (UDP port 123)"));
    }
    say("ok", "clock", clock::rfc3339(now));
    Ok(())
}

async fn check_permissions(
    config: &Config,
    session: &mut Session,
    handshake: Duration,
) -> Result<(), Finding> {
    let lost =
        || finding("permissions", "the server closed the connection", "see the server's log");
    // The header keeps these empty messages out of the streams.
    let mut headers = HeaderMap::new();
    headers.insert(NATS_EXPECTED_STREAM, "none");
    for report in [Report::Info, Report::Event] {
        let subject = report.subject(&config.fleet, &config.device_id);
        let sent = session.client.publish_with_headers(subject, headers.clone(), "".into()).await;
        sent.map_err(|_| lost())?;
    }
    let followed = [Key::Device(config.device_id.clone())]
        .into_iter()
        .chain(config.takes_deployments().then_some(Key::Plan))
        .chain(config.root_keys.first().map(|_| Key::Trust));
    let (client, inbox) = (session.client.clone(), session.client.new_inbox());
    let mut subjects = vec![
        subjects::roll_call(&config.fleet),
        subjects::command(&config.fleet, &config.device_id, "*"),
        inbox.clone(),
    ];
    for key in followed {
        subjects.push(keys::republished(&config.fleet, &key));
        let asked = client.publish_with_reply(
            keys::direct_get(&config.fleet, &key),
            inbox.clone(),
            "".into(),
        );
        asked.await.map_err(|_| lost())?;
    }
    let mut held = Vec::new();
    for subject in subjects {
        held.push(client.subscribe(subject).await.map_err(|_| lost())?);
    }
    // The server speaks up only to refuse. The handshake shows how long that could take.
    match timeout(handshake * 2 + Duration::from_millis(500), session.notice()).await {
        Ok(Notice::Denied(words)) => {
            let words = crate::sys::text::escape(&words);
            Err(finding("permissions", words, "allow that subject for this user on the server"))
        }
        Ok(Notice::Ended) => Err(lost()),
        Err(_) => {
            say("ok", "permissions", "the server refuses none of this device's subjects");
            Ok(())
        }
    }
}
