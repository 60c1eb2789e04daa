use super::{assert_has, wait_for, wait_until};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use std::process::{Child, Command, Stdio};
use tempfile::NamedTempFile;

/// A script for a mount namespace of a test's own. Without it, ext4 may count a day's first read of
/// any file as a write, for the access time.
pub const NO_ACCESS_TIMES: &str = "mount -o remount,bind,noatime /";

/// A command that sees none of the developer's own settings.
pub fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    command.args(args).env_clear().env("PATH", path).stdin(Stdio::null());
    command
}

/// A running process, killed when dropped. A failing test prints its output.
pub struct Process {
    name: String,
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (out, err) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdout(out.reopen().unwrap()).stderr(err.reopen().unwrap());
        let name = format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
        let child =
            command.spawn().unwrap_or_else(|e| panic!("can't run {name}: {e}; try `make test`"));
        Self { name, child, out, err }
    }

    /// To disks, by it and by the children that it has waited for. See [`NO_ACCESS_TIMES`].
    pub fn bytes_written(&self) -> u64 {
        let io = std::fs::read_to_string(format!("/proc/{}/io", self.pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// After `STOP` it returns only when every thread has stopped, which can take a busy host a while.
    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            let peek = WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
            wait_for("the process to stop", || waitid(WaitId::Pid(pid), peek).unwrap());
        }
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.out).unwrap()).into_owned()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.err).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    #[track_caller]
    pub fn wait_stdout(&self, text: &str) {
        wait_until(&format!("{text:?} in the output"), || self.stdout().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        Outcome { code: status.code(), out: self.stdout(), err: self.log() }
    }

    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> Outcome {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let all = self.stdout() + &self.log();
            let lines: Vec<&str> = all.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Outcome {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, saying: &str) {
        assert_has(&format!("{}{}", self.out, self.err), saying);
        assert_eq!(self.code, Some(code), "{self:?}");
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    Process::spawn(command).wait()
}
