//! `observe` and `act`.

use crate::harness::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

#[test]
fn each_action_is_answered_with_the_next_snapshot_and_a_bad_one_ends_nothing() {
    let rig = Rig::start();
    let (a, b) = (rig.device("a", ""), rig.device("b", ""));
    rig.deploy(&manifest(
        "shop",
        &(script("web", "exec httpd -f") + "ports = ['127.0.0.1::80']\nenv = { MODE = 'slow' }"),
    ));
    let seen = rig.ctl(&["observe", "--objective", "keep it up"]).json();
    let lengths = ["nodes", "pods", "deployments", "services", "configmaps", "hpas"]
        .map(|list| seen[list].as_array().unwrap().len());
    assert_eq!(
        (lengths, &seen["objective"], seen.as_object().unwrap().len()),
        ([2, 2, 1, 1, 1, 0], &json!("keep it up"), 8)
    );
    assert!(seen["events"].to_string().contains("workload-passed"));

    let mut child = rig
        .nats
        .ctl_command(&["act", "--objective", "go"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut answers, mut step) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines(), 0);
    let mut send = |line: &[u8]| {
        input.write_all(&[line, b"\r\n\n"].concat()).unwrap();
        let answer: Value = serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap();
        step += 1;
        assert_eq!(
            (&answer["step"], &answer["observation"]["objective"]),
            (&json!(step), &json!("go")),
            "{answer}"
        );
        answer
    };
    for (bad, cause) in [
        (&b"{"[..], "not an action"),
        (b"\xff", "not UTF-8"),
        (&[b' '; 3 << 20], "at most 1024 KiB"),
        (br#"{"action_type":"explode"}"#, "expected one of `scale`"),
        (br#"{"action_type":"scale","deployment":"shop"}"#, "needs replicas"),
        (br#"{"action_type":"scale","deployment":"shop","replica":2}"#, "unknown field `replica`"),
        (br#"{"action_type":"scale","deployment":"shop","replicas":-1}"#, "-1"),
        (br#"{"action_type":"scale","deployment":"shpo","replicas":2}"#, "did you mean shop?"),
        (br#"{"action_type":"patch","resource_type":"deployment","name":"shop","patch":{"selector":"none"}}"#, "act --yes"),
        (br#"{"action_type":"describe","resource_type":"pod","name":"x"}"#, "pods has no"),
        (br#"{"action_type":"drain_node","node_name":"nobody"}"#, "has no device nobody"),
    ] {
        let answer = send(bad);
        assert_eq!((&answer["ok"], &answer["result"]), (&json!(false), &Value::Null));
        assert_has(answer["error"].as_str().unwrap(), cause);
    }
    let mut act = |action: Value| {
        let answer = send(action.to_string().as_bytes());
        assert_eq!((&answer["ok"], &answer["error"]), (&json!(true), &Value::Null), "{action}");
        answer
    };
    let wait = json!({ "action_type": "wait" });
    act(
        json!({ "action_type": "scale", "deployment": "shop", "replicas": 2, "pod_name": null, "patch": null }),
    );
    let pods = act(wait.clone())["observation"]["pods"].clone();
    assert_eq!(pods.as_array().unwrap().len(), 4);

    let before = rig.podman.running(".shop.");
    act(json!({ "action_type": "delete_pod", "pod_name": pods[0]["name"] }));
    let after =
        wait_for("the new one", || Some(rig.podman.running(".shop.")).filter(|all| all.len() == 4));
    assert!(before[0] != after[0] && before[1..] == after[1..]);

    act(
        json!({ "action_type": "patch", "resource_type": "configmap", "name": "shop/web", "patch": { "data": { "MODE": "fast", "/motd": "hello" } } }),
    );
    act(
        json!({ "action_type": "patch", "resource_type": "Deployment", "name": "shop", "patch": r#"{"containers":{"web":{"hostname":"till"}}}"# }),
    );
    act(json!({ "action_type": "wait", "deployment": "shop" }));
    assert_eq!(rig.podman.exec(&b.id, "echo $MODE $(cat /motd) $(hostname)"), "fast hello till\n");

    let before = rig.podman.running(".shop.");
    act(json!({ "action_type": "rollout_restart", "deployment": "shop" }));
    act(wait);
    assert!(rig.podman.running(".shop.").iter().all(|one| !before.contains(one)));

    let hpas = act(json!({ "action_type": "set_hpa", "deployment": "shop", "min_replicas": 2, "max_replicas": 4, "cpu_target_percent": 60 }))["observation"]["hpas"].clone();
    assert_eq!((&hpas[0]["max_replicas"], &hpas[0]["cpu_target_percent"]), (&json!(4), &json!(60)));
    assert_eq!(
        act(json!({ "action_type": "drain_node", "node_name": a.id }))["observation"]["nodes"][0]["cordon"]
            ["drained"],
        true
    );
    assert!(rig.podman.running(&a.id).is_empty());
    let node =
        act(json!({ "action_type": "describe", "resource_type": "node", "name": a.id }))["result"]
            .clone();
    assert_eq!(
        (node["why"].as_array().unwrap().len(), &node["why"][0]["state"]),
        (1, &json!("drained"))
    );
    drop(input);
    assert!(child.wait().unwrap().success());
}
