//! `apply --build`.

use super::*;
use serde_json::json;

/// Runs `apply`, with `builder` as this machine's podman.
fn apply(nats: &Nats, builder: &Podman, args: &[&str]) -> Outcome {
    let args = [&["apply", "--name", "shop", "-l", "*"], args].concat();
    run(nats.ctl_command(&args).env("PATH", builder.as_program()))
}

fn builder() -> Podman {
    let builder = Podman::new();
    builder.import("localhost/base:1", "base", &[]);
    builder
}

#[test]
fn one_command_leads_from_a_dockerfile_to_a_running_device() {
    let (rig, builder, port) = (Rig::start(), builder(), free_port());
    let _device = rig.device("a", "");
    rig.dir.write(
        "web/Dockerfile.template",
        "FROM localhost/base:1 AS wanted\nARG WORD\nCOPY page /\nHEALTHCHECK CMD test -e /tmp/ready\n\
         RUN --mount=type=secret,id=key printf \"$WORD $(cat /page /run/secrets/key) %s\" \"$(echo %%BALENA_ARCH%% | tr -cd %)\" > /www/index.html\n\
         FROM wanted\nRUN false\n",
    );
    rig.dir.write("web/page", "one ");
    rig.dir.write("key", "k");
    let compose = rig.dir.write(
        "compose.yaml",
        file(&format!(
            "services:
  web:
    build: {{ context: web, target: wanted, network: none, args: [WORD=built], secrets: [key] }}
    ports: ['127.0.0.1:{port}:80']
    stop_grace_period: 0s
  job:
    build: {{ dockerfile_inline: 'FROM localhost/base:1' }}
    command: sleep 9999
    stop_grace_period: 0s
    depends_on: {{ web: {{ condition: service_healthy }} }}
secrets: {{ key: {{ file: key }} }}"
        )),
    );
    let apply = |flags: &[&str]| apply(&rig.nats, &builder, &[&["-f", &compose], flags].concat());
    apply(&[]).fails(1, "pass --build");
    apply(&["--build"]).ok();
    wait_page(port, "built one k ");
    rig.podman.exec(".web.", "sleep 2");
    assert_eq!(rig.podman.running(".job."), [], "it waits for the image's check");
    rig.podman.exec(".web.", "touch /tmp/ready");
    rig.podman.wait_output(".job.", "echo up", "up");
    assert_has(&apply(&["--build", "--dry-run"]).ok(), "shop unchanged");

    rig.dir.write("web/page", "two ");
    apply(&["--build"]).ok();
    wait_page(port, "built two k ");

    rig.dir.write("web/Dockerfile", "FROM localhost/base:1 AS wanted\nRUN echo broken; exit 3\n");
    let failed = apply(&["--build"]);
    failed.fails(1, "compose.yaml:5: can't build web: ");
    assert_has(&failed.err, "\nbroken\n");
    wait_page(port, "built two k ");
}

#[test]
fn a_folder_with_only_a_dockerfile_is_built_for_each_selected_platform() {
    let (nats, builder, dir) = (Nats::start(), builder(), Dir::new());
    nats.devices();
    dir.write("Dockerfile", "FROM scratch\nCOPY Dockerfile /\n");
    let apply = |flags: &[&str]| apply(&nats, &builder, &[&["-f", &dir.join("")], flags].concat());
    apply(&[]).fails(1, "pass --build");
    apply(&["--build"]).fails(1, "name a processor with --platform");
    let mut wire = Wire::connect(&nats);
    for (id, arch, machine) in [("pi-3", "arm", "armv7l"), ("pi-5", "arm64", "aarch64")] {
        wire.beat(id, json!({ "labels": { "arch": arch }, "inventory": { "arch": machine }, "agent_version": "0.2.0" }));
    }
    apply(&["--build"]).ok();
    let images = nats.ctl(&["get", "images", "-o", "json"]).json();
    let platforms = images.as_array().unwrap().iter().map(|one| one["platforms"][0].clone());
    assert_eq!(Vec::from_iter(platforms), ["arm/v7", "arm64"]);

    std::fs::remove_file(dir.join("Dockerfile")).unwrap();
    dir.write("Dockerfile.template", "FROM scratch\nWORKDIR /any-%%BALENA_ARCH%%\nCOPY . .\n");
    dir.write("Dockerfile.aarch64", "FROM scratch\nCOPY . /own\n");
    let built = apply(&["--build"]);
    ["/any-armv7hf", "COPY . /own"].iter().for_each(|step| assert_has(&built.err, step));
    built.ok();
}

/// `make test-compose` runs this, with `DOCKER_BIN` as the folders of Docker's programs.
#[test]
fn slow_docker_builds_where_there_is_no_podman() {
    Host::run(|_| {
        let (rig, dir, port) = (Rig::start(), Dir::new(), free_port());
        let _device = rig.device("a", "");
        let programs = std::env::var("DOCKER_BIN").unwrap();
        let (root, path) = (dir.path().display(), std::env::var("PATH").unwrap());
        let flags = format!(
            "--data-root {root}/data --exec-root {root}/run --pidfile {root}/pid -H unix://{root}/socket \
             --config-file {} --storage-driver vfs --bridge none --iptables=false",
            dir.write("daemon.json", json!({ "deprecated-key-path": dir.join("key") }).to_string()),
        );
        let mut daemon = command("dockerd", &Vec::from_iter(flags.split_whitespace()));
        let mut daemon = Process::spawn(daemon.env("PATH", format!("{programs}:{path}:/usr/sbin")));
        daemon.wait_log("API listen");
        sh(&format!("cp /bin/busybox {}", rig.dir.write("web/busybox", "")));
        sh(&format!("chmod +x {}", rig.dir.join("web/busybox")));
        rig.dir.write("web/index.html", "by docker");
        // The same layer twice, which Docker saves as a link.
        let steps = "FROM scratch\nCOPY . /\nCOPY index.html /\nCOPY index.html /\nCMD [\"/busybox\", \"httpd\", \"-f\"]\n";
        rig.dir.write("web/Dockerfile", steps);
        let compose =
            format!("services: {{ web: {{ build: web, ports: ['127.0.0.1:{port}:80'] }} }}");
        let args = [
            "apply",
            "-f",
            &rig.dir.write("compose.yaml", compose),
            "--name",
            "shop",
            "-l",
            "*",
            "--build",
        ];
        let mut apply = rig.nats.ctl_command(&args);
        let outcome = run(apply
            .env("PATH", &programs)
            .env("HOME", dir.path())
            .env("DOCKER_HOST", format!("unix://{root}/socket")));
        daemon.end(Signal::TERM);
        assert_has(&outcome.err, "with docker");
        outcome.ok();
        wait_page(port, "by docker");
    });
}
