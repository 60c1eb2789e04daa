//! A file of certificates that the gateway no longer admits. It needs no other server.

use crate::config::document::Place;
use crate::protocol::names::DeviceId;
use crate::sys::text;
use crate::tunnel::gateway::{Peer, Policy, Role};
use std::collections::BTreeSet;
use std::io;
use std::path::Path;

/// The file's name, in the hub's folder.
pub const DENIED: &str = "denied";

#[derive(Debug, Clone, Default)]
pub(crate) struct Denied(BTreeSet<(Role, DeviceId)>);

impl Denied {
    /// Reads lines of `device ID` or `operator NAME`; with no such file, nobody is denied. A mistake
    /// holds up no other line, and while there is one, no earlier denial is lifted.
    pub(crate) fn reload(&mut self, path: &Path) {
        let whole = Place::whole(path);
        let mut problems = Vec::new();
        let source = text::read_leniently(path).unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                problems.push(whole.problem(error.to_string()));
            }
            String::new()
        });
        // Refusing a file with NUL bytes, as other readers do, would let everybody in.
        let lines = source.replace('\0', "");
        problems
            .extend(text::refuse_nul(source).err().map(|cause| whole.problem(cause.to_string())));
        let mut listed = BTreeSet::new();
        for (line, content) in (1..).zip(lines.lines()) {
            match parse(content.split('#').next().unwrap_or_default()) {
                Ok(entry) => listed.extend(entry),
                Err(message) => {
                    problems.push(Place { line, ..Place::whole(path) }.problem(message))
                }
            }
        }
        for (role, name) in listed.difference(&self.0) {
            tracing::info!("{role} {name} is denied");
        }
        if problems.is_empty() {
            self.0.clear();
        }
        self.0.extend(listed);
        for problem in problems.iter().take(20) {
            tracing::warn!("{problem}; no denial is lifted until that is mended");
        }
    }
}

fn parse(line: &str) -> Result<Option<(Role, DeviceId)>, String> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [] => Ok(None),
        ["device", name] => Ok(Some((Role::Device, name.parse()?))),
        ["operator", name] => Ok(Some((Role::Operator, name.parse()?))),
        _ => {
            Err(format!("{} is neither `device ID` nor `operator NAME`", text::quote(line.trim())))
        }
    }
}

impl Policy for Denied {
    fn admit(&self, peer: &Peer) -> Result<(), String> {
        if self.0.contains(&(peer.role, peer.name.clone())) {
            Err(format!("{peer} is denied"))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn nul_bytes_let_nobody_in() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut denied = Denied::default();
        let mut reload = |content: &str| {
            std::fs::write(&file, content).unwrap();
            denied.reload(file.path());
            Vec::from_iter(denied.0.iter().map(|(_, name)| name.to_string()))
        };
        assert_eq!(reload("device a\n\0\0\0device b\n"), ["a", "b"]);
        assert_eq!(reload(&"device c\r\n".replace("", "\0")), ["a", "b", "c"]);
        assert_eq!(reload("device c\n"), ["c"]);
    }

    #[test]
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["device till-07", " operator\tana"], parse, |entry| {
            entry.is_none_or(|(role, name)| {
                parse(&format!("{role} {name}")) == Ok(Some((role, name)))
            })
        });
    }
}
