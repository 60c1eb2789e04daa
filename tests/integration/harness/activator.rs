use super::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// Starts podman's service whenever its socket is used, as systemd does, until this is dropped.
pub struct Activator(Arc<Activations>);

#[derive(Default)]
struct Activations {
    service: AtomicU32,
    /// The CPU time of each service that has ended, and of the helpers that it waited for.
    ended: Mutex<Vec<Duration>>,
}

impl Podman {
    /// The service ends when it has been idle for so many seconds.
    pub fn activate(&self, idle: &str) -> Activator {
        let _ = std::fs::remove_file(self.socket());
        let socket = OwnedFd::from(UnixListener::bind(self.socket()).unwrap());
        let podman = self.command(&["--log-level=warn", "system", "service", "-t", idle]);
        // bash's `times` counts in milliseconds.
        let script =
            r#"sh -c 'echo $$; LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 0<&- >&2' sh "$@"; times"#;
        let mut launch = command("bash", &["-c", script, "bash"]);
        launch.arg(podman.get_program()).args(podman.get_args()).current_dir(self.dir.path());
        launch
            .env("CONTAINERS_CONF", self.dir.join("containers.conf"))
            .stdin(socket.try_clone().unwrap());
        let activator = Activator(Arc::default());
        let shared = Arc::downgrade(&activator.0);
        std::thread::spawn(move || {
            let moment = Timespec::try_from(seconds(0.2)).unwrap();
            while let Some(shared) = shared.upgrade() {
                if poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&moment)) == Ok(1) {
                    shared.serve(&mut launch);
                }
            }
        });
        activator
    }
}

impl Activations {
    fn serve(&self, launch: &mut std::process::Command) {
        use std::io::BufRead;
        let mut shell = launch
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        let mut lines =
            std::io::BufReader::new(shell.stdout.take().unwrap()).lines().map_while(Result::ok);
        self.service.store(lines.next().unwrap().parse().unwrap(), SeqCst);
        let times = lines.nth(1).unwrap_or_default();
        let times = times.split(' ').filter_map(|time| humantime::parse_duration(time).ok());
        self.ended.lock().unwrap().push(times.sum());
        self.service.store(0, SeqCst);
        shell.wait().unwrap();
    }
}

impl Activator {
    /// Its process, while it is awake.
    pub fn service(&self) -> Option<u32> {
        Some(self.0.service.load(SeqCst)).filter(|pid| *pid > 0)
    }

    pub fn wakes(&self) -> usize {
        self.0.ended.lock().unwrap().len() + usize::from(self.service().is_some())
    }

    /// Of those that have ended.
    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu_time(&self) -> Duration {
        self.0.ended.lock().unwrap().iter().sum()
    }
}
