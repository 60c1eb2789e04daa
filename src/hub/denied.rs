//! A file of certificates that the gateway no longer admits. It needs no other server.

use crate::config::document::{Place, read_source};
use crate::protocol::names::DeviceId;
use crate::sys::text;
use crate::tunnel::gateway::{Peer, Policy, Role};
use std::collections::BTreeSet;
use std::path::Path;

#[derive(Debug, Clone, Default)]
pub struct Denied(BTreeSet<(Role, DeviceId)>);

impl Denied {
    /// Reads lines of `device ID` or `operator NAME`; with no such file, nobody is denied. A mistake
    /// holds up no other line, and while there is one, no earlier denial is lifted.
    pub fn reload(&mut self, path: &Path) {
        let source = if path.try_exists().is_ok_and(|exists| !exists) {
            Ok(String::new())
        } else {
            read_source(path)
        };
        let (mut listed, mut problems) = (BTreeSet::new(), Vec::from_iter(source.clone().err()));
        for (line, content) in (1..).zip(source.unwrap_or_default().lines()) {
            match parse(content.split('#').next().unwrap_or_default()) {
                Ok(entry) => listed.extend(entry),
                Err(message) => {
                    problems.push(Place { line, ..Place::whole(path) }.problem(message))
                }
            }
        }
        listed
            .difference(&self.0)
            .for_each(|(role, name)| tracing::info!("{role} {name} is denied"));
        if problems.is_empty() {
            self.0.clear();
        }
        self.0.extend(listed);
        problems.iter().take(20).for_each(|problem| {
            tracing::warn!("{problem}; no denial is lifted until that is mended")
        });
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
    fn damaged_text_is_read_or_plainly_refused() {
        mangle::check_word(&["device till-07", " operator\tana"], parse, |entry| {
            entry.is_none_or(|(role, name)| {
                parse(&format!("{role} {name}")) == Ok(Some((role, name)))
            })
        });
    }
}
