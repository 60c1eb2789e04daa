//! The few things that healing needs of the host and podman's API doesn't offer. An agent that is
//! root, or whose podman is rootless, does them itself. The sandboxed one asks
//! `fleet-agent-helper.service`, which ends when it has nothing to do. [`Request`] is all that it does.

mod aardvark;
mod conntrack;
mod firewall;
mod forwards;
mod fstab;
mod iptables;
pub(super) mod resolver;

pub(super) use firewall::Firewall;
pub(super) use forwards::Forward;

use crate::protocol::spec::Port;
use crate::sys::gather::Gather;
use crate::sys::{alarm, kernel, netlink, task, text};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Shutdown};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use vecmap::VecSet;

const SOCKET: &str = "/run/fleet-agent-helper.sock";
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
/// How long the helper waits for another request.
const LINGER: Duration = Duration::from_secs(2);
/// Folders of devices, such as `/dev/bus/usb`, are read this deep.
const DEVICE_DEPTH: u32 = 3;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Gives the numbers of the device nodes at each path, and an alarm for when they change.
    Devices(Vec<String>),
    /// Gives what the firewall has for containers, and an alarm if it tells of changes.
    Firewall,
    /// Tells whether aardvark-dns has died, with an alarm for when that changes.
    NameServer,
    /// Gives the addresses of containers that aardvark-dns knows at another too, and an alarm.
    Twins,
    /// Keeps a bridge's containers and those of podman's other bridges apart.
    Isolate { bridge: String, ipv6: bool },
    /// Deletes a bridge, and what aardvark-dns knows of a `network` that podman no longer has.
    DropBridge { bridge: String, network: Option<String> },
    /// Forgets the UDP flows to these ports that lead to none of these addresses, and counts them.
    ForgetFlows { ports: Vec<Port>, addresses: Vec<Ipv4Addr> },
    /// Removes podman's rules that lead these ports to none of these addresses, and their
    /// twins in aardvark-dns. Tells whether there were any.
    DropLeftovers { ports: Vec<Port>, addresses: Vec<Ipv4Addr> },
    /// Brings a container's `resolv.conf` into line with the host's. Without `gateways`, it has
    /// the host's network. It keeps the lines that start with one of `own`.
    Resolver {
        file: PathBuf,
        gateways: Option<Vec<IpAddr>>,
        #[serde(default)]
        own: Vec<String>,
    },
    /// Gives an alarm for when this container's log starts afresh.
    WatchLog(PathBuf),
    /// Fails if a folder must not be created there.
    MayCreate(PathBuf),
    /// Ends the wait of the monitor that podman keeps for five minutes after this `exec`.
    EndExec(String),
}

type Reply = (Value, Option<OwnedFd>);

pub(super) async fn ask<T: DeserializeOwned>(
    request: Request,
    rootless: bool,
) -> io::Result<(T, Option<alarm::Alarm>)> {
    let (answer, alarm) = task::blocking(move || {
        if rootless || rustix::process::geteuid().is_root() {
            return perform(&request);
        }
        let advice = "start fleet-agent-helper.socket, or run the agent as root";
        let stream = UnixStream::connect(SOCKET)
            .map_err(|error| io::Error::other(format!("{SOCKET}: {error}; {advice}")))?;
        call(stream, &request)
    })
    .await?;
    Ok((serde_json::from_value(answer)?, alarm.map(alarm::Alarm::new).transpose()?))
}

/// The answer follows one byte, which carries the descriptor if there is one.
fn call(mut stream: UnixStream, request: &Request) -> io::Result<Reply> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&serde_json::to_vec(request)?)?;
    stream.shutdown(Shutdown::Write)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let mut answer: Value =
        serde_json::from_slice(&text::read_limited(stream, MAX_MESSAGE_BYTES)?)?;
    match answer["error"].as_str() {
        Some(error) => Err(io::Error::other(error.to_owned())),
        None => Ok((answer["value"].take(), descriptor)),
    }
}

/// Answers on the listening socket that is its standard input.
pub(super) fn serve() -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let listener = UnixListener::from(rustix::stdio::stdin().try_clone_to_owned()?);
    let linger = Timespec::try_from(LINGER).unwrap_or_default();
    while poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&linger))? > 0 {
        // The agent may have gone meanwhile.
        let _ = answer(listener.accept()?.0);
    }
    Ok(())
}

fn answer(mut stream: UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(LINGER))?;
    stream.set_write_timeout(Some(LINGER))?;
    let request = serde_json::from_slice(&text::read_limited(&stream, MAX_MESSAGE_BYTES)?);
    let (answer, descriptor) = match request.map_err(Into::into).and_then(|one| perform(&one)) {
        Ok((value, descriptor)) => (json!({ "value": value }), descriptor),
        Err(error) => (json!({ "error": error.to_string() }), None),
    };
    let descriptors = Vec::from_iter(descriptor.as_ref().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    stream.write_all(answer.to_string().as_bytes())
}

fn require(holds: bool) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::Error::other("the helper refuses that name"))
}

fn is_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether it is `…/ID/userdata/NAME`, where podman keeps a container's own files.
fn is_of_container(path: &Path, name: &str) -> bool {
    let id = path.ancestors().nth(2).and_then(|folder| folder.file_name()?.to_str());
    path.ends_with(Path::new("userdata").join(name)) && id.is_some_and(is_id) && !path.is_symlink()
}

/// Each alarm is set before the reading, so that no change falls between the two.
fn perform(request: &Request) -> io::Result<Reply> {
    Ok(match request {
        Request::Devices(paths) => {
            require(paths.iter().all(|path| path.starts_with("/dev/") && !path.contains("/..")))?;
            let alarm = alarm::on_paths(paths).ok();
            let each = paths.iter().map(|path| nodes(Path::new(path), DEVICE_DEPTH));
            (json!(each.collect::<Vec<_>>()), alarm)
        }
        Request::Firewall => {
            let alarm = firewall::alarm();
            (json!(firewall::read()?.map(|rules| rules.facts())), alarm)
        }
        Request::NameServer => {
            let (is_dead, alarm) = aardvark::watch()?;
            (json!(is_dead), Some(alarm))
        }
        Request::Twins => {
            let alarm = alarm::on_paths(&[aardvark::FOLDER])?;
            (json!(aardvark::twinned()), Some(alarm))
        }
        Request::Isolate { bridge, ipv6 } => (json!(firewall::isolate(bridge, *ipv6)?), None),
        Request::DropBridge { bridge, network } => {
            require(firewall::is_own_bridge(bridge))?;
            netlink::delete_interface(bridge)?;
            network.iter().for_each(|network| aardvark::forget(network));
            (Value::Null, None)
        }
        Request::ForgetFlows { ports, addresses } => {
            (json!(conntrack::forget(ports, addresses)?), None)
        }
        Request::DropLeftovers { ports, addresses } => {
            let rules = firewall::read()?.map(|rules| rules.forwards()).unwrap_or_default();
            let had_rules = forwards::remove_astray(&rules, ports, addresses)?;
            (json!(aardvark::drop_twins(addresses)? || had_rules), None)
        }
        Request::Resolver { file, gateways, own } => {
            require(is_of_container(file, "resolv.conf"))?;
            resolver::refresh(file, gateways.as_deref(), own)?;
            (Value::Null, None)
        }
        Request::WatchLog(file) => {
            require(is_of_container(file, "ctr.log"))?;
            (Value::Null, Some(alarm::on_paths(&[file])?))
        }
        Request::MayCreate(path) => {
            fstab::check(path)?;
            (Value::Null, None)
        }
        Request::EndExec(session) => {
            require(is_id(session))?;
            for entry in std::fs::read_dir("/proc")?.flatten() {
                // That cuts its sleep short, and it goes on to have podman forget the session.
                if let Some(monitor) =
                    process(&entry.file_name().to_string_lossy(), "conmon", session)
                {
                    let _ = kill_process(monitor, Signal::TERM);
                }
            }
            (Value::Null, None)
        }
    })
}

fn nodes(path: &Path, depth: u32) -> VecSet<u64> {
    match path.metadata() {
        Ok(node) if node.file_type().is_char_device() || node.file_type().is_block_device() => {
            [node.rdev()].into_iter().gather()
        }
        _ => {
            let entries = path.read_dir().into_iter().flatten().flatten().filter(|_| depth > 0);
            entries.flat_map(|entry| nodes(&entry.path(), depth - 1)).gather()
        }
    }
}

/// The process, if it is `program` and has `argument`. One that has ended has no arguments.
fn process(pid: &str, program: &str, argument: &str) -> Option<Pid> {
    let read = |name| kernel::read_value(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let is_meant = |_: &Pid| {
        read("comm") == program && read("cmdline").split('\0').any(|given| given == argument)
    };
    pid.parse().ok().filter(|pid| *pid > 1).and_then(Pid::from_raw).filter(is_meant)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_a_socket(request: Request) -> io::Result<Reply> {
        let (ours, theirs) = UnixStream::pair().unwrap();
        std::thread::spawn(|| answer(theirs));
        call(ours, &request)
    }

    #[test]
    fn an_answer_comes_with_its_alarm() {
        let paths = ["/dev/null", "/dev/absent"].map(String::from).into();
        let (numbers, alarm) = through_a_socket(Request::Devices(paths)).unwrap();
        assert_eq!(numbers, json!([[rustix::fs::makedev(1, 3)], []]));
        assert!(alarm.is_some());
    }

    #[test]
    fn names_that_are_not_of_a_device_or_a_container_are_refused() {
        let dir = kernel::tests::tree(&[("userdata/resolv.conf", "mine")]);
        let file = dir.path().join("userdata/resolv.conf");
        for request in [
            Request::Devices(vec![dir.path().display().to_string()]),
            Request::Resolver { file: file.clone(), gateways: None, own: Vec::new() },
            Request::WatchLog(file),
            Request::EndExec("no-session".into()),
            Request::Isolate { bridge: "no-bridge".into(), ipv6: false },
            Request::DropBridge { bridge: "no-bridge".into(), network: None },
        ] {
            assert!(through_a_socket(request).unwrap_err().to_string().contains("refuses"));
        }
    }
}
