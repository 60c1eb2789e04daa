use super::fates::{HONOURED, NOTED, NOTED_LATER, REFUSED};
use crate::control::manifest::tests::{SERVICE, read, web};
use crate::control::manifest::{Manifest, from_json, render, to_json};
use serde_json::{Value, json};
use std::collections::BTreeSet;

fn joined(place: &str, key: &str) -> String {
    if place.is_empty() { key.into() } else { format!("{place}.{key}") }
}

/// Each key with a fate, and that fate's column in the manual.
fn fates() -> Vec<(String, usize)> {
    let plain =
        |rows: &'static [(&str, &str, &str)]| rows.iter().map(|row| (row.0, row.1)).collect();
    let columns: [Vec<_>; 3] =
        [HONOURED.into(), [plain(NOTED), NOTED_LATER.to_vec()].concat(), plain(REFUSED)];
    let rows = columns
        .into_iter()
        .enumerate()
        .flat_map(|(column, rows)| rows.into_iter().map(move |row| (row, column)));
    rows.flat_map(|((place, keys), column)| {
        keys.split(' ').map(move |key| (joined(place, key), column))
    })
    .collect()
}

#[test]
fn every_key_of_the_specification_has_one_fate_and_the_manual_gives_it() {
    let (fates, keys) = (
        fates(),
        Vec::from_iter(include_str!("keys.txt").lines().filter(|line| !line.starts_with('#'))),
    );
    for key in &keys {
        let covers = |(own, column): &&(String, usize)| {
            own == key || (*column > 0 && key.starts_with(&format!("{own}.")))
        };
        assert_eq!(fates.iter().filter(covers).count(), 1, "{key}");
    }
    assert_eq!(fates.iter().find(|(own, _)| !keys.contains(&own.as_str())), None);

    let table = include_str!("../../../../docs/compose.md").split("## Every key").nth(1).unwrap();
    let mut listed = BTreeSet::new();
    for row in table.lines().filter(|line| line.starts_with("| `") || line.starts_with("| The top"))
    {
        let cells =
            Vec::from_iter(row.split('|').skip(1).map(|cell| cell.split('`').skip(1).step_by(2)));
        for place in cells[0].clone().chain(row.starts_with("| The").then_some("")) {
            let columns = cells[1..].iter().cloned().enumerate();
            listed.extend(
                columns
                    .flat_map(|(column, keys)| keys.map(move |key| (joined(place, key), column))),
            );
        }
    }
    assert_eq!(listed.symmetric_difference(&BTreeSet::from_iter(fates)).next(), None);
}

#[test]
fn each_key_that_is_not_honoured_is_named_with_its_line() {
    for (path, column) in
        fates().into_iter().filter(|(path, column)| *column > 0 && !path.contains(".build."))
    {
        let mut file = json!({ "services": { "web": { "image": "a", "secrets": ["web"] } }, "secrets": { "web": {} } });
        let mut at = &mut file;
        for part in path.split('.') {
            if !at.is_object() {
                *at = json!({ "source": "web", "target": "/a" })
                    .as_object()
                    .unwrap()
                    .iter()
                    .filter(|_| at.is_array())
                    .map(|(key, value)| (key, value.clone()))
                    .collect();
            }
            at = &mut at[part.replace('*', "web")];
        }
        *at = json!("7");
        let text = serde_json::to_string_pretty(&file).unwrap();
        let line = text.lines().position(|line| line.contains("\"7\"")).unwrap() + 1;
        let said = match read("compose.yaml", &text, &[]) {
            Ok(manifest) if column == 1 => notes(&manifest),
            Err(problems) if column == 2 => problems,
            // What stands around it is incomplete, and its own line must not be among the faults.
            Err(problems) => {
                assert!(!problems.contains(&format!(":{line}: ")), "{problems}");
                continue;
            }
            Ok(_) => panic!("{path} is taken"),
        };
        assert!(said.contains(&format!("compose.yaml:{line}: ")), "{path}: {said}");
    }
}

fn notes(manifest: &Manifest) -> String {
    manifest.notes.iter().map(|note| format!("{note}\n")).collect()
}

#[test]
fn composes_short_and_long_forms_mean_the_same() {
    let short = r##"
    command: "serve --motd 'a #1'"
    environment: [A=1, B]
    ports: ["127.0.0.1:53:53/udp", 80]
    volumes: ["data:/data:ro", "/srv:/srv"]
    tmpfs: /scratch:size=1024
    devices: ["/dev/a:/dev/b"]
    extra_hosts: ["nas:fd00::1"]
    secrets: [key]
    mem_limit: 1g
    scale: 0
    restart: always
    healthcheck: { test: "true" }"##;
    let long = r#"
    command: [serve, --motd, "a #1"]
    environment: { A: 1, B: }
    ports: [{ target: 53, published: 53, host_ip: 127.0.0.1, protocol: udp }, { target: 80 }]
    volumes:
      - { type: volume, source: data, target: /data, read_only: true }
      - { type: bind, source: /srv, target: /srv }
      - { type: tmpfs, target: /scratch, tmpfs: { size: 1k } }
    devices: [{ source: /dev/a, target: /dev/b }]
    extra_hosts: { nas: "[fd00::1]" }
    secrets: [{ source: key, target: key }]
    deploy: { replicas: 0, resources: { limits: { memory: 1024M } }, restart_policy: { condition: any } }
    healthcheck: { test: [CMD-SHELL, "true"] }"#;
    let [short, long] = [short, long].map(|keys| {
        let file = format!(
            "{SERVICE}{keys}\nvolumes: {{ data: }}\nsecrets: {{ key: {{ external: true }} }}"
        );
        web(&read("compose.yaml", &file, &[(".env", "B=2")]).unwrap())
    });
    assert_eq!(short, long);
    assert_eq!(short["command"], json!(["serve", "--motd", "a #1"]));
    assert_eq!(short["env"], json!({ "A": "1", "B": "2" }));
    assert_eq!(short["volumes"], json!(["data:/data:ro", "/srv:/srv"]));
    assert_eq!(short["secrets"], json!({ "/run/secrets/key": "key" }));
}

#[test]
fn a_file_that_works_as_under_compose_has_no_note_and_takes_no_newer_agent() {
    let keys = "    restart: always\n    command: [\n      a,\n    b\n    ]\n    cpu_shares: 0\n    mem_limit: 0\n    dns_search: []\n    volumes: [./conf:/conf:ro, /srv:/srv]\n";
    let file = format!("version: '3'\n{SERVICE}{keys}networks: {{ unused: {{ external: true }} }}");
    let manifest = read("compose.yaml", &file, &[("conf/a", "1")]).unwrap();
    assert_eq!((notes(&manifest), manifest.deployment.spec.novelty()), (String::new(), None));
    assert_eq!(web(&manifest)["command"], json!(["a", "b"]));
}

#[test]
fn what_compose_would_do_otherwise_is_noted() {
    for (line, expected) in [
        ("build: .", "without --build"),
        ("volumes: [./conf:/conf]", "is sent to the volume local-conf"),
        ("volumes: [./db/data:/data]", "gets the volume local-db-data"),
        ("volumes: [./app.conf:/app.conf]", "if it is to be a file, create it"),
        ("volumes: [./conf:/conf, ./conf/a:/a]", "must allow host-paths"),
        ("volumes: [~/.ssh:/keys]", "is not sent"),
        ("volumes: [/var/run/docker.sock:/s]", "devices run podman"),
        ("volumes: ['/a:/a:or']", "the option \"or\" is ignored"),
        ("user: ${WHO}", "WHO is not set"),
        ("environment: { UMASK: 022 }", "UMASK stays as it is typed"),
        ("command: a && b", "ends at the first"),
        ("ports: [8000-8009:80]", "the first port"),
        ("ports: [80:80, '[::]:80:80']", "on IPv4 only"),
        ("deploy: { restart_policy: { max_attempts: 3 } }", "never end"),
        ("logging: { driver: syslog }", "stays on the device"),
        ("tmpfs: /a:uid=7", "any user may write"),
        ("memswap_limit: 1g", "there is no memory limit"),
        ("labels: [traefik.enable=true]", "does not list web for Traefik"),
        ("healthcheck: { interval: 5s }", "its image's check"),
    ] {
        let file = format!("{SERVICE}    {line}");
        let said = notes(
            &read("compose.yaml", &file, &[("conf/a", "1"), ("compose.override.yml", "")]).unwrap(),
        );
        let has = |place: &str, words| {
            said.lines().any(|note| note.contains(place) && note.contains(words))
        };
        assert!(has("compose.yaml:4: ", expected), "{said}");
        assert!(
            has("compose.yaml:2: ", "has no restart") && has("override.yml: ", "--override"),
            "{said}"
        );
    }
}

#[test]
fn what_compose_asks_and_we_cannot_do_is_refused_by_name() {
    for (line, expected) in [
        ("enviroment: []", "did you mean \"environment\"?"),
        ("extends: base", "there is no service \"base\""),
        ("extends: web", "leads back to itself"),
        ("extends: { file: absent.yaml, service: a }", "absent.yaml"),
        ("network_mode: container:vpn", "is no service of this project"),
        ("network_mode: service:web", "would wait for itself"),
        ("security_opt: [seccomp:own.json]", "use seccomp=unconfined"),
        ("device_cgroup_rules: [c 188 rmw]", "write it like \"c 188:* rmw\""),
        (
            "blkio_config: { device_cgroup_rules: [{ path: /a, rate: 1 }] }\n    device_cgroup_rules: [a *:* r]",
            "no such key",
        ),
        (
            &format!(
                "volumes: [{}]",
                (0..8000).map(|n| format!("./{n}:/{n},")).collect::<String>()
            ),
            "more than 1000",
        ),
        ("runtime: runsc", "containers.conf"),
        ("cpu_shares: lots", "not a whole number"),
        ("volumes: [data:/data]", "not among the top-level volumes"),
        ("volumes: [\"${DIR}:/a\"]", "DIR is not set"),
        ("volumes_from: [web]", "give each volume of web a name"),
        ("ports: !wipe []", "the tag !wipe"),
        ("image: b", "\"image\" is set twice"),
        ("user: ${WHO:?}", "WHO is needed"),
        ("user: \"a", "not valid YAML"),
    ] {
        let problems = read("compose.yaml", &format!("{SERVICE}    {line}"), &[]).unwrap_err();
        let is_placed = problems.starts_with("compose.yaml:4: ") || line.ends_with(":web");
        assert!(is_placed && problems.contains(expected), "{problems}");
    }
}

#[test]
fn files_merge_by_composes_rules_and_paths_start_where_they_are_written() {
    let file = "include: [part/compose.yaml]
services:
  web:
    extends: { file: lib/common.yaml, service: base }
    environment: [B=2]
    ports: !override [81]
---
services:
  web: { command: c, dns: !reset [], volumes: ['/new:/b'], depends_on: { db: { condition: service_healthy } } }";
    let common = "services:
  base: { image: a, command: [a, b], environment: { A: 1, B: 1 }, ports: [80], dns: 10.0.0.1, depends_on: [db],
    env_file: own.env, volumes: ['./conf:/a:ro', '/old:/b'] }";
    let part = "services: { db: { image: 'db:${TAG}', volumes: ['./data:/data'], healthcheck: { test: a } } }";
    let beside = [
        ("lib/common.yaml", common),
        ("lib/own.env", "C=${B}"),
        ("lib/conf/file", "lib"),
        ("part/compose.yaml", part),
        ("part/.env", "TAG=7"),
    ];
    let manifest = read("compose.yaml", file, &beside).unwrap();
    let (web, db) = (web(&manifest), json!(manifest.deployment.spec)["containers"]["db"].clone());
    assert_eq!(web["env"], json!({ "A": "1", "B": "2", "C": "2" }));
    assert_eq!(
        [&web["command"], &web["ports"], &web["dns"]],
        [&json!(["c"]), &json!(["81"]), &Value::Null]
    );
    assert_eq!(
        [&web["volumes"], &web["files"]],
        [&json!(["/new:/b"]), &json!({ "/a/file": { "text": "lib" } })]
    );
    assert_eq!(web["depends_on"], json!({ "db": "healthy" }));
    assert_eq!(
        [&db["image"], &db["volumes"][0]],
        ["docker.io/library/db:7", "local-part-data:/data"]
    );
}

#[test]
fn a_config_or_a_file_wins_over_the_folder_that_it_lies_in() {
    let keys = "    volumes: [./own:/etc/b:ro, ./conf:/etc:ro]\n    configs: [{ source: c, target: /etc/a }]";
    let file = format!("{SERVICE}{keys}\nconfigs: {{ c: {{ content: config }} }}");
    let files =
        &web(&read("compose.yaml", &file, &[("conf/a", ""), ("conf/b", ""), ("own", "file")])
            .unwrap())["files"];
    assert_eq!([&files["/etc/a"]["text"], &files["/etc/b"]["text"]], ["config", "file"]);
}

#[test]
fn a_folder_that_fits_only_until_it_is_encoded_is_refused_with_its_line() {
    let file = format!("{SERVICE}    volumes: [./conf:/conf]");
    let problems = read("compose.yaml", &file, &[("conf/a", &"\0".repeat(450_000))]).unwrap_err();
    assert!(problems.starts_with("compose.yaml:4: ") && problems.contains("512 KiB"), "{problems}");
}

#[test]
fn includes_that_multiply_are_refused() {
    let files = Vec::from_iter(
        (0..30).map(|n| (format!("{n}.yaml"), format!("include: [{0}.yaml, ./{0}.yaml]", n + 1))),
    );
    let beside = Vec::from_iter(
        files.iter().map(|(name, text)| (&**name, &**text)).chain([("30.yaml", SERVICE)]),
    );
    let problems = read("compose.yaml", "include: [0.yaml]", &beside).unwrap_err();
    assert!(problems.contains(".yaml:1: a project reads at most 200 files"), "{problems}");
}

#[test]
fn all_that_a_file_puts_under_advanced_reads_back_from_its_manifest() {
    let keys = "    memswap_limit: -1
    mem_limit: 1g
    gpus: [{ count: 2 }]
    blkio_config: { weight: 300, weight_device: [{ path: /dev/sda, weight: 400 }] }
    annotations: [a.b=c]
    healthcheck: { retries: 2 }
    networks: { lan: { mac_address: '02:00:00:00:00:01' } }
    volumes: [./conf:/conf, ./conf/a:/a, nas:/nas]
volumes: { nas: { driver_opts: { type: nfs, device: ':/x', o: 'addr=nas,ro' } } }
networks: { lan: { driver: ipvlan, name: lan.1, ipam: { config: [{ subnet: 192.0.2.0/24 }] } } }";
    let beside = [("conf/a", "1\n"), ("conf/b", "\0"), ("conf/logs/.gitkeep", "")];
    let deployment = read("compose.yaml", &format!("{SERVICE}{keys}"), &beside).unwrap().deployment;
    assert_eq!(read("a.toml", &render(&deployment), &[]).unwrap().deployment, deployment);
    assert_eq!(from_json(&to_json(&deployment), "patch").unwrap().deployment, deployment);
    let needed = Vec::from_iter(deployment.spec.permissions().iter().map(ToString::to_string));
    assert_eq!(
        BTreeSet::from_iter(needed),
        ["devices", "host-network", "host-paths", "privileged"].map(String::from).into()
    );
    let mut private = to_json(&deployment);
    private["containers"]["web"]["advanced"]["seeds"]["local-conf/a"]["private"] = json!(true);
    assert_eq!(to_json(&from_json(&private, "patch").unwrap().deployment), private);
    let mut patch = to_json(&deployment);
    patch["containers"]["web"]["advanced"]["seeds"]["local-conf/c"] = json!("/etc/hostname");
    assert!(from_json(&patch, "patch").is_err(), "a patch reads no file of this machine");
}

#[test]
fn aliases_and_nesting_past_their_limits_are_refused() {
    let levels = (0..40).map(|level| format!("x-{0}: &a{0} [*a{level}, *a{level}]\n", level + 1));
    let bomb = format!("x-0: &a0 [x]\n{}", levels.collect::<String>());
    assert!(read("compose.yaml", &bomb, &[]).unwrap_err().contains("too large with its aliases"));
    assert!(
        read("compose.yaml", &"- ".repeat(100_000), &[]).unwrap_err().contains("nested more than")
    );
}

#[test]
fn a_service_without_a_policy_is_a_server_if_it_looks_like_one() {
    let restart = |keys: &str| {
        web(&read("compose.yaml", &format!("{SERVICE}{keys}"), &[]).unwrap())["restart"].clone()
    };
    let awaited =
        "  app: { image: a, depends_on: { web: { condition: service_completed_successfully } } }";
    assert_eq!(restart("    ports: [80]"), Value::Null);
    assert_eq!(restart(""), "on-failure");
    assert_eq!(restart(&format!("    ports: [80]\n{awaited}")), "on-failure");
}

#[test]
fn pasted_yaml_is_told_what_came_with_it() {
    assert!(
        read("a.yaml", &format!("```yaml\n{SERVICE}```"), &[])
            .unwrap_err()
            .contains("remove the ```")
    );
    let spaced = SERVICE.replace("image: ", "image:\u{a0}") + "    user: a\n";
    assert!(read("a.yaml", &spaced, &[]).unwrap_err().contains("a no-break space"));
}

#[test]
fn a_volume_whose_path_ends_in_a_space_is_refused() {
    let compose = format!("{SERVICE}    volumes: ['/srv:/data $UNSET']\n");
    assert!(read("compose.yaml", &compose, &[]).unwrap_err().contains("ends in a space"));
}
