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
    /// From `USER:PASSWORD`, or the JSON that `docker login` and `podman login` write.
    pub fn parse(secret: &[u8], registry: &str) -> Result<Self, String> {
        // Secrets are stored as they came, and fleets have some in UTF-16 without a byte-order mark.
        let text = text::decode(secret).replace('\0', "");
        if !text.trim_start().starts_with('{') {
            return Self::split(text.trim())
                .ok_or("is neither USER:PASSWORD nor a Docker config.json".into());
        }
        let config: Value = serde_json::from_str(&text).map_err(|_| "is not valid JSON")?;
        let mut entries = config["auths"].as_object().into_iter().flatten();
        let entry = entries.find(|(address, _)| host(address) == registry);
        entry
            .and_then(|(_, entry)| Self::of_entry(entry))
            .ok_or(format!("has no login for {registry}"))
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
