//! What a deployment sets on the device itself: its `[host]` section.

use super::{ContainerPath, Span, template};
use crate::protocol::names::{SecretName, is_word};
use crate::protocol::stored::Blob;
use crate::sys::text::quote;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use vecmap::VecMap;

const MAX_FILES: usize = 128;
const MAX_UNITS: usize = 32;
/// Starts the name of each file, folder and unit that the agent's package has.
const OURS: &str = "fleet-agent";

opaque!(
    /// Files, units and a command for the device itself.
    pub Host {
        files: VecMap<String, HostFile>,
        units: VecMap<String, Unit>,
        /// For the three scripts, which take no placeholders: a device's value would become code there.
        env: VecMap<String, String>,
        run: Option<String>,
        check: Option<String>,
        undo: Option<String>,
        reboot: bool,
        confirm: Confirm,
        confirm_within: Option<Span>,
    }
);

opaque!(
    /// On a device, one with no content stands for a file that is absent.
    pub(crate) HostFile {
        text: Option<String>,
        base64: Option<Blob>,
        secret: Option<SecretName>,
        link: Option<String>,
        template: bool,
        /// In octal.
        mode: Option<String>,
        /// `USER[:GROUP]`.
        owner: Option<String>,
    }
);

opaque!(pub(crate) Unit {
    enabled: Option<bool>,
    running: Option<bool>,
    /// Those that restart it. With none, all do.
    files: Vec<String>,
});

/// What shows, beside the check, that a change has done no harm.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Confirm {
    #[default]
    Connection,
    Check,
}

/// Why no deployment may have this path.
pub(crate) fn reserved(path: &str) -> Option<&'static str> {
    // systemd gives the drop-ins of `fleet-.service.d` to each unit that starts so.
    if path.split('/').any(|part| part.starts_with(OURS) || part.starts_with("fleet-.")) {
        return Some("is the agent's own");
    }
    matches!(path.split('/').nth(1), Some("proc" | "sys" | "dev"))
        .then_some("is the kernel's, and no file; use `run`")
}

impl HostFile {
    /// None unless it is valid.
    pub(crate) fn mode_bits(&self) -> Option<u32> {
        let usual = if self.secret.is_some() { "600" } else { "644" };
        u32::from_str_radix(self.mode.as_deref().unwrap_or(usual), 8)
            .ok()
            .filter(|it| *it <= 0o7777)
    }

    fn flaw(&self) -> Option<&'static str> {
        let kinds = [
            self.text.is_some(),
            self.base64.is_some(),
            self.secret.is_some(),
            self.link.is_some(),
        ];
        let is_name = |name: &str| !name.is_empty() && is_word(name, "._-");
        Some(if kinds.iter().filter(|given| **given).count() != 1 {
            "needs one of text, source, base64, secret and link"
        } else if self.template && self.text.is_none() && self.link.is_none() {
            "can be a template only as text or as a link"
        } else if self.link.is_some() && (self.mode.is_some() || self.owner.is_some()) {
            "is a link, which has no mode or owner"
        } else if self.mode_bits().is_none() {
            "needs a mode in octal, such as \"0644\""
        } else if self.owner.as_ref().is_some_and(|owner| !owner.splitn(2, ':').all(is_name)) {
            "needs an owner such as \"pi\" or \"pi:users\""
        } else {
            return None;
        })
    }
}

impl Host {
    pub(crate) fn confirm_within(&self) -> Duration {
        Span::or(self.confirm_within, 300)
    }

    /// Whether taking it off a device needs a reboot, as putting it there did.
    pub(crate) fn reboots_at_removal(&self) -> bool {
        self.reboot && (self.undo.is_some() || !self.files.is_empty())
    }

    /// One of its paths that `other` has too, or needs for a folder.
    pub(crate) fn shared_file(&self, other: &Self) -> Option<&String> {
        self.files.keys().find(|ours| {
            other.files.keys().any(|it| it == *ours || is_under(it, ours) || is_under(ours, it))
        })
    }

    /// Every text that may hold placeholders.
    pub(crate) fn templates(&mut self) -> Vec<&mut String> {
        let mut all = Vec::from_iter(self.env.values_mut());
        for file in self.files.values_mut().filter(|file| file.template) {
            all.extend(file.text.as_mut().or(file.link.as_mut()));
        }
        all
    }

    /// The first broken rule: the key that it is under, and the words for it.
    pub(crate) fn flaw(&self) -> Option<(&'static str, String)> {
        let fail = |key, about: &str, words: &str| Some((key, format!("{} {words}", quote(about))));
        if self.files.len() > MAX_FILES || self.units.len() > MAX_UNITS {
            return Some(("files", format!("use at most {MAX_FILES} files and {MAX_UNITS} units")));
        }
        for (path, file) in &self.files {
            if let Err(cause) = path.parse::<ContainerPath>() {
                return Some(("files", cause));
            } else if let Some(words) = reserved(path).or(file.flaw()) {
                return fail("files", path, words);
            } else if self.files.keys().any(|other| is_under(path, other)) {
                return fail("files", path, "lies under another of the files");
            }
        }
        for (name, unit) in &self.units {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
            if !name.chars().all(is_plain) || !name.contains('.') || name.starts_with('-') {
                return fail("units", name, "is no unit's name, such as \"ssh.service\"");
            } else if name.starts_with(OURS) {
                return fail("units", name, "is the agent's own");
            } else if let Some(path) = unit.files.iter().find(|it| !self.files.contains_key(*it)) {
                return fail("units", path, "is not among the files under [host]");
            }
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || !is_word(name, "_")) {
            return fail("env", name, "is not a variable's name");
        }
        for (key, script) in [("run", &self.run), ("check", &self.check), ("undo", &self.undo)] {
            if script.iter().flat_map(|it| it.split("${").skip(1)).any(template::is_placeholder) {
                return Some((key, "a device's value could become code here; set env.NAME to the placeholder, and write \"$NAME\"".into()));
            }
        }
        for text in self.clone().templates() {
            if let Err(cause) = template::expand(text, |_, _| Ok(String::new())) {
                return Some(("", cause));
            }
        }
        let (key, words) = if self.undo.is_some() && self.run.is_none() {
            ("undo", "there is no `run` to undo")
        } else if self.confirm == Confirm::Check && self.check.is_none() {
            ("confirm", "give the `check` that is to confirm it")
        } else if self.confirm_within() < Duration::from_secs(1) {
            ("confirm_within", "use at least 1s")
        } else if self.files.is_empty()
            && self.units.is_empty()
            && self.run.is_none()
            && !self.reboot
        {
            ("", "it changes nothing; give files, units, run or reboot")
        } else {
            return None;
        };
        Some((key, words.into()))
    }
}

pub(crate) fn is_under(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn flaw(host: Value) -> String {
        serde_json::from_value::<Host>(host)
            .unwrap()
            .flaw()
            .map(|(_, words)| words)
            .unwrap_or_default()
    }

    #[test]
    fn nothing_of_the_agent_can_be_owned() {
        for path in [
            "/etc/fleet-agent/config.d/x.toml",
            "/var/lib/fleet-agent/x",
            "/var/lib/fleet-agent-host/ledger.json",
            "/usr/bin/fleet-agent",
            "/etc/systemd/system/fleet-agent.service.d/x.conf",
            "/etc/systemd/system/fleet-.service.d/x.conf",
        ] {
            assert!(flaw(json!({ "files": { path: { "text": "" } } })).contains("the agent's own"));
        }
        assert!(
            flaw(json!({ "units": { "fleet-agent.service": {} } })).contains("the agent's own")
        );
        assert!(flaw(json!({ "files": { "/etc/../etc/x": { "text": "" } } })).contains("plain"));
        assert_eq!(flaw(json!({ "files": { "/etc/motd": { "text": "" } } })), "");
    }

    #[test]
    fn a_devices_value_reaches_a_script_only_as_a_variable() {
        assert!(flaw(json!({ "run": "echo ${var.name}" })).contains("could become code"));
        assert_eq!(
            flaw(json!({ "run": "echo \"${NAME}\"", "env": { "NAME": "${var.name}" } })),
            ""
        );
    }
}
