//! `apply` reaches a registry with whatever login podman would use.

use crate::harness::*;
use data_encoding::BASE64;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

fn pin(nats: &Nats, image: &str, auth: &Value) -> Outcome {
    let home = Dir::new();
    home.write(".docker/config.json", auth.to_string());
    let (user, password) = REGISTRY_LOGIN.split_once(':').unwrap();
    let answer = json!({ "Username": user, "Secret": password });
    let helper = home.write("docker-credential-test", format!("#!/bin/sh\necho '{answer}'"));
    sh(&format!("chmod +x {helper}"));
    let app =
        home.write("app.toml", manifest("shop", &format!("[containers.web]\nimage = {image:?}")));
    let path = format!("{}:/usr/bin:/bin", home.path().display());
    run(nats.ctl_command(&["apply", "-f", &app]).env("HOME", home.path()).env("PATH", path))
}

fn saved(login: &str) -> Value {
    json!({ "auth": BASE64.encode(login.as_bytes()) })
}

#[test]
fn helpers_and_logins_for_one_path_are_used() {
    let (nats, registry) = (Nats::start(), Registry::start(true));
    let image = registry.push("zeta/shop:1", "one").0;
    let host = format!("127.0.0.1:{}", registry.port);
    let [right, wrong] = [REGISTRY_LOGIN, "puller:wrong"].map(saved);
    pin(&nats, &image, &json!({ "auths": { format!("{host}/alpha"): right } }))
        .fails(1, "refused access");
    for auth in [
        json!({ "credHelpers": { &host: "test" }, "auths": { &host: wrong } }),
        json!({ "credsStore": "test", "auths": { &host: {} } }),
        json!({ "auths": { format!("{host}/alpha"): wrong, format!("{host}/zeta"): right, &host: wrong } }),
    ] {
        pin(&nats, &image, &auth).ok();
    }
}

/// No real registry does these on demand.
#[test]
fn a_login_follows_a_redirect_on_its_host_and_a_busy_registry_is_asked_again() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let (found, asked) =
        (format!("200 OK\r\nDocker-Content-Digest: {digest}"), Arc::new(AtomicUsize::new(0)));
    let port = service(move |mut stream| {
        let mut reader = BufReader::new(stream.try_clone()?);
        if reader.fill_buf()?.first() != Some(&b'H') {
            return Ok(());
        }
        let head = String::from_iter(
            reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
        );
        let answer = if !head.contains(&BASE64.encode(REGISTRY_LOGIN.as_bytes())) {
            "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"test\""
        } else if !head.contains("/moved") {
            "307 Temporary Redirect\r\nLocation: /moved"
        } else if asked.fetch_add(1, Ordering::Relaxed) < 2 {
            "429 Too Many Requests\r\nRetry-After: 0"
        } else {
            &found
        };
        write!(stream, "HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    });
    let (nats, host) = (Nats::start(), format!("127.0.0.1:{port}"));
    pin(&nats, &format!("{host}/shop:1"), &json!({ "auths": { &host: saved(REGISTRY_LOGIN) } }))
        .ok();
    assert_has(&nats.ctl(&["describe", "deployment", "shop"]).ok(), &digest);
}
