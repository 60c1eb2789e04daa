use crate::harness::*;
use std::os::unix::fs::PermissionsExt;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backup-v1.json");

#[test]
fn a_backup_of_the_first_format_restores_to_its_exact_bytes_and_headers() {
    let (nats, dir) = (Nats::start(), Dir::new());
    nats.ctl(&["backup", &dir.join("again")]).fails(1, "nothing stored");
    assert_has(&nats.ctl(&["restore", GOLDEN]).ok(), "6 keys restored");
    nats.ctl(&["restore", GOLDEN]).ok();
    nats.ctl(&["backup", &dir.join("again")]).ok();
    assert_eq!(dir.read("again"), std::fs::read_to_string(GOLDEN).unwrap());
    assert_has(&dir.read("again"), "X-Signed-By");
    assert_eq!(std::fs::metadata(dir.join("again")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_has(&nats.ctl(&["describe", "deployment", "web"]).ok(), "ports = [\"8080:80\"]");
    assert_has(&nats.ctl(&["var", "list"]).ok(), "Till 7");
}

#[test]
fn what_is_damaged_or_incomplete_is_neither_restored_nor_backed_up() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let golden = std::fs::read_to_string(GOLDEN).unwrap();
    let restore = |text: &str| nats.ctl(&["restore", &dir.write("backup", text)]);
    restore(&golden[..golden.len() / 2]).fails(1, "the backup is damaged");
    restore(&golden.replace("X-Signed-By", "X-Signed-by")).fails(1, "checksum does not match");
    restore(&golden.replace("\"default\"", "\"shops\"")).fails(1, "restore it with --fleet shops");

    let mut partial: serde_json::Value = serde_json::from_str(&golden).unwrap();
    partial["keys"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("secret.device."));
    partial["sha256"] =
        fleet_agent::sys::digest::sha256(partial["keys"].to_string().as_bytes()).into();
    restore(&partial.to_string()).fails(1, "not whole: secret.device.till-07.db.");
    assert_has(&nats.ctl(&["get", "deployments"]).err, "No deployments");

    restore(&golden.replace('\n', "\r\n")).ok();
    let hash = nats.ctl(&["get", "deployments", "-o", "json"]).json()[0]["spec_hash"]
        .as_str()
        .unwrap()
        .to_owned();
    Wire::connect(&nats).publish(&format!("$KV.fleet_default.spec.{hash}"), r#"{"v":1}"#);
    nats.ctl(&["backup", &dir.join("backup")]).fails(1, "does not match its hash");
    assert_has(&dir.read("backup"), "\r\n");
}
