//! Each setting, as the container itself sees it.

use crate::harness::*;

#[test]
fn settings_reach_the_container() {
    let rig = Rig::start();
    let _device = rig.device("a", "allow = [\"devices\", \"host-paths\"]");
    rig.podman.run(&["volume", "create", "theirs"]);
    rig.dir.write("conf/sub/a.conf", "a ${var.x}\r\n");
    rig.dir.write("blob", [0, 159, 146, 150]);
    rig.ctl(&["secret", "set", "token", "t0ps3cret"]).ok();
    let settings = r##"
        entrypoint = ["env"]
        user = "1000:1000"
        groups = ["44"]
        workdir = "/www"
        hostname = "${device.id}"
        env = { MODE = "a b", dotted.key = 1.10 }
        secrets = { TOKEN = "token", "/run/secrets/token" = "token" }
        files = { "/etc/app" = "conf", "/blob" = "blob", "/bin/hello" = { text = "#!/bin/sh\necho ${label.os}", executable = true, template = true } }
        volumes = ["theirs:/theirs:existing,ro", "state:/etc/app/state"]
        tmpfs = ["/scratch:size=1m,mode=1777"]
        devices = ["/dev/zero:/dev/sensor:r"]
        drop_capabilities = ["ALL"]
        capabilities = ["NET_RAW"]
        no_new_privileges = true
        read_only = true
        init = true
        memory = "32MiB"
        cpus = 0.5
        pids = 50
        shm_size = "2m"
        ulimits = { nofile = 512, nproc = 4096 }
        sysctls = { net.core.somaxconn = 77 }
        hosts = { printer = "192.0.2.9" }
        labels = { team = "tills" }
    "##;
    rig.deploy(&manifest("all", &(script("app", "exec sleep 999") + settings)));
    for (question, answer) in [
        ("id -u; id -G; pwd", "1000\n1000 44\n/www\n"),
        ("hostname | cut -c1-2; hello", "a-\nlinux\n"),
        ("echo $MODE $TOKEN; cat /run/secrets/token", "a b t0ps3cret\nt0ps3cret"),
        ("tr '\\0' '\\n' < /proc/1/environ | grep dotted", "dotted.key=1.10\n"),
        ("cat /etc/app/sub/a.conf; od -An -tu1 /blob | xargs", "a ${var.x}\r\n0 159 146 150\n"),
        (
            "for path in /x /tmp/x /scratch/x /theirs/x; do touch $path 2>&- && echo $path; done; true",
            "/tmp/x\n/scratch/x\n",
        ),
        ("head -c3 /dev/sensor | wc -c", "3\n"),
        (
            "grep -E 'CapBnd|NoNewPrivs' /proc/1/status | xargs",
            "CapBnd: 0000000000002000 NoNewPrivs: 1\n",
        ),
        (
            "cd /sys/fs/cgroup; cat memory.max 2>&- || cat memory/memory.limit_in_bytes",
            "33554432\n",
        ),
        (
            "cd /sys/fs/cgroup; (cat cpu.max 2>&- || cat cpu/cpu.cfs_quota_us) | cut -d' ' -f1",
            "50000\n",
        ),
        ("cd /sys/fs/cgroup; cat pids.max 2>&- || cat pids/pids.max", "50\n"),
        (
            "grep 'open files' /proc/1/limits | xargs; cat /proc/sys/net/core/somaxconn",
            "Max open files 512 512 files\n77\n",
        ),
        (
            "grep printer /etc/hosts | xargs; grep -c 'shm.*size=2048k' /proc/mounts",
            "192.0.2.9 printer\n1\n",
        ),
        ("grep -c init /proc/1/cmdline", "1\n"),
    ] {
        assert_eq!(rig.podman.exec(".all.", question), answer, "{question}");
    }
    assert_eq!(rig.podman.containers(".all.")[0]["Labels"]["team"], "tills");
}

#[test]
fn logs_are_capped_and_an_images_own_volume_survives_an_update() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    rig.podman.import("localhost/db:1", "", &["VOLUME /var/db"]);
    let version = |number: u32| {
        let noisy = script(
            "db",
            &format!("echo {number} >> /var/db/runs; seq 200000; touch /tmp/done; exec sleep 999"),
        );
        manifest(
            "db",
            &(noisy.replace(IMAGE, "localhost/db:1")
                + "log_size = \"64k\"\nhealth = { exec = [\"ls\", \"/tmp/done\"] }"),
        )
    };
    rig.deploy(&version(1));
    rig.deploy(&version(2));
    assert_eq!(rig.podman.exec(".db.", "cat /var/db/runs"), "1\n2\n");
    let log = rig.podman.run(&[
        "inspect",
        "--format",
        "{{.HostConfig.LogConfig.Path}}",
        &rig.podman.running(".db.")[0].0,
    ]);
    assert!((1..=65536).contains(&std::fs::metadata(log.trim()).unwrap().len()));
}

#[test]
fn an_old_version_stops_gracefully_with_dependents_first() {
    let rig = Rig::start();
    let _device = rig.device("a", "");
    let version = |number: u32| {
        let polite = |name: &str, pause: u32| {
            let script = script(
                name,
                &format!(
                    "trap 'sleep {pause}; echo {name} >> /log/ends; exit' INT; while :; do sleep 0.1; done # {number}"
                ),
            );
            script.replace(
                "stop_timeout = 0",
                "stop_timeout = 30\nstop_signal = \"SIGINT\"\nvolumes = [\"log:/log\"]",
            )
        };
        manifest("pair", &(polite("db", 0) + &polite("app", 1) + "depends_on = [\"db\"]"))
    };
    rig.deploy(&version(1));
    rig.deploy(&version(2));
    assert_eq!(rig.podman.exec(".db.", "cat /log/ends"), "app\ndb\n");
}

#[test]
fn a_compose_file_runs_and_its_fixed_subnet_can_change() {
    let (rig, port) = (Rig::start(), free_port());
    let _device = rig.device("a", "");
    rig.dir.write(".env", format!("PORT={port}\nGREETING=hello there\n"));
    rig.dir.write("site/index.html", "carried");
    let subnet = format!("10.198.{}", port % 250);
    let compose = |network: &str| {
        let file = format!(
            r#"
x-fleet: {{ probation: 1s }}
x-base: &base {{ image: "{IMAGE}", stop_grace_period: 0s, restart: unless-stopped }}
services:
  files:
    <<: *base
    container_name: origin
    volumes: ["./site:/www:ro"]
    networks: {{ back: {{ ipv4_address: {subnet}.9 }} }}
    healthcheck: {{ test: "wget -qO- localhost" }}
  front:
    <<: *base
    command: sh -ec 'echo -n "$$TEXT $$(wget -qO- origin) $$(wget -qO- {subnet}.9)" > /www/index.html; exec httpd -f -h /www'
    environment: ["TEXT=${{GREETING}}"]
    ports: [{{ target: 80, published: "${{PORT}}", host_ip: 127.0.0.1 }}]
    depends_on: {{ files: {{ condition: service_healthy }} }}
    networks: [back]
networks:
  back: {{ ipam: {{ config: [{{ subnet: {network} }}] }} }}
"#
        );
        rig.ctl(&[
            "apply",
            "-f",
            &rig.dir.write("compose.yaml", file),
            "--name",
            "site",
            "-l",
            "*",
            "--wait",
        ])
        .ok();
    };
    compose(&format!("{subnet}.0/24"));
    wait_page(port, "hello there carried carried");
    rig.dir.write("site/index.html", "again");
    compose(&format!("{subnet}.0/25"));
    wait_page(port, "hello there again again");
    assert_eq!(rig.podman.networks().len(), 1);
}
