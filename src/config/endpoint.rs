//! The `[nats]` and `[credentials]` sections, which the agent's config and fleetctl's contexts share.

use super::document::{Field, Table};
use super::writer::TomlWriter;
use crate::net::nats::oidc::{Grant, Oidc};
use crate::net::nats::{Credentials, Endpoint, NatsUrl, SecretSource};
use crate::net::provider::Provider;
use crate::net::tls::TlsFiles;
use crate::sys::text;

const NATS_KEYS: &[&str] = &["urls", "tls"];
const TLS_KEYS: &[&str] = &["ca", "cert", "key"];
const CREDENTIAL_KEYS: &[&str] = &[
    "type",
    "nats_user",
    "nats_pass",
    "nats_pass_file",
    "token",
    "token_file",
    "nkey",
    "nkey_file",
    "creds_file",
    "key_path",
    "oidc_issuer_url",
    "audience",
    "client_id",
    "client_secret",
    "client_secret_file",
    "resource",
    "scope",
    "oidc_ca",
    "sentinel",
    "sentinel_file",
];
/// What a client may ask its provider for.
const PARAMETERS: [&str; 3] = ["audience", "resource", "scope"];

/// The keys of each section.
pub const KEYS: [(&str, &[&str]); 3] =
    [("credentials", CREDENTIAL_KEYS), ("nats", NATS_KEYS), ("nats.tls", TLS_KEYS)];

const MAX_URLS: usize = 16;

/// Each `type`, with the keys that go with it.
const KINDS: [(&str, &[&str]); 7] = [
    ("toml-shared", &["nats_user", "nats_pass", "nats_pass_file"]),
    ("token", &["token", "token_file"]),
    ("nkey", &["nkey", "nkey_file"]),
    ("creds", &["creds_file"]),
    ("none", &[]),
    (
        "zitadel-jwt",
        &["key_path", "oidc_issuer_url", "audience", "oidc_ca", "sentinel", "sentinel_file"],
    ),
    (
        "oidc",
        &[
            "client_id",
            "oidc_issuer_url",
            "client_secret",
            "client_secret_file",
            "audience",
            "resource",
            "scope",
            "oidc_ca",
            "sentinel",
            "sentinel_file",
        ],
    ),
];

/// With `open_files`, a credentials or TLS file that can't be used is a mistake too.
pub fn read(root: &Table<'_>, open_files: bool) -> Option<Endpoint> {
    let (nats, login) = (root.section("nats"), root.section("credentials"));
    let tls_table = nats.section("tls");
    let tls = tls_files(&tls_table);
    let credentials = credentials(&login);
    let urls = nats
        .require("urls", "add urls = [\"nats://HOST:4222\"] under [nats]")
        .and_then(|field| urls(&field, &tls, credentials.as_ref()));
    if open_files && let Err(error) = tls.load() {
        tls_table.fail::<()>(format_args!("nats.tls: {error}"));
    }
    let credentials = credentials?;
    // An inline seed is always checked: it can't be mended without editing the config.
    if (open_files || credentials.file().is_none())
        && let Err(error) = credentials.load()
    {
        let culprit = login
            .entries()
            .find(|(key, _)| key.ends_with("_file") || ["nkey", "key_path"].contains(key));
        return culprit.map_or_else(|| login.fail(&error), |(_, field)| field.fail(&error));
    }
    Some(Endpoint { urls: urls?, credentials, tls })
}

fn urls(field: &Field<'_>, tls: &TlsFiles, login: Option<&Credentials>) -> Option<Vec<NatsUrl>> {
    let lists: Vec<_> =
        field.list().iter().map(|item| item.check(NatsUrl::parse_list(item.text()?))).collect();
    let urls = lists.into_iter().collect::<Option<Vec<_>>>()?.concat();
    let plain_websocket = urls.iter().any(|url| url.address().scheme() == "ws");
    if !(1..=MAX_URLS).contains(&urls.len()) {
        field.fail(format_args!("give 1 to {MAX_URLS} URLs"))
    } else if plain_websocket && tls.paths().next().is_some() {
        field.fail("ws:// has no TLS, but [nats.tls] is set; use wss://")
    } else if login.is_some_and(|login| *login != Credentials::None)
        && urls.iter().any(|url| url.login().is_some())
    {
        field.fail("a URL has a login, and so has [credentials]; keep one")
    } else {
        Some(urls)
    }
}

fn tls_files(table: &Table<'_>) -> TlsFiles {
    let path = |key| table.get(key).and_then(|field| field.path());
    if table.get("key").is_some() {
        table.require("cert", "a key needs its certificate");
    }
    TlsFiles { ca: path("ca"), cert: path("cert"), key: path("key") }
}

fn credentials(table: &Table<'_>) -> Option<Credentials> {
    let (kind, keys) = match table.get("type") {
        Some(field) => {
            let given = field.text()?.trim();
            let unknown = || field.fail(text::not_one_of(given, &KINDS.map(|(kind, _)| kind)));
            KINDS.into_iter().find(|(kind, _)| *kind == given).or_else(unknown)?
        }
        None => {
            let has = |key: &str| table.get(key).is_some();
            // The two kinds with a provider share most of their keys.
            let mut kinds =
                KINDS.into_iter().filter(|(kind, _)| *kind != "zitadel-jwt" || has("key_path"));
            kinds.find(|(_, keys)| keys.iter().any(|key| has(key))).unwrap_or(("none", &[]))
        }
    };
    for (key, field) in table.entries() {
        if key != "type" && CREDENTIAL_KEYS.contains(&key) && !keys.contains(&key) {
            field.fail::<()>(format_args!(
                "not a key of type \"{kind}\"; keep one kind of credentials"
            ));
        }
    }
    Some(match kind {
        "toml-shared" => {
            let password = secret(table, "nats_pass");
            let user = filled(&table.require("nats_user", "a password needs its user")?)?;
            Credentials::Password { user, password: password? }
        }
        "token" => Credentials::Token(secret(table, "token")?),
        "nkey" => Credentials::Nkey(secret(table, "nkey")?),
        "creds" => Credentials::Creds(table.require("creds_file", "name the .creds file")?.path()?),
        "zitadel-jwt" | "oidc" => Credentials::Oidc(Box::new(oidc(table, kind == "oidc")?)),
        _ => Credentials::None,
    })
}

fn oidc(table: &Table<'_>, is_client: bool) -> Option<Oidc> {
    let issuer =
        table.require("oidc_issuer_url", "give the provider's URL").and_then(|field| field.parse());
    let ca = table.get("oidc_ca").and_then(|field| field.path());
    let has_sentinel = table.get("sentinel").or(table.get("sentinel_file")).is_some();
    let sentinel = has_sentinel.then(|| secret(table, "sentinel")).flatten();
    let grant = if is_client {
        let given = |key| Some((key, filled(&table.get(key)?)?));
        let parameters = PARAMETERS.into_iter().filter_map(given).collect();
        let secret = secret(table, "client_secret");
        let id = filled(&table.require("client_id", "give this device's client at the provider")?)?;
        Grant::Client { id, secret: secret?, parameters }
    } else {
        let key = table
            .require("key_path", "name the service user's key file")
            .and_then(|field| field.path());
        let audience = filled(&table.require("audience", "give the project's id")?)?;
        Grant::Zitadel { key: key?, audience }
    };
    Some(Oidc {
        provider: Provider { issuer: issuer?, ca },
        grant,
        sentinel,
        held: Default::default(),
    })
}

/// `key`, or the file that `key_file` names.
fn secret(table: &Table<'_>, key: &str) -> Option<SecretSource> {
    let file_key = format!("{key}_file");
    match table.get(&file_key) {
        Some(file) if table.get(key).is_some() => {
            file.fail(format_args!("{key} is set too; keep one"))
        }
        Some(file) => file.path().map(SecretSource::File),
        None => {
            let inline = table.require(key, &format!("set it, or {file_key}"))?;
            Some(SecretSource::Inline(filled(&inline)?.into()))
        }
    }
}

/// An empty login is nearly always a template's unset variable.
fn filled(field: &Field<'_>) -> Option<String> {
    match field.text()? {
        "" => field.fail("the value is empty; fill it in"),
        text => Some(text.to_owned()),
    }
}

/// Writes what [`read`] reads.
pub fn write(out: &mut TomlWriter, endpoint: &Endpoint) {
    out.section("nats");
    let urls: Vec<String> = endpoint.urls.iter().map(|url| url.with_login(out.secrets())).collect();
    out.list("urls", &urls);
    let TlsFiles { ca, cert, key } = &endpoint.tls;
    if endpoint.tls.paths().next().is_some() {
        out.section("nats.tls");
    }
    for (name, path) in [("ca", ca), ("cert", cert), ("key", key)] {
        path.iter().for_each(|path| out.path(name, path));
    }
    out.section("credentials");
    let (kind, secret) = match &endpoint.credentials {
        Credentials::Oidc(oidc) => return write_oidc(out, oidc),
        Credentials::None => ("none", None),
        Credentials::Password { password, .. } => ("toml-shared", Some(("nats_pass", password))),
        Credentials::Token(token) => ("token", Some(("token", token))),
        Credentials::Nkey(seed) => ("nkey", Some(("nkey", seed))),
        Credentials::Creds(path) => ("creds", Some(("creds", &SecretSource::File(path.clone())))),
    };
    out.text("type", kind);
    if let Credentials::Password { user, .. } = &endpoint.credentials {
        out.text("nats_user", user);
    }
    if let Some((key, source)) = secret {
        write_secret(out, key, source);
    }
}

fn write_secret(out: &mut TomlWriter, key: &str, source: &SecretSource) {
    match source {
        SecretSource::Inline(secret) => out.secret(key, secret),
        SecretSource::File(path) => out.path(&format!("{key}_file"), path),
    }
}

fn write_oidc(out: &mut TomlWriter, Oidc { provider, grant, sentinel, .. }: &Oidc) {
    match grant {
        Grant::Zitadel { key, audience } => {
            out.text("type", "zitadel-jwt");
            out.path("key_path", key);
            out.text("audience", audience);
        }
        Grant::Client { id, secret, parameters } => {
            out.text("type", "oidc");
            out.text("client_id", id);
            write_secret(out, "client_secret", secret);
            parameters.iter().for_each(|(key, value)| out.text(key, value));
        }
    }
    out.text("oidc_issuer_url", &provider.issuer);
    provider.ca.iter().for_each(|path| out.path("oidc_ca", path));
    sentinel.iter().for_each(|source| write_secret(out, "sentinel", source));
}
