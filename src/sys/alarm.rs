//! Descriptors that the kernel makes readable when something has changed, so that nothing polls.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use tokio::net::unix::pipe::Receiver;

/// An inotify instance, a netlink socket or a pidfd, none of which blocks.
pub(crate) struct Alarm {
    descriptor: Receiver,
    /// A copy, which is the one that closes it. It comes last, so that it is dropped last.
    _closer: Closer,
}

/// Closing an inotify instance waits for the kernel, on a busy machine for seconds.
struct Closer(Option<OwnedFd>);

impl Drop for Closer {
    fn drop(&mut self) {
        let descriptor = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| drop(descriptor));
        }
    }
}

impl Alarm {
    pub(crate) fn new(descriptor: OwnedFd) -> io::Result<Self> {
        let _closer = Closer(Some(descriptor.try_clone()?));
        // It is no pipe, but this is how tokio takes any descriptor without `unsafe`.
        Ok(Self { descriptor: Receiver::from_owned_fd_unchecked(descriptor)?, _closer })
    }

    /// Asks the kernel, since the runtime may not have heard yet.
    pub(crate) fn has_rung(&self) -> bool {
        let mut asked = [PollFd::new(&self.descriptor, PollFlags::IN)];
        poll(&mut asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Resolves at once until the alarm is cleared.
    pub(crate) async fn rung(&self) {
        let check = || if self.has_rung() { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) };
        while self.descriptor.readable().await.is_ok() && self.descriptor.try_io(check).is_err() {}
    }

    /// Gives the events, as the kernel wrote them.
    pub(crate) fn clear(&self) -> Vec<u8> {
        let (mut events, mut buffer) = (Vec::new(), [0; 1024]);
        while let Ok(length @ 1..) = rustix::io::read(&self.descriptor, &mut buffer) {
            events.extend(&buffer[..length]);
        }
        events
    }
}

/// For when any of `paths`, or a file in one, may have been written, made, removed or pointed
/// elsewhere. It follows the links and folders that are there now, so it must be made anew after it rings.
pub(crate) fn on_paths(paths: &[impl AsRef<Path>]) -> io::Result<OwnedFd> {
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let itself = WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF | WatchFlags::MASK_ADD;
    let entries = itself | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
    let written = entries | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
    for path in paths.iter().filter_map(|path| std::path::absolute(path).ok()) {
        // A link may dangle until its target is made.
        let target = path.read_link().map(|target| path.with_file_name(target));
        for route in [path.canonicalize(), target, Ok(path)].iter().flatten() {
            // A write to a device node is only its use.
            let mut events = if route.starts_with("/dev") { entries } else { written };
            for step in route.ancestors() {
                let is_there = inotify::add_watch(&instance, step, events).is_ok();
                // The folders further up may be busy, and only their own end matters.
                events =
                    if !is_there || step == route || step.is_symlink() { entries } else { itself };
            }
        }
    }
    Ok(instance)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[tokio::test]
    async fn a_path_is_followed_through_a_link_and_folders_that_come_later() {
        let dir = tempfile::tempdir().unwrap();
        let (link, target) = (dir.path().join("etc/link"), dir.path().join("run/dhcp/file"));
        ["etc", "run"].iter().for_each(|name| fs::create_dir(dir.path().join(name)).unwrap());
        std::os::unix::fs::symlink("../run/dhcp/file", &link).unwrap();
        let changes: [(&str, &dyn Fn() -> io::Result<()>); 3] = [
            ("dhcp", &|| fs::create_dir(target.parent().unwrap())),
            ("file", &|| fs::write(&target, "made")),
            ("link", &|| fs::remove_file(&link)),
        ];
        for (name, change) in changes {
            let alarm = Alarm::new(on_paths(&[&link]).unwrap()).unwrap();
            change().unwrap();
            alarm.rung().await;
            assert!(String::from_utf8_lossy(&alarm.clear()).contains(name), "{name}");
        }
    }
}
