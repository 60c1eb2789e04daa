//! The container image, and the rendered Pods on it.

use crate::harness::*;
use crate::machine::enter_private_network;
use crate::{VERSION, dist};

const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// A podman that has the image for `arch`, and the image's name.
fn loaded(program: &str, arch: &str) -> (Podman, String) {
    let (podman, name) = (Podman::new(), format!("localhost/{program}:{VERSION}"));
    let id = podman.run(&[
        "pull",
        "-q",
        "--arch",
        arch,
        &format!("oci-archive:{}", dist(program, "image.tar")),
    ]);
    podman.run(&["tag", id.trim(), &name]);
    (podman, name)
}

#[test]
fn each_architectures_image_is_its_program_as_nobody_special() {
    for (program, arch) in
        ["fleet-agent", "fleetctl"].into_iter().flat_map(|one| [(one, "amd64"), (one, "arm64")])
    {
        let (podman, image) = loaded(program, arch);
        let facts = podman.run(&[
            "inspect",
            "--format",
            "{{.Architecture}} {{.Config.User}} {{.Config.Entrypoint}}",
            &image,
        ]);
        assert_eq!(facts.trim(), format!("{arch} 65532:65532 [/usr/bin/{program}]"));
        let root = podman.run(&["image", "mount", &image]);
        run(&mut command(
            "cmp",
            &[&format!("{}/usr/bin/{program}", root.trim()), &dist(program, arch)],
        ))
        .ok();
    }
}

#[test]
fn the_image_trusts_the_public_roots_that_it_holds_and_no_others() {
    enter_private_network();
    let ((podman, image), pki, dir) = (loaded("fleet-agent", "amd64"), Pki::new(), Dir::new());
    let roots =
        std::fs::read_to_string(podman.run(&["image", "mount", &image]).trim().to_owned() + ROOTS)
            .unwrap();
    assert_has(
        &roots,
        &std::fs::read_to_string("/usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt").unwrap(),
    );

    // No test can hold a public certificate's key, so its own authority joins the list.
    let nats = Nats::with(&pki.server_block(2020..2100, false));
    let settings =
        dir.write("config.toml", config("pod", &nats.url().replace("nats:", "tls:"), ""));
    let doctor = |roots: &str| {
        let mounts = [
            format!("--volume={settings}:/etc/fleet-agent/config.toml"),
            format!("--volume={}:{ROOTS}", dir.write("roots", roots)),
        ];
        run(podman
            .command(&["run", "--rm", "--network=host"])
            .args(mounts)
            .args([&image, "doctor"]))
    };
    doctor(&roots).fails(1, "not from a trusted authority");
    assert_has(&doctor(&(roots + &pki.dir.read("ca.pem"))).ok(), "let this device in");
}

#[test]
fn podman_plays_the_rendered_pods_until_they_report() {
    enter_private_network();
    // An address of this network that a Pod's bridge leads to.
    const HOST: &str = "192.0.2.1";
    run(&mut command("ip", &["address", "add", HOST, "dev", "lo"])).ok();
    let ((podman, image), mut hub, mut nats) =
        (loaded("fleet-agent", "amd64"), Hub::stopped(HOST, &[], &[]), Nats::stopped(""));
    nats.configure(&format!(
        "listen: {}\n{JETSTREAM}\nauthorization {{ user: me, password: 'p: \"w' }}",
        nats.port
    ));
    nats.resume();
    hub.resume();
    let url = format!("nats://{HOST}:{}", nats.port);
    let login = ["--user", "me", "--password", "p: \"w"];
    let play = |args: &[&str]| {
        let file = hub.dir.write(
            "pod.yaml",
            run(command(FLEETCTL, &["render"]).args(args).args(["--image", &image])).ok(),
        );
        podman.run(&["kube", "play", &file]);
    };
    play(
        &[&["pod", "--device-id", "Edge_01", "--nats-url", &url, "--label", "open=no"], &login[..]]
            .concat(),
    );
    let devices = wait_for("the Pod's heartbeat", || {
        Some(nats.ctl(&[&["get", "devices", "-o", "json"], &login[..]].concat()).json())
            .filter(|all| all[0]["status"] == "online")
    });
    assert_eq!([&devices[0]["device_id"], &devices[0]["labels"]["open"]], ["Edge_01", "no"]);
    podman.run(&["pod", "rm", "--all", "--force"]);

    play(&[
        "tunnel",
        "-u",
        &hub.url(),
        "-i",
        &hub.identity("edge"),
        "--target",
        "health=127.0.0.1:7777",
    ]);
    hub.wait_connected("edge");
    let (_forwarder, port) = hub.port_forward("edge", "health");
    assert_eq!(http_get(port, "/readyz").unwrap().0, 200);
    podman.run(&["pod", "rm", "--all", "--force"]);
}

#[test]
fn the_rendered_controller_works_in_the_image_that_it_names() {
    enter_private_network();
    let ((podman, _), site, kube) = (loaded("fleetctl", "amd64"), Site::start(), Kube::start());
    let (_agent, login) = (site.add("till", QUICK, &[]), site.dir.join("k8s"));
    site.ctl(&["operator", "add", "k8s", "--out", &login]).ok();
    kube.add_namespace("fleet-system");
    kube.add_definitions();
    kube.apply(&site.ctl(&["render", "controller", "--dir", &login]).ok());
    let launch = |files: &str, image: &str| {
        let secrets = format!("--volume={files}/secrets:/run/secrets:ro");
        // The kubelet mounts the token under /var/run, which is no link to /run in this image.
        let token =
            format!("--volume={files}/secrets/kubernetes.io:/var/run/secrets/kubernetes.io:ro");
        let flags = [
            "run",
            "--rm",
            "--network=host",
            "--read-only",
            "--cap-drop=all",
            "--env=KUBERNETES_*",
        ];
        podman.command(&[&flags[..], &[&secrets, &token, image]].concat())
    };
    let mut pod = kube.run_pod_by(launch, "fleet-system", "fleet-controller", &[]);
    kube.wait("device till", "online", |one| one["status"]["state"] == "online");
    pod.process.end(Signal::TERM).ok();
}
