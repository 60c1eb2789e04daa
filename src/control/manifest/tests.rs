use super::*;
use crate::protocol::spec::Container;
use crate::sys::mangle;
use proptest::prelude::*;
use serde_json::{Value, json};

const HEAD: &str = "name = \"a\"\nselector = \"*\"\n[containers.web]\nimage = \"a\"\n";
const SERVICE: &str = "services:\n  web:\n    image: a\n";

fn read(file: &str, source: &str, beside: &[(&str, &str)]) -> Result<Manifest, String> {
    let dir = tempfile::tempdir().unwrap();
    for (name, content) in beside {
        std::fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(dir.path().join(name), content).unwrap();
    }
    let options = match file.ends_with(".toml") {
        true => Options::default(),
        false => {
            Options { name: "a".parse().ok(), selector: "*".parse().ok(), ..Options::default() }
        }
    };
    let relative = |problems: Problems| {
        problems.to_string().replace(&format!("{}/", dir.path().display()), "")
    };
    parse(&dir.path().join(file), source, &options).map_err(relative)
}

fn web(manifest: &Manifest) -> Value {
    json!(manifest.deployment.spec)["containers"]["web"].clone()
}

#[test]
fn the_manuals_manifests_are_valid_name_every_key_and_render_back_to_themselves() {
    let pages = [
        include_str!("../../../docs/workloads.md"),
        include_str!("../../../docs/manifest.md"),
        include_str!("../../../README.md"),
    ]
    .concat();
    let examples = pages.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let examples: Vec<&str> = examples.filter(|example| example.starts_with("name = ")).collect();
    assert!(examples.len() >= 2);
    for example in examples {
        let deployment =
            read("a.toml", example, &[("nginx.conf", "a\n\t\"b\"\r\n")]).unwrap().deployment;
        assert_eq!(read("a.toml", &render(&deployment), &[]).unwrap().deployment, deployment);
    }
    for key in Container::KEYS {
        assert!(pages.contains(&format!("`{key}`")), "{key} is not documented");
        let outcome = read("a.toml", &format!("{HEAD}{key} = []"), &[]);
        assert!(!outcome.is_err_and(|problems| problems.contains("can't be set")), "{key}");
    }
}

#[test]
fn each_mistake_in_a_manifest_has_its_line_and_fix() {
    for (line, expected) in [
        ("environment = {}", "here it is called \"env\""),
        ("probation = 5", "it belongs at the top"),
        ("ports = [\"80:80\", \"80:81\"]", "the host port of 80:81 is taken by web"),
        ("ports = [\"80:80\"]\nreplicas = 2", "\"80\" gives each its own"),
        ("ports = [80]\nnetwork = \"host\"", "has no effect with the host's network"),
        ("replicas = 65", "use 0 to 64"),
        ("replicas = -1", "not a whole number in range"),
        ("memory = 256", "give a unit"),
        ("restart = \"allways\"", "did you mean \"always\"?"),
        ("command = \"a && b\"", "&& needs a shell"),
        ("env = { A = \"${labels.site}\" }", "use ${device.id}, ${label.KEY} or ${var.NAME}"),
        ("env = [\"A\"]", "\"A\" has no value"),
        ("depends_on = [\"wbe\"]", "\"wbe\" is unknown"),
        ("depends_on = [\"web\"]", "web would wait for itself"),
        ("health = { http = \"/\" }", "http and port go together"),
        ("health = { http = \"/a b\", port = 1 }", "without spaces"),
        ("volumes = [\"a:/x\", \"b:/x/\"]", "/x is given twice"),
        ("volumes = [\"./data:/x\"]", "send it under `files`"),
        ("files = { \"/x\" = \"absent\" }", "absent does not exist"),
        ("files = { \"/x\" = \"/dev/zero\" }", "is not a plain file"),
        ("labels = { fleet-agent.hash = \"x\" }", "the agent's own"),
        ("networks = [\"back\"]", "back is not among the top-level networks"),
    ] {
        let problems = read("a.toml", &format!("{HEAD}{line}"), &[]).unwrap_err();
        assert!(
            problems.starts_with("a.toml:5: containers.web.") && problems.contains(expected),
            "{problems}"
        );
    }
    let unplaced = read("a.toml", &HEAD.replace("selector = \"*\"", ""), &[]).unwrap_err();
    assert!(
        unplaced
            .contains("selector is missing; add selector = \"site=paris\" at the top, or \"*\"")
    );
    let large = read(
        "a.toml",
        &format!("{HEAD}files = {{ \"/x\" = \"big\" }}"),
        &[("big", &"x".repeat(600_000))],
    );
    assert!(large.unwrap_err().contains("past its limit of 512 KiB"));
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
    secrets: [{ source: key, target: key, mode: 0444 }]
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
fn what_compose_would_do_otherwise_is_noted() {
    let keys = "    build: .\n    volumes: [./conf:/conf, ./db/data:/data, theirs:/t]\n    user: ${WHO}\n  debug:\n    profiles: [dev]\n";
    let file = format!("{SERVICE}{keys}volumes: {{ theirs: {{ external: true, name: real }} }}");
    let manifest =
        read("compose.yaml", &file, &[("conf/a", "1"), ("db/data/.gitkeep", "")]).unwrap();
    assert_eq!(web(&manifest)["volumes"], json!(["local-db-data:/data", "real:/t:existing"]));
    assert_eq!(web(&manifest)["files"], json!({ "/conf/a": { "text": "1" } }));
    let notes: Vec<_> = manifest
        .notes
        .iter()
        .map(|note| (note.place.line, note.message.split(' ').next().unwrap()))
        .collect();
    assert_eq!(notes, [(4, "build"), (5, "./conf"), (5, "./db/data"), (6, "WHO"), (8, "debug")]);
}

#[test]
fn what_compose_asks_and_we_cannot_do_is_refused_by_name() {
    for (line, expected) in [
        ("pid: host", "services.web.pid: this key is not supported"),
        ("enviroment: []", "did you mean \"environment\"?"),
        ("extends: base", "`docker compose config`"),
        ("network_mode: service:vpn", "\"service:vpn\" is not supported"),
        ("deploy: { resources: { reservations: {} } }", "deploy.resources.reservations: this key"),
        ("logging: { driver: syslog }", "\"syslog\" is not supported"),
        ("restart: on-failure:3", "a limit on restarts"),
        ("security_opt: [seccomp:unconfined]", "only no-new-privileges"),
        ("volumes: [data:/data]", "not among the top-level volumes"),
        ("volumes: [./app.conf:/app.conf]", "app.conf does not exist"),
        ("volumes: [\"/a:/a:rshared\"]", "\"rshared\" is unknown"),
        ("volumes: [\"${DIR}:/a\"]", "DIR is not set"),
        ("depends_on: { web: { condition: service_healthy } }", "has no health check"),
        ("ports: !reset []", "the tag !reset"),
        ("image: b", "\"image\" is set twice"),
        ("user: ${WHO:?}", "WHO is needed"),
        ("user: \"a", "not valid YAML"),
    ] {
        let problems = read("compose.yaml", &format!("{SERVICE}    {line}"), &[]).unwrap_err();
        assert!(
            problems.starts_with("compose.yaml:4: ") && problems.contains(expected),
            "{problems}"
        );
    }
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

proptest! {
    #[test]
    fn any_text_in_a_file_or_variable_renders_back_unchanged(text in "[a\"'\\\\\n\r\t\u{1b}\u{202e}é #${}]{0,20}") {
        let mut deployment = read("a.toml", HEAD, &[]).unwrap().deployment;
        let container = deployment.spec.containers.values_mut().next().unwrap();
        container.env.insert("A".into(), text.clone());
        container.files.insert("/a".parse().unwrap(), serde_json::from_value(json!({ "text": text })).unwrap());
        prop_assert_eq!(read("a.toml", &render(&deployment), &[]).unwrap().deployment, deployment);
    }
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

#[test]
fn a_damaged_file_is_refused_or_gives_a_deployment_that_renders_back() {
    let native = format!(
        "{HEAD}ports = ['8080:80']\nvolumes = ['data:/data:ro']\nenv = {{ A = '${{var.a:-b}}' }}\nmemory = '64m'\nhealth = {{ http = '/', port = 80 }}\n[services.web]\ncontainer = 'web'\nport = 80\n[rollout]\nwaves = ['1', '10%']\n"
    );
    let compose = format!(
        "{SERVICE}    ports: ['8080:80', {{ target: 1, published: 2 }}]\n    command: sh -c 'a ${{B:-c}}'\n    volumes: [data:/data]\n    environment: &env [A=1]\n    healthcheck: {{ test: [CMD, a], interval: 1m }}\n  db: {{ image: b, environment: *env, depends_on: [web] }}\nvolumes: {{ data: }}\n"
    );
    for (file, sample) in [("a.toml", &native), ("compose.yaml", &compose)] {
        mangle::check(
            &[sample],
            |given| read(file, given, &[]),
            |_, parsed| match parsed {
                Err(problems) => problems.contains(file),
                Ok(Manifest { deployment, .. }) => {
                    let patched = json::from_json(&json::to_json(&deployment), "patch").unwrap();
                    read("a.toml", &render(&deployment), &[]).unwrap().deployment == deployment
                        && patched.deployment == deployment
                }
            },
        );
    }
}
