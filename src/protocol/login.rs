//! A registry's user and password, as a secret holds them.

use crate::sys::secret::Secret;
use crate::sys::text;
use data_encoding::BASE64;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Login {
    pub user: String,
    pub password: Secret,
}

impl Login {
    /// From `USER:PASSWORD`, or the JSON that `docker login` and `podman login` write. `place` is a
    /// registry, or a repository with its registry.
    pub fn parse(secret: &[u8], place: &str) -> Result<Self, String> {
        // Secrets are stored as they came, and fleets have some in UTF-16 without a byte-order mark.
        let text = text::decode(secret).replace('\0', "");
        if !text.trim_start().starts_with('{') {
            return Self::split(text.trim())
                .ok_or("is neither USER:PASSWORD nor a Docker config.json".into());
        }
        let config: Value =
            serde_json::from_slice(text.as_bytes()).map_err(|_| "is not valid JSON")?;
        let registry = host(place);
        // A secret is named for its image, so its login for another part of that registry is meant too.
        let mut entries = config["auths"].as_object().into_iter().flatten();
        let other = || {
            entries
                .find(|(address, _)| host(address) == registry)
                .and_then(|(_, entry)| Self::of_entry(entry))
        };
        let is_elsewhere =
            config["credsStore"].is_string() || config["credHelpers"][registry].is_string();
        Self::nearest(&config, place).or_else(other).ok_or_else(|| match is_elsewhere {
            true => format!(
                "leaves the login for {registry} to a credential helper; set it to USER:PASSWORD"
            ),
            false => format!("has no login for {registry}"),
        })
    }

    /// The entry of `auths` for the longest start of `place`, as podman picks it.
    pub(crate) fn nearest(config: &Value, place: &str) -> Option<Self> {
        let covering = config["auths"].as_object()?.iter().filter_map(|(address, entry)| {
            let path = address
                .split_once('/')
                .filter(|_| !address.contains("://"))
                .map_or("", |(_, path)| path);
            let scope = format!("{}/{path}", host(address));
            let rest = place.strip_prefix(scope.trim_end_matches('/'))?;
            let login =
                Self::of_entry(entry).filter(|_| rest.is_empty() || rest.starts_with('/'))?;
            Some((rest.len(), login))
        });
        covering.min_by_key(|(rest, _)| *rest).map(|(_, login)| login)
    }

    fn of_entry(entry: &Value) -> Option<Self> {
        match entry["username"].as_str().zip(entry["password"].as_str()) {
            Some((user, password)) => Self::split(&format!("{user}:{password}")),
            None => {
                Self::split(&text::decode(&BASE64.decode(entry["auth"].as_str()?.as_bytes()).ok()?))
            }
        }
    }

    fn split(pair: &str) -> Option<Self> {
        let (user, password) = pair.split_once(':')?;
        Some(Self { user: user.into(), password: password.to_owned().into() })
    }
}

/// Docker files its own registry under a URL.
fn host(address: &str) -> &str {
    match address.rsplit("://").next().and_then(|rest| rest.split('/').next()) {
        Some("index.docker.io" | "registry-1.docker.io") => "docker.io",
        host => host.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mangle;

    #[test]
    fn both_forms_give_the_same_login() {
        let config = br#"{"auths":{"https://index.docker.io/v1/":{"auth":"bWU6cDpx"}}}"#;
        assert_eq!(Login::parse(config, "docker.io"), Login::parse(b"me:p:q\r\n", "any"));
        assert_eq!(Login::parse(config, "docker.io").unwrap().password.expose(), "p:q");
        assert_eq!(
            Login::parse(config, "docker.io"),
            Login::parse(b"m\0e\0:\0p\0:\0q\0\r\0\n\0", "any")
        );
        assert_eq!(Login::parse(config, "quay.io").unwrap_err(), "has no login for quay.io");
    }

    #[test]
    fn the_login_for_the_longest_start_of_the_repository_wins() {
        let entry = |user| serde_json::json!({ "username": user, "password": "x" });
        let auths = serde_json::json!({ "r/alpha": entry("a"), "r/zeta": entry("z"), "r/zeta/deep": entry("d"), "https://r/v1/": entry("r") });
        let config = serde_json::json!({ "auths": auths }).to_string();
        for (place, user) in
            [("r/zeta/app", "z"), ("r/zeta/deep", "d"), ("r/zetas/app", "r"), ("r", "r")]
        {
            assert_eq!(Login::parse(config.as_bytes(), place).unwrap().user, user, "{place}");
        }
    }

    #[test]
    fn no_refusal_quotes_the_secret() {
        let samples = [
            "me:hunter2",
            r#"{"auths":{"r":{"username":"me","password":"hunter2"}}}"#,
            r#"{"auths":{"https://r/":{"auth":"bWU6cDpx"}}}"#,
        ];
        mangle::check(
            &samples,
            |given| Login::parse(given.as_bytes(), "r"),
            |_, login| {
                login.map_or_else(
                    |cause| !cause.contains("hunter"),
                    |login| !login.user.contains(':'),
                )
            },
        );
    }
}
