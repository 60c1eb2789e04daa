use super::*;

#[test]
fn from_kubectl_apply_to_a_page_and_back_to_nothing() {
    let (shops, port) = (Shops::start("shops"), free_port());
    let (kube, (id, _agent)) = (&shops.kube, shops.device("a"));
    shops.apply("web", &page(port, "one"));
    assert_eq!(kube.get("-n shops fd web")["status"], json!({ "observedGeneration": -1 }));
    let controller = shops.controller();
    kube.ctl("-n shops wait --for condition=Ready fd/web --timeout 80s").ok();
    assert_eq!(http_get(port, "/"), Some((200, "one".into())));
    assert_eq!(kube.get("-n shops fd web")["status"]["devices"]["ready"], 1);
    kube.wait(&format!("device {id}"), "its workload", |one| one["status"]["running"] == "1/1");
    assert_has(&shops.site.ctl(&["describe", "deployment", "web"]).ok(), "kubernetes/shops/web");

    // None of these may change the plan.
    let plan = shops.plan();
    let key = "/run/secrets/fleet-agent/signing.key";
    let compose = |keys: &str| json!({ "allDevices": true, "compose": format!("services: {{ web: {{ image: {IMAGE}, {keys} }} }}") });
    let with = |path: &str, value: Value| {
        let mut spec = page(port, "bad");
        let (parent, key) = path.rsplit_once('/').unwrap();
        spec.pointer_mut(parent).unwrap()[key] = value;
        spec
    };
    let mut thief = with("/manifest/containers/web/secrets", json!(["key"]));
    thief["secrets"] = json!([{ "name": "key", "secretKeyRef": { "name": "fleet-controller", "key": "signing.key" } }]);
    let deep = (0..200).fold(json!(1), |inner, _| json!({ "a": inner }));
    for (spec, reason, words) in [
        (with("/targetSelector", json!({})), "Invalid", "allDevices: true"),
        (with("/manifest/containers/web/imgae", json!("a")), "Invalid", "unknown key"),
        (
            with("/manifest/containers/web/files", json!({ "/www/index.html": { "source": key } })),
            "Invalid",
            "give the content",
        ),
        (compose(&format!("env_file: {key}")), "Invalid", "no file can be read"),
        (
            compose(&format!("volumes: ['../../../..{key}:/www/index.html']")),
            "Invalid",
            "no file can be read",
        ),
        (
            compose("environment: ['A=${KUBERNETES_SERVICE_HOST:?}']"),
            "Invalid",
            "KUBERNETES_SERVICE_HOST",
        ),
        (thief, "SecretUnavailable", "holds keys of the fleet"),
    ] {
        shops.apply("web", &spec);
        assert_has(&shops.wait_reason("web", reason), words);
        assert_has(&kube.ctl("-n shops get events --field-selector type=Warning").ok(), words);
    }
    shops.apply("deep", &with("/manifest/a", deep));
    kube.ctl("-n shops wait --for condition=Stalled fd/deep fd/web").ok();
    kube.ctl("-n shops delete fd deep").ok();
    assert_eq!((shops.plan(), http_get(port, "/")), (plan, Some((200, "one".into()))));

    let set_secret = |value: &str| {
        let metadata = json!({ "name": "texts", "namespace": "shops" });
        kube.apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": { "page": value } }).to_string());
    };
    let mut spec = json!({
        "allDevices": true,
        "secrets": [{ "name": "page", "secretKeyRef": { "name": "texts", "key": "page" } }],
    });
    spec["compose"] = json!(format!(
        "x-fleet: {{ probation: 1 }}\nsecrets: {{ page: {{ external: true }} }}\nservices:\n  web:\n    image: {IMAGE}\n    \
         command: sh -c 'cp /run/secrets/page /www/index.html; exec httpd -f -h /www'\n    stop_grace_period: 0s\n    \
         secrets: [page]\n    ports: ['127.0.0.1:{port}:80']"
    ));
    shops.apply("web", &spec);
    assert_has(&shops.wait_reason("web", "SecretUnavailable"), "no Secret \"texts\"");
    for value in ["two", "three"] {
        set_secret(value);
        wait_page(port, value);
    }
    shops.wait_reason("web", "Ready");

    assert_has(
        &shops.site.ctl(&["scale", "web", "--replicas", "0"]).err,
        "belongs to kubernetes/shops/web",
    );
    wait_until("the change to be undone", || {
        shops.site.ctl(&["get", "deployment", "web", "-o", "toml"]).ok().find("replicas").is_none()
    });
    wait_page(port, "three");

    kube.ctl("-n shops delete fd web").ok();
    wait_until("no container", || shops.podman.running(".web.").is_empty());
    assert_eq!(shops.site.ctl(&["secret", "list", "-o", "json"]).json(), json!([]));
    assert!(!controller.process.log().contains("forbidden"));
}

#[test]
fn it_drives_waves_pins_a_tag_once_and_leaves_a_halted_rollout_alone() {
    let (shops, registry) = (Shops::start("fleet-system"), Registry::start(false));
    let _agents = ["a", "b"].map(|name| shops.device(name));
    let mut controller = shops.controller();
    let (tag, first) = registry.push("app:latest", "one");
    let release = |script: &str| {
        let app = json!({ "image": tag, "network": "none", "stop_timeout": 0, "command": ["sh", "-c", script] });
        json!({ "allDevices": true, "manifest": { "probation": 2, "rollout": { "waves": [1, "100%"] }, "containers": { "app": app } } })
    };
    let runs = || shops.podman.running(".app.");
    shops.apply("app", &release("exec sleep 999"));
    // The next copy takes the rollout up.
    shops.wait_reason("app", "RollingOut");
    controller.process.end(Signal::TERM).ok();
    controller = shops.controller();
    assert_eq!(shops.wait_reason("app", "Ready"), "2 of 2 devices are ready");
    let image = || {
        shops.site.ctl(&["get", "deployments", "-o", "json"]).json()[0]["spec"]["containers"]["app"]
            ["image"]
            .clone()
    };
    assert_eq!(image(), first.replace('@', ":latest@"));

    // To put a deleted deployment back is no new generation.
    let (_, second) = registry.push("app:latest", "two");
    shops.site.ctl(&["delete", "deployment", "app", "--yes"]).ok();
    wait_until("it to be back", || shops.plan()["deployments"]["app"]["attempt"] == 1);
    wait_until("its rollout", || shops.plan()["deployments"]["app"]["rollout"].is_null());
    shops.wait_reason("app", "Ready");
    assert_eq!(image(), first.replace('@', ":latest@"));

    let before = runs();
    shops.apply("app", &release("exit 3"));
    wait_until("the reason", || shops.wait_reason("app", "RolloutHalted").contains("in wave 1/2"));
    wait_until("the stable version", || runs().len() == 2);
    assert!(runs().iter().any(|one| before.contains(one)), "the second wave was left alone");
    let plan = shops.plan();
    controller.process.end(Signal::TERM).ok();
    let controller = shops.controller();
    shops.wait_renewals(&controller, 2);
    assert_eq!((shops.plan(), controller.metric("changes_total")), (plan, 0.0));

    shops.apply("app", &release("exec sleep 998"));
    shops.wait_reason("app", "Ready");
    assert_eq!(image(), second.replace('@', ":latest@"));
    shops.site.ctl(&["rollout", "undo", "app"]).ok();
    shops.wait_reason("app", "RolloutUndone");
    assert_eq!(image(), first.replace('@', ":latest@"));
}

#[test]
fn it_touches_only_what_it_owns() {
    let (shops, [first, second]) = (Shops::start("fleet-system"), [free_port(), free_port()]);
    let (_agent, _controller) = (shops.device("a"), shops.controller());
    let by_hand = shops.site.dir.write("hand.toml", manifest("hand", &web(first, "theirs")));
    let from_git = shops.site.dir.write("git.toml", manifest("git", &web(second, "theirs")));
    shops.site.ctl(&["apply", "-f", &by_hand]).ok();
    shops.site.ctl(&["apply", "-f", &from_git, "--owner", "team-a"]).ok();
    let plan = shops.plan();
    shops.apply("hand", &page(first, "ours"));
    shops.apply("git", &page(second, "ours"));
    assert_has(&shops.wait_reason("hand", "Conflict"), "has no owner");
    assert_has(&shops.wait_reason("git", "Conflict"), "belongs to team-a");
    shops.kube.ctl("-n shops delete fd git").ok();
    assert_eq!(shops.plan(), plan);

    // Nor do resources that wait for a silent registry keep it from the rest.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let image = format!("{}/app", silent.local_addr().unwrap());
    for index in 0..12 {
        shops.apply(&format!("silent-{index}"), &json!({ "allDevices": true, "manifest": { "containers": { "a": { "image": image } } } }));
    }
    shops.site.ctl(&["set", "owner", "hand", "kubernetes/shops/hand"]).ok();
    wait_page(first, "ours");
    shops
        .site
        .ctl(&["apply", "-f", &by_hand, "--owner", "team-a"])
        .fails(1, "belongs to kubernetes/shops/hand");
    shops.site.ctl(&["set", "owner", "hand", "--none"]).ok();
    shops.kube.ctl("-n shops delete fd hand").ok();
    assert!(shops.plan()["deployments"]["hand"]["spec"].is_string());
}
