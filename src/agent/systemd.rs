//! What the sandboxed agent and its privileged units share.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

/// Whether the agent runs under the package's system unit, which gives it the folder of `request`,
/// and has a privileged unit watch that.
pub(super) fn is_watched(request: &str) -> bool {
    std::env::var_os("RUNTIME_DIRECTORY")
        .is_some_and(|folder| Path::new(request).parent() == Some(Path::new(&folder)))
}

/// Whatever the agent has put there, so that systemd doesn't run the unit again.
pub(super) fn take_request(request: &str) {
    let _ = std::fs::remove_file(request).or_else(|_| std::fs::remove_dir_all(request));
}

/// A request that is withdrawn when this is dropped, so that none is carried out late.
pub(super) struct Pending(pub &'static str);

impl Pending {
    /// Tells whether the unit took it in time.
    pub(super) async fn is_taken_within(&self, patience: std::time::Duration) -> bool {
        let taken = async {
            while Path::new(self.0).exists() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(patience, taken).await.is_ok()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}

pub(super) fn systemctl(args: &[&str]) -> io::Result<String> {
    let output = Command::new("systemctl").args(args).stdin(Stdio::null()).output()?;
    let said = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(said(&output.stdout)),
        false => Err(io::Error::other(format!("systemctl {}: {}", args[0], said(&output.stderr)))),
    }
}
