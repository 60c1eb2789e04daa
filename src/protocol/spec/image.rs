//! Image references. Short names expand as in Docker, since Debian's podman searches no registry.

use crate::protocol::hash::{BlobHash, is_hex};
use crate::sys::text::quote;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;
use std::str::FromStr;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageRef {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<String>,
    /// Only an image that the fleet delivers has any.
    builds: Builds,
}

/// Each platform, in order, with the id of the image that its devices run.
pub(crate) type Builds = Vec<(String, BlobHash)>;

/// Starts the tag that a delivered build has on a device. Its id follows.
const DELIVERED: &str = "fleet-";

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Wire {
    Name(String),
    Delivered { name: String, builds: Builds },
}

impl Serialize for ImageRef {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (name, builds) = (self.to_string(), self.builds.clone());
        if builds.is_empty() { Wire::Name(name) } else { Wire::Delivered { name, builds } }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ImageRef {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (name, builds) = match Wire::deserialize(from)? {
            Wire::Name(name) => (name, Builds::new()),
            Wire::Delivered { name, builds } => (name, builds),
        };
        Ok(Self { builds, ..Self::read(&name).map_err(serde::de::Error::custom)? })
    }
}

impl ImageRef {
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The registry and the repository.
    pub(crate) fn place(&self) -> String {
        format!("{}/{}", self.registry(), self.repository())
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn is_pinned(&self) -> bool {
        self.digest.is_some()
    }

    pub(crate) fn digest(&self) -> Option<BlobHash> {
        self.digest.as_deref()?.strip_prefix("sha256:")?.parse().ok()
    }

    /// `localhost/` is podman's name for images that were built or loaded on the machine.
    pub fn is_local(&self) -> bool {
        self.registry == "localhost"
    }

    /// Such a registry may speak plain HTTP.
    pub fn is_on_loopback(&self) -> bool {
        crate::protocol::names::is_loopback(split_port(&self.registry).0)
    }

    pub fn pinned_to(&self, digest: &str) -> Result<Self, String> {
        format!("{}@{digest}", self.unpinned()).parse()
    }

    /// Without the digest, if there is a tag to go by.
    pub fn unpinned(&self) -> Self {
        Self { digest: self.digest.clone().filter(|_| self.tag.is_none()), ..self.clone() }
    }

    /// With only the start of the digest.
    pub fn brief(&self) -> String {
        let mut full = self.to_string();
        let is_long = self.is_pinned() || self.delivered_id().is_some();
        full.truncate(full.len() - if is_long { 52 } else { 0 });
        full
    }

    /// Whether agents before 0.2.0 take it for no name at all.
    #[cfg(feature = "operator")]
    pub(crate) fn is_novel(&self) -> bool {
        self.registry.contains(|c: char| c.is_ascii_uppercase() || c == '_')
            || self.place().len() > 230
            || (self.is_pinned() && self.digest().is_none())
    }

    pub(crate) fn builds(&self) -> &Builds {
        &self.builds
    }

    #[cfg(feature = "operator")]
    pub(crate) fn with_builds(&self, builds: Builds) -> Self {
        Self { builds, ..self.clone() }
    }

    /// The name that podman knows it by on a device of `platform`. podman can't give a digest to an
    /// image that was loaded.
    pub(crate) fn on_device(&self, platform: &str) -> Result<Self, String> {
        if self.builds.is_empty() {
            return Ok(self.exact());
        }
        let (_, id) = self.builds.iter().find(|(other, _)| other == platform).ok_or_else(|| {
            format!("{} was not sent for {platform}; apply the deployment again", self.brief())
        })?;
        let tag = Some(format!("{DELIVERED}{id}"));
        Ok(Self { tag, digest: None, builds: Builds::new(), ..self.clone() })
    }

    /// Of a name that [`Self::on_device`] gave to a build.
    pub(crate) fn delivered_id(&self) -> Option<BlobHash> {
        self.tag()?.strip_prefix(DELIVERED)?.parse().ok()
    }

    /// What decides the bytes: beside a digest, a tag is only a remark.
    pub fn exact(&self) -> Self {
        Self { tag: self.tag.clone().filter(|_| self.digest.is_none()), ..self.clone() }
    }
}

fn split_port(registry: &str) -> (&str, Option<&str>) {
    let split = registry.rsplit_once(':').filter(|_| !registry.ends_with(']'));
    split.map_or((registry, None), |(host, port)| (host, Some(port)))
}

fn made_of(text: &str, plain: fn(&char) -> bool, inner: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| plain(&c) || inner.contains(c))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = split_port(registry);
    let address = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let named = host.split('.').all(|label| made_of(label, char::is_ascii_alphanumeric, "-"));
    let is_host = address.map_or(named, |address| made_of(address, char::is_ascii_hexdigit, ":."));
    // Docker lets through what could be the first part of a repository.
    (is_host && port.is_none_or(|port| made_of(port, char::is_ascii_digit, "")))
        || is_repository(registry)
}

fn is_repository(repository: &str) -> bool {
    let plain = |c: &char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let edge = |c: char| plain(&c);
    repository
        .split('/')
        .all(|part| made_of(part, plain, "._-") && part.starts_with(edge) && part.ends_with(edge))
}

fn has_plain_separators(repository: &str) -> bool {
    let mut runs = repository.split(|c: char| c.is_ascii_alphanumeric() || c == '/');
    runs.all(|run| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-'))
}

fn not_a_name<T>(given: &str, fix: &str) -> Result<T, String> {
    Err(format!("{} is not an image's name; {fix}", quote(given)))
}

/// By the rules of distribution/reference, which Docker and podman both use.
impl FromStr for ImageRef {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let image = Self::read(given)?;
        let host = split_port(&image.registry).0;
        let is_odd = |label: &str| label.starts_with('-') || label.ends_with('-');
        if is_hex(given, 64) {
            not_a_name(given, "that is an image's id, which no registry knows")
        } else if host.split('.').any(is_odd)
            || (host.starts_with('[') && host.contains('.'))
            || (host.contains('_') && !has_plain_separators(host))
        {
            not_a_name(given, "its registry is not a host's name")
        } else if !has_plain_separators(&image.repository) {
            not_a_name(given, "only . _ __ or dashes may stand between its letters and digits")
        } else {
            Ok(image)
        }
    }
}

impl ImageRef {
    /// Also takes some names that no runtime does, since a stored spec may have one.
    fn read(given: &str) -> Result<Self, String> {
        let bad = |fix: &str| not_a_name(given, fix);
        let (name, digest) = given.split_once('@').map_or((given, None), |(n, d)| (n, Some(d)));
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, digest.is_none().then_some("latest")),
        };
        let is_domain = |host: &str| host.contains(['.', ':']);
        let has_capital = |host: &str| host.bytes().any(|byte| byte.is_ascii_uppercase());
        let (registry, repository) = match name.split_once('/') {
            Some(("index.docker.io", rest)) => ("docker.io", rest),
            Some((host, rest)) if is_domain(host) || has_capital(host) || host == "localhost" => {
                (host, rest)
            }
            _ => ("docker.io", name),
        };
        // Without a dot, only its capitals mark it as a host.
        let host =
            if is_domain(registry) { registry.to_ascii_lowercase() } else { registry.into() };
        let official = registry == "docker.io" && !repository.contains('/');
        let repository = format!("{}{repository}", if official { "library/" } else { "" });
        let is_tag = |tag: &str| {
            made_of(tag, char::is_ascii_alphanumeric, "._-")
                && tag.len() <= 128
                && !tag.starts_with(['.', '-'])
        };
        let is_digest = |digest: &str| {
            let kinds = [("sha256:", 64), ("sha384:", 96), ("sha512:", 128)];
            kinds.iter().any(|(kind, length)| {
                digest.strip_prefix(kind).is_some_and(|hex| is_hex(hex, *length))
            })
        };
        if given.contains("://") {
            return bad("leave out the part up to ://");
        } else if given.contains("${") {
            return bad("an image can't vary by device; make a deployment for each");
        } else if !is_registry(registry) || !is_repository(&repository) {
            return bad("write it in lower case, like \"docker.io/library/nginx:1.27\"");
        } else if host.len().max(repository.len()) > 255 {
            return bad("a repository's name has at most 255 characters");
        } else if !tag.is_none_or(is_tag) {
            return bad("a tag has 1 to 128 letters, digits, _, . and -");
        } else if !digest.is_none_or(is_digest) {
            return bad("a digest is sha256: and 64 hexadecimal digits");
        }
        Ok(Self {
            registry: host,
            repository,
            tag: tag.map(Into::into),
            digest: digest.map(Into::into),
            builds: Builds::new(),
        })
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn short_names_expand_as_in_docker() {
        for (given, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("docker.io/nginx:1.27", "docker.io/library/nginx:1.27"),
            ("grafana/grafana", "docker.io/grafana/grafana:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("[::1]:5000/a/b:c", "[::1]:5000/a/b:c"),
            ("NAS/app", "NAS/app:latest"),
            ("a.io/b__c--d.e:_F", "a.io/b__c--d.e:_F"),
        ] {
            assert_eq!(given.parse::<ImageRef>().unwrap().to_string(), full);
        }
        for bad in
            ["", "Nginx", "a b", "a:", "a@sha256:1", "https://a.io/b", "a.io/../b", "dir:/etc"]
        {
            assert!(bad.parse::<ImageRef>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_name_that_no_runtime_takes_is_refused_unless_it_is_stored_already() {
        for bad in ["-bad.example.com/app", "a.io/b..c", "a.io/b___c", "b_-c", &"a".repeat(64)] {
            assert!(bad.parse::<ImageRef>().is_err(), "{bad}");
            assert!(serde_json::from_value::<ImageRef>(bad.into()).is_ok(), "{bad}");
        }
    }

    #[test]
    fn a_pinned_image_keeps_its_tag_only_for_show() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let pinned = "a.io/b:1".parse::<ImageRef>().unwrap().pinned_to(&digest).unwrap();
        assert_eq!(pinned.to_string(), format!("a.io/b:1@{digest}"));
        assert_eq!(pinned.exact().to_string(), format!("a.io/b@{digest}"));
        assert!(pinned.pinned_to("sha256:../x").is_err());
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back_the_same(given in "[a-cA0./:_@\\[\\]-]{0,12}") {
            if let Ok(image) = given.parse::<ImageRef>() {
                prop_assert_eq!(image.to_string().parse(), Ok(image));
            }
        }
    }
}
