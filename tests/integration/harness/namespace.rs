use super::*;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::AsFd;

/// A network of its own, with loopback alone.
pub struct Namespace(String);

impl Namespace {
    pub fn new() -> Self {
        let namespace = Self(format!("fleet-test-{:x}", fastrand::u32(..)));
        run(&mut command("ip", &["netns", "add", &namespace.0])).ok();
        run(&mut command("ip", &["-n", &namespace.0, "link", "set", "lo", "up"])).ok();
        namespace
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// Does `work` there. The processes, threads and sockets that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let file = std::fs::File::open(format!("/run/netns/{}", self.0)).unwrap();
        std::thread::scope(|scope| {
            let moved = scope.spawn(|| {
                move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
                work()
            });
            moved.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = command("ip", &["netns", "delete", &self.0]).status();
    }
}
