use super::*;
use crate::protocol::spec::{Container, advanced};
use crate::sys::mangle;
use proptest::prelude::*;
use serde_json::{Value, json};

const HEAD: &str = "name = \"a\"\nselector = \"*\"\n[containers.web]\nimage = \"a\"\n";
pub(super) const SERVICE: &str = "services:\n  web:\n    image: a\n";

pub(super) fn read(file: &str, source: &str, beside: &[(&str, &str)]) -> Result<Manifest, String> {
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

pub(super) fn web(manifest: &Manifest) -> Value {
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
    for setting in advanced::CONTAINER.iter().chain(advanced::NETWORK) {
        assert!(pages.contains(&format!("`{}`", setting.key)), "{} is not documented", setting.key);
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
        ("pid = \"host\"", "it belongs under [containers.NAME.advanced]"),
        ("advanced = { cpu_shares = 1 }", "use 2 to 262144"),
        ("advanced = { pid = \"service:db\" }", "add \"db\" to depends_on"),
        ("advanced.mount_options.\"/a\" = [\"subpath=../b\"]", "is not valid"),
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

#[test]
fn the_manuals_examples_for_the_host_are_valid_and_read_back_the_same() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("authorized_keys"), "ssh-ed25519 AAAA\n").unwrap();
    let read = |source: &str| parse(&folder.path().join("a.toml"), source, &Options::default());
    let examples = Vec::from_iter(include_str!("../../../docs/host.md").split("```toml\n").skip(1));
    assert_eq!(examples.len(), 5);
    for example in examples {
        let deployment = read(example.split("```").next().unwrap()).unwrap().deployment;
        assert_eq!(read(&render(&deployment)).unwrap().deployment, deployment);
        assert_eq!(from_json(&to_json(&deployment), "patch").unwrap().deployment, deployment);
    }
}

#[test]
fn a_compose_file_has_the_same_words_for_the_host_schedules_locks_and_logs() {
    let read = |name: &str, source: &str| {
        parse(Path::new(name), source, &Options::default()).unwrap().deployment
    };
    let compose = read(
        "a.yaml",
        "name: a\nx-fleet: { selector: '*', keep_logs: { rate: 4KiB/s }, host: { units: [ssh], files: { /a: { content: b, mode: '600' } } } }\n\
         services: { job: { image: a, x-fleet: { schedule: '@daily', update_lock: true } } }",
    );
    let native = read("a.toml", &render(&compose));
    assert_eq!(native, compose);
    let json = to_json(&native);
    assert_eq!(json["keep_logs"].to_string(), r#"{"rate":"4KiB"}"#);
    assert_eq!(
        json["host"].to_string(),
        r#"{"files":{"/a":{"mode":"0600","text":"b"}},"units":{"ssh.service":{}}}"#
    );
    let job = &json["containers"]["job"];
    assert_eq!(
        format!("{} {} {}", job["schedule"], job["restart"], job["update_lock"]),
        r#""@daily" "never" {}"#
    );
}
