//! A file of certificates that the gateway no longer admits. It needs no other server.

use crate::config::document::{Place, Problem, read_source};
use crate::protocol::names::DeviceId;
use crate::sys::text;
use crate::tunnel::gateway::{Peer, Policy, Role};
use std::collections::BTreeSet;
use std::path::Path;

#[derive(Debug, Default)]
pub struct Denied(BTreeSet<(Role, DeviceId)>);

impl Denied {
    /// Lines of `device ID` or `operator NAME`. With no such file, nobody is denied.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Self::default());
        }
        let (source, mut denied) = (read_source(path)?, BTreeSet::new());
        for (line, content) in (1..).zip(source.lines()) {
            let problem = |message| Place { line, ..Place::whole(path) }.problem(message);
            let content = content.split('#').next().unwrap_or_default();
            let (role, name) = match content.split_whitespace().collect::<Vec<_>>()[..] {
                [] => continue,
                ["device", name] => (Role::Device, name),
                ["operator", name] => (Role::Operator, name),
                _ => {
                    return Err(problem(format!(
                        "{} is neither `device ID` nor `operator NAME`",
                        text::quote(content.trim())
                    )));
                }
            };
            denied.insert((role, name.parse().map_err(problem)?));
        }
        Ok(Self(denied))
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
