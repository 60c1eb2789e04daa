use crate::harness::*;
use data_encoding::BASE64URL_NOPAD;
use nkeys::KeyPair;
use serde_json::json;

/// The agent gets in with `keys` and a file `secret`, and fleetctl with `flags` and the same file.
fn both_log_in(server: &str, keys: &str, secret: &str, flags: &[&str]) {
    let nats = Nats::with(server);
    let agent = Agent::start_with(
        &config("d", &nats.url(), &format!("[credentials]\n{keys}")),
        |dir, command| {
            dir.write("secret", secret);
            command.env("RUST_LOG", "trace,async_nats=trace");
        },
    );
    agent.wait_ready();
    let file = agent.dir.join("secret");
    let args = [&["get", "devices"], flags, &[&file]].concat();
    wait_until("the device", || nats.ctl(&args).ok().contains("online"));
    nats.ctl(&["get", "devices"]).fails(1, "rejected the credentials");
    let private =
        secret.split_whitespace().rfind(|word| word.len() > 6 && !word.contains("--")).unwrap();
    assert!(!agent.log().contains(private));
}

#[test]
fn a_password_file_from_windows() {
    let server = "authorization { user: u, password: \"p@ss hunter2\" }";
    let keys = "nats_user = \"u\"\nnats_pass_file = \"secret\"";
    both_log_in(server, keys, "\u{feff}p@ss hunter2\r\n", &["--user", "u", "--password-file"]);
}

#[test]
fn a_token_inline_or_in_a_file() {
    for keys in ["token = \"hunter2\"", "type = \"token\"\ntoken_file = \"secret\""] {
        both_log_in("authorization { token: hunter2 }", keys, "hunter2\n", &["--token-file"]);
    }
}

#[test]
fn an_nkey_inline_or_in_a_file() {
    let key = KeyPair::new_user();
    let server = format!("authorization {{ users: [{{ nkey: {} }}] }}", key.public_key());
    let seed = key.seed().unwrap();
    for keys in [&format!("nkey = {seed:?}"), "nkey_file = \"secret\""] {
        both_log_in(&server, keys, &format!("{seed}\n"), &["--nkey"]);
    }
}

#[test]
fn a_creds_file() {
    let jwt = |issuer: &KeyPair, subject: &KeyPair, kind: &str| {
        let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "imports": -1, "exports": -1 });
        let nats = json!({ "type": kind, "version": 2, "limits": limits, "subs": -1, "data": -1, "payload": -1 });
        let claims = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": nats });
        let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims];
        let signed =
            parts.map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".");
        format!("{signed}.{}", BASE64URL_NOPAD.encode(&issuer.sign(signed.as_bytes()).unwrap()))
    };
    let (operator, account, user) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_user());
    let server = format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload: {{ {}: {} }}",
        jwt(&operator, &operator, "operator"),
        account.public_key(),
        jwt(&operator, &account, "account"),
    );
    let creds = format!(
        "-----BEGIN NATS USER JWT-----\r\n{}\r\n------END NATS USER JWT------\r\n\r\n\
         -----BEGIN USER NKEY SEED-----\r\n{}\r\n------END USER NKEY SEED------",
        jwt(&account, &user, "user"),
        user.seed().unwrap(),
    );
    both_log_in(&server, "creds_file = \"secret\"", &creds, &["--creds"]);
}

#[test]
fn rejected_credentials_back_off_and_recover_when_restored() {
    let nats = Nats::with("authorization { token: old }");
    let agent = Agent::start(&config("d", &nats.url(), "[credentials]\ntoken = \"old\""));
    agent.wait_ready();
    let revoked = std::time::Instant::now();
    nats.configure("authorization { token: other }");
    assert_eq!(agent.wait_condition("nats-auth-rejected").0, 503);
    wait_until("a third rejection", || agent.metric("nats_connect_failures_total") >= 3.0);
    assert!(revoked.elapsed() >= seconds(3.0), "the waits are at least 1 s and 2 s");
    nats.configure("authorization { token: old }");
    agent.wait_ready();
}

#[test]
fn a_file_that_arrives_late_or_is_rotated_needs_no_restart() {
    let nats = Nats::with("authorization { token: first }");
    let agent = Agent::start(&config("d", &nats.url(), "[credentials]\ntoken_file = \"token\""));
    assert_has(&agent.wait_condition("credentials-unreadable").1, &agent.dir.join("token"));
    agent.dir.write("token", "first");
    agent.wait_ready();
    nats.configure("authorization { token: second }");
    agent.wait_condition("nats-auth-rejected");
    agent.dir.write("token", "second");
    agent.wait_ready();
}
