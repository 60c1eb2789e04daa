//! Limits, privileges, namespaces and checks.

use super::*;

/// Prints a file of cgroup v2, or else its counterpart in v1.
fn cgroup(new: &str, old: &str) -> String {
    format!("cd /sys/fs/cgroup; cat {new} 2>&- || cat {old}")
}

#[test]
fn tuning_keys_reach_the_container_and_need_no_permission() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    let disk = sh(
        "cd /sys/block; for d in *; do [ -b /dev/$d ] && [ $(cat $d/size) != 0 ] && echo $d; done | tail -1",
    );
    let disk = disk.trim();
    rig.dir.write("labels", "team=tills\n");
    rig.dir.write("app.env", "export\tMODE=on\nGRÖSSE=\"\\0101\"\n");
    rig.up(
        "shop",
        &format!(
            "services:
  app:
    <<: *idle
    mem_limit: 64m
    memswap_limit: 96m
    deploy: {{ resources: {{ reservations: {{ memory: 32M }} }} }}
    cpu_shares: 2
    cpu_period: 50000
    cpu_quota: 20000
    cpuset: '0'
    oom_score_adj: 321
    blkio_config: {{ device_read_bps: [{{ path: /dev/{disk}, rate: 12mb }}], device_write_iops: [{{ path: /dev/{disk}, rate: 345 }}],
      device_write_bps: [{{ path: /dev/{disk}, rate: 9000000 }}], device_read_iops: [{{ path: /dev/{disk}, rate: 678 }}] }}
    ulimits: {{ nofile: {{ soft: 512, hard: 512 }}, nproc: 4096 }}
    domainname: shop.example
    dns_search: [lan.example]
    dns_opt: ['ndots:3']
    label_file: labels
    env_file: app.env
    ipc: none
    volumes: [{{ type: tmpfs, target: /scratch, tmpfs: {{ mode: 0750 }} }}, 'www:/www:nocopy']
volumes: {{ www: }}"
        ),
    );
    let swap = "cd /sys/fs/cgroup; echo $(($(cat memory.swap.max 2>&- || echo $(($(cat memory/memory.memsw.limit_in_bytes) - 67108864)))))";
    let io = "cd /sys/fs/cgroup; (cat io.max 2>&- || cat blkio/*throttle.*_device) | grep -owE '12582912|9000000|345|678' | sort -n | xargs";
    rig.assert_seen(&[
        (".app.", swap, "33554432"),
        (".app.", &format!("[ $({}) -le 2 ]", cgroup("cpu.weight", "cpu/cpu.shares")), ""),
        (
            ".app.",
            &format!(
                "({}) | xargs",
                cgroup("cpu.max", "cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us")
            ),
            "20000 50000",
        ),
        (".app.", "grep Cpus_allowed_list /proc/1/status | xargs", "Cpus_allowed_list: 0"),
        (
            ".app.",
            "cat /proc/1/oom_score_adj /proc/sys/kernel/domainname | xargs",
            "321 shop.example",
        ),
        (".app.", io, "345 678 9000000 12582912"),
        (
            ".app.",
            "ulimit -n; grep -cE '^search .*lan.example|^options ndots:3' /etc/resolv.conf",
            "512\n2",
        ),
        (
            ".app.",
            "tr '\\0' '\\n' < /proc/1/environ | grep -E '^MODE|SSE=' | sort | xargs",
            "GRÖSSE=A MODE=on",
        ),
        (".app.", "stat -c %a /scratch; ls /www; grep -c /dev/shm /proc/mounts || true", "750\n0"),
    ]);
    // New kernels drop a reservation under cgroup v1, so the suite for a whole machine looks inside.
    let (id, wanted) = (
        &rig.podman.running(".app.")[0].0,
        "{{.Config.Labels.team}} {{.HostConfig.MemoryReservation}}",
    );
    assert_eq!(rig.podman.run(&["inspect", "--format", wanted, id]), "tills 33554432\n");
}

#[test]
fn host_namespaces_and_device_rules_take_privileged() {
    let rig = Rig::start();
    let mut device = rig.device("a", "");
    for key in [
        "pid: host",
        "ipc: host",
        "uts: host",
        "cgroup: host",
        "cgroup_parent: a",
        "annotations: [a=b]",
        "security_opt: [seccomp:unconfined]",
        "device_cgroup_rules: ['c 188:* rmw']",
    ] {
        let said = rig.compose(
            "shop",
            &format!("services: {{ app: {{ <<: *idle, {key} }} }}"),
            &["--dry-run"],
        );
        assert_has(&said.ok(), "add \"privileged\" to `allow`");
    }
    let services = "services:
  plain: { <<: *idle, cap_add: [MKNOD], cgroup: private }
  app:
    <<: *idle
    pid: host
    ipc: host
    uts: host
    cgroup: host
    init: true
    cgroup_parent: /fleet-agent-test
    annotations: { team: tills }
    cap_add: [MKNOD]
    security_opt: ['seccomp:unconfined', 'apparmor:unconfined', 'label:disable', 'systempaths=unconfined']
    device_cgroup_rules: ['c 1:11 rmw']";
    rig.compose("shop", services, &[]).ok();
    rig.wait_reason(&device, "shop", "privileged");
    device.end(Signal::TERM);
    device.dir.write("config.toml", rig.config("a", "allow = ['privileged']").1);
    device.restart();
    rig.wait_state(&device, "shop", "running");
    let namespaces = "for kind in pid ipc uts cgroup; do readlink /proc/self/ns/$kind; done";
    let hosts = sh(namespaces);
    assert!(rig.podman.exec(".plain.", namespaces).lines().all(|own| !hosts.contains(own)));
    let open = "mknod /dev/log-of-kernel c 1 11; (: > /dev/log-of-kernel) 2>&- && echo opened || echo closed";
    let masks = "grep -q ' /proc/sys ' /proc/mounts && echo masked || echo bare";
    rig.assert_seen(&[
        (".app.", namespaces, hosts.trim()),
        (".app.", "grep Seccomp: /proc/self/status | xargs", "Seccomp: 0"),
        (".plain.", "grep Seccomp: /proc/self/status | xargs", "Seccomp: 2"),
        (".app.", masks, "bare"),
        (".plain.", masks, "masked"),
        (".app.", open, "opened"),
        (".plain.", open, "closed"),
        (".app.", "grep -q fleet-agent-test /proc/self/cgroup", ""),
    ]);
    let id = &rig.podman.running(".app.")[0].0;
    assert_eq!(
        rig.podman.run(&["inspect", "--format", "{{.Config.Annotations.team}}", id]),
        "tills\n"
    );
}

#[test]
fn a_gpu_is_a_cdi_device_and_balenas_labels_are_mounts() {
    Host::run(|_| {
        sh(
            r#"mkdir -p /run/cdi /run/dbus; mount -t tmpfs none /run/cdi; mount -t tmpfs none /run/dbus
            echo bus > /run/dbus/name
            echo '{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu",
                "devices": [{"name": "all", "containerEdits": {"env": ["GPU=there"]}}]}' > /run/cdi/gpu.json"#,
        );
        let rig = Rig::start();
        let _device = rig.device("a", "allow = ['devices', 'host-paths']");
        let notes = rig.up(
            "shop",
            "services:
  older: { <<: *idle, runtime: nvidia }
  app:
    <<: *idle
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, capabilities: [gpu] }] } } }
    labels: { io.balena.features.dbus: '1', io.balena.features.supervisor-api: 'true' }",
        );
        assert_has(&notes, "io.balena.features.supervisor-api does nothing here");
        let script = "cat /host/run/dbus/name; tr '\\0' '\\n' < /proc/1/environ | grep GPU";
        rig.assert_seen(&[
            (".app.", script, "bus\nGPU=there"),
            (".older.", "grep -ac GPU=there /proc/1/environ", "1"),
        ]);
    });
}

#[test]
fn a_service_in_anothers_namespaces_follows_it_through_a_crash_and_an_update() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    let version = |number: u32| {
        format!(
            "services:
  vpn: {{ <<: *idle, container_name: tunnel, ports: ['127.0.0.1:{port}:80'], environment: [V={number}] }}
  web: {{ <<: *idle, command: httpd -f -h /www, network_mode: 'container:tunnel' }}
  peer: {{ <<: *idle, pid: 'service:vpn', ipc: 'service:vpn' }}
  client: {{ <<: *idle, depends_on: {{ vpn: {{ condition: service_started, restart: true }} }} }}
  other: {{ <<: *idle, depends_on: [vpn] }}"
        )
    };
    let is_joined = || {
        let [vpn, peer] = [".vpn.", ".peer."].map(|part| {
            rig.podman.try_exec(part, "readlink /proc/self/ns/pid; readlink /proc/self/ns/ipc")
        });
        !vpn.is_empty() && vpn == peer
    };
    rig.up("shop", &version(1));
    wait_page(port, "base");
    assert!(is_joined());

    let first = rig.podman.running(".vpn.");
    sh(&format!("kill -KILL {}", first[0].1));
    wait_until("a restart", || rig.podman.running(".vpn.").iter().any(|now| *now != first[0]));
    wait_page(port, "base");
    wait_until("peer to follow", is_joined);

    let before = [".client.", ".other."].map(|part| rig.podman.running(part));
    rig.up("shop", &version(2));
    wait_page(port, "base");
    assert_ne!(rig.podman.running(".client."), before[0]);
    assert_eq!(rig.podman.running(".other."), before[1]);

    rig.reboot(&mut device);
    wait_page(port, "base");
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    assert_eq!(rig.podman.containers(".shop.").len(), 0);
}

#[test]
fn a_service_waits_for_the_check_in_anothers_image() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    rig.dir.write("db/Dockerfile", format!("FROM {IMAGE}\nHEALTHCHECK CMD test -e /tmp/ready\n"));
    rig.podman.run(&["build", "--format=docker", "-t", "localhost/db:1", &rig.dir.join("db")]);
    let services = "services:
  db: { <<: *idle, image: 'localhost/db:1' }
  bare: { <<: *idle, healthcheck: { disable: false } }
  app: { <<: *idle, depends_on: { db: { condition: service_healthy }, bare: { condition: service_healthy } } }";
    rig.compose("shop", services, &[]).ok();
    rig.podman.wait_output(".db.", "sleep 2; echo up", "up");
    assert_eq!(rig.podman.running(".app."), []);
    rig.podman.exec(".db.", "touch /tmp/ready");
    rig.podman.wait_output(".app.", "echo up", "up");
}

#[test]
fn the_check_of_an_image_in_a_registry_goes_into_the_spec() {
    let (nats, registry, builder, dir) =
        (Nats::start(), Registry::start(false), Podman::new(), Dir::new());
    let image = format!("127.0.0.1:{}/db", registry.port);
    dir.write("Dockerfile", "FROM scratch\nCOPY . /\nHEALTHCHECK --retries=9 CMD [\"ready\"]\n");
    builder.run(&["build", "--format=docker", "-t", &image, &dir.join("")]);
    builder.run(&["push", "--tls-verify=false", &image]);
    let compose = dir.write(
        "compose.yaml",
        format!("services: {{ db: {{ image: '{image}', healthcheck: {{ interval: 2s }} }} }}"),
    );
    let shown = nats.ctl(&["apply", "-f", &compose, "--name", "shop", "-l", "*", "--dry-run"]).ok();
    ["exec = [\"ready\"]", "interval = \"2s\"", "retries = 9"]
        .iter()
        .for_each(|part| assert_has(&shown, part));
    assert!(!shown.contains("image_health"), "{shown}");
}

#[test]
fn an_override_from_a_pipe_changes_a_deployment_that_runs() {
    let (nats, dir) = (Nats::start(), Dir::new());
    let file = dir.write("compose.yaml", "services: { app: { image: a, user: one } }");
    let apply =
        format!("{FLEETCTL} --server {} apply -f {file} --name shop -l '*' --no-pin", nats.url());
    sh(&apply);
    let piped = format!(
        "echo 'services: {{ app: {{ user: two }} }}' | {apply} --override /dev/stdin --dry-run"
    );
    assert_has(&sh(&piped), "+user = \"two\"");
}
