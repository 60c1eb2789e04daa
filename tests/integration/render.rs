//! The Kubernetes manifests. `scripts/test-kubernetes.sh` shows them to a real API server.

use crate::harness::*;
use serde_json::Value;

fn render(args: &[&str]) -> (String, Vec<Value>) {
    let text =
        run(command(FLEETCTL, &["render"]).args(args).args(["--image", "localhost/agent:1"])).ok();
    let objects =
        text.split("\n---\n").map(|document| serde_saphyr::from_str(document).unwrap()).collect();
    (text, objects)
}

/// Runs the Deployment's arguments with its volumes mounted, as a kubelet would.
fn run_as_pod(objects: &[Value]) -> Agent {
    let (dir, pod) = (Dir::new(), &objects.last().unwrap()["spec"]["template"]["spec"]);
    let mut script = "mount -t tmpfs none /run; mount -t tmpfs none /etc\n".to_owned();
    for (volume, mount) in pod["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .zip(pod["containers"][0]["volumeMounts"].as_array().unwrap())
    {
        let (kind, name) = match volume.get("secret") {
            Some(secret) => ("Secret", &secret["secretName"]),
            None => ("ConfigMap", &volume["configMap"]["name"]),
        };
        let object = objects
            .iter()
            .find(|one| one["kind"] == kind && one["metadata"]["name"] == *name)
            .unwrap();
        for (key, content) in object["data"].as_object().unwrap() {
            let content = content.as_str().unwrap().as_bytes();
            let bytes = if kind == "Secret" {
                data_encoding::BASE64.decode(content).unwrap()
            } else {
                content.into()
            };
            script +=
                &format!("install -D {} {}/{key}\n", dir.write(key, bytes), mount["mountPath"]);
        }
    }
    let args: Vec<&str> = pod["containers"][0]["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|arg| arg.as_str().unwrap())
        .collect();
    let agent = Agent::start_with("", |_, launch| {
        let mut pod = command(
            "unshare",
            &["--mount", "sh", "-ec", &format!("{script}exec \"$@\""), "sh", AGENT],
        );
        pod.args(&args[..args.len() - 2]).args(launch.get_args().skip(2));
        *launch = pod;
    });
    agent.wait_ready();
    agent
}

#[test]
fn a_rendered_pod_logs_in_with_its_secret_whatever_the_text() {
    let (user, password) = ("o'brien \"x\"", "p: #\"$(HOME)");
    let nats = Nats::with(&format!("authorization {{ user: {user:?}, password: '{password}' }}"));
    let flags = [
        "--user",
        user,
        "--password",
        password,
        "--label",
        "open=no",
        "--log-level",
        "info\n$(X)",
        "-n",
        "on",
    ];
    let (text, objects) = render(
        &[&["pod", "--device-id", "Till_07", "--nats-url", &nats.url()], &flags[..]].concat(),
    );
    assert!(!text.contains("HOME"));
    assert_eq!(objects[2]["metadata"]["namespace"], "on");
    assert_eq!(
        objects[2]["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"],
        "info\n$$(X)"
    );
    assert_has(&run_as_pod(&objects).log(), "device Till_07 of fleet default");

    let (text, objects) =
        render(&["pod", "--device-id", "till-07", "--nats-url", "nats://me:s3cret@nats"]);
    assert!(
        !text.contains("s3cret")
            && objects.iter().all(|one| one["metadata"]["name"] == "fleet-agent-till-07")
    );
    assert_has(&text, "runtime_enabled = false");
}

#[test]
fn a_rendered_tunnel_connects_and_never_takes_an_operators_identity() {
    let (hub, target) = (Hub::start(&[]), format!("echo=127.0.0.1:{}", echo_service()));
    let (_, objects) =
        render(&["tunnel", "-u", &hub.url(), "-i", &hub.identity("edge"), "--target", &target]);
    let _pod = run_as_pod(&objects);
    hub.wait_connected("edge");
    let (_forwarder, port) = hub.port_forward("edge", "echo");
    assert!(echoes(&visit(port)));

    let (_, objects) =
        render(&["tunnel", "-u", "hub", "--existing-secret", "theirs", "--device-id", "edge"]);
    assert_eq!(
        (
            objects.len(),
            &objects[0]["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"]
        ),
        (1, &"theirs".into())
    );
    hub.ctl(&[
        "render",
        "tunnel",
        "-u",
        "hub",
        "--image",
        "a",
        "-i",
        &hub.dir.join("keys/operator.pem"),
    ])
    .fails(1, "identity of operator admin");
}
