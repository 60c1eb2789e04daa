//! Volumes, host paths and device nodes: `SOURCE:TARGET[:OPTIONS]`.

use super::values::travels_as_text;
use super::{ContainerPath, template};
use crate::protocol::names::is_word;
use crate::sys::text::{self, quote};
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub source: Source,
    pub target: ContainerPath,
    pub read_only: bool,
    /// Give a host path an SELinux label that containers may use.
    pub relabel: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A volume of this deployment.
    Volume(String),
    /// A volume of all this device's deployments that name it.
    Shared(String),
    /// A volume that was made on the device by other means, by its exact name.
    Existing(String),
    /// A volume of this one copy of the container.
    Unnamed,
    /// May hold placeholders.
    Host(String),
}

travels_as_text!(Mount, DeviceNode);

impl FromStr for Mount {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        match template::split(given, ':')[..] {
            [target] => Self::new("", target, []),
            [source, target] if !source.is_empty() => Self::new(source, target, []),
            [source, target, options] => Self::new(source, target, options.split(',')),
            _ => Err(format!(
                "{} is not a volume; write it like \"data:/var/lib/app\"",
                quote(given)
            )),
        }
    }
}

impl Mount {
    pub fn new<'a>(
        source: &str,
        target: &str,
        options: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, String> {
        const OPTIONS: [&str; 6] = ["ro", "rw", "z", "Z", "shared", "existing"];
        let options: Vec<&str> = options.into_iter().collect();
        if let Some(unknown) = options.iter().find(|option| !OPTIONS.contains(option)) {
            return Err(format!("the option {}", text::not_one_of(unknown, &OPTIONS)));
        }
        let (name, has) = (source.to_owned(), |option| options.contains(&option));
        let source = match (has("shared"), has("existing")) {
            _ if template::split(source, ':').len() > 1 || target.contains(':') => {
                return Err("the paths of a volume can't hold a colon".into());
            }
            (false, false) if source.is_empty() => Source::Unnamed,
            (false, false) if source.starts_with('/') => Source::Host(name),
            _ if source.starts_with(['.', '~']) => {
                return Err(format!(
                    "{} is not on the device; give an absolute path there, or send it under `files`",
                    quote(source)
                ));
            }
            (false, true)
                if source.len() <= 255 && source.split('.').all(|part| is_word(part, "-_")) =>
            {
                Source::Existing(name)
            }
            _ if !is_word(source, "-_") => {
                let fix = "use up to 63 letters, digits, - and _, or an absolute path";
                return Err(format!("{} is not a volume's name; {fix}", quote(source)));
            }
            (false, _) => Source::Volume(name),
            (true, false) => Source::Shared(name),
            (true, true) => return Err("a volume is shared or existing, not both".into()),
        };
        let relabel = has("z") || has("Z");
        Ok(Self { source, target: ContainerPath::tidy(target)?, read_only: has("ro"), relabel })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, kind) = match &self.source {
            Source::Volume(name) | Source::Host(name) => (name.as_str(), None),
            Source::Shared(name) => (name.as_str(), Some("shared")),
            Source::Existing(name) => (name.as_str(), Some("existing")),
            Source::Unnamed => ("", None),
        };
        let options = [kind, self.read_only.then_some("ro"), self.relabel.then_some("z")];
        match options.into_iter().flatten().collect::<Vec<_>>().join(",") {
            none if none.is_empty() && source.is_empty() => self.target.fmt(f),
            none if none.is_empty() => write!(f, "{source}:{}", self.target),
            options => write!(f, "{source}:{}:{options}", self.target),
        }
    }
}

/// The kernel's limit for a path.
const MAX_DEVICE_BYTES: usize = 4096;

/// `/dev/HOST[:/dev/CONTAINER][:rwm]`. May hold placeholders, since serial ports vary by device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceNode(pub String);

impl FromStr for DeviceNode {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let node = |path: &str| {
            path.starts_with("/dev/") && !path.contains("/..") || path.starts_with("${")
        };
        let access =
            |letters: &str| !letters.is_empty() && letters.chars().all(|c| "rwm".contains(c));
        let valid = match template::split(given, ':')[..] {
            [host] => node(host),
            [host, second] => node(host) && (second.starts_with('/') || access(second)),
            [host, inside, letters] => node(host) && inside.starts_with('/') && access(letters),
            _ => false,
        };
        (valid && given.len() <= MAX_DEVICE_BYTES).then(|| Self(given.into())).ok_or_else(|| {
            format!(
                "{} is not a device; write \"/dev/ttyUSB0\" or \"/dev/ttyUSB0:/dev/modem\"",
                quote(given)
            )
        })
    }
}

impl fmt::Display for DeviceNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;
    use proptest::prelude::*;

    #[test]
    fn the_source_decides_the_kind() {
        let source = |given: &str| given.parse::<Mount>().map(|mount| mount.source);
        assert_eq!(source("/data"), Ok(Source::Unnamed));
        assert_eq!(source("db:/data:ro"), Ok(Source::Volume("db".into())));
        assert_eq!(source("a.b:/data:existing"), Ok(Source::Existing("a.b".into())));
        assert_eq!(source("/srv/${var.d:-x}:/data/"), Ok(Source::Host("/srv/${var.d:-x}".into())));
        assert!(source("./conf:/conf").unwrap_err().contains("under `files`"));
        // A variable must not be able to turn a volume into a host path.
        assert!(source("${var.d}:/data").is_err());
        assert!(source("/srv:/data:shared").is_err());
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back_the_same(given in "([a/.:,]|ro|shared|existing|z|\\$\\{var.a:-|\\}){0,9}") {
            if let Ok(mount) = given.parse::<Mount>() {
                prop_assert_eq!(mount.to_string().parse(), Ok(mount));
            }
        }
    }

    #[test]
    fn a_device_reads_back_the_same() {
        mangle::check_round_trip::<DeviceNode>(&["/dev/ttyUSB0", "/dev/a:/dev/b:rw"]);
    }
}
