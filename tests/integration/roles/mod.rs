//! Scoped operators: what they can do through `fleetctl`, and in `bypass`, what they can't without it.

mod bypass;
mod leaving;

use crate::harness::*;
use serde_json::{Value, json};

const CI: &str = "--role deployer -l site=paris --deployments shop*";
const CI_SCOPE: &str =
    "ci has the role deployer, for the deployments shop* on the devices site=paris";

/// A device in Paris and one in Lyon, which allow everything that is tried here.
struct Company {
    paris: String,
    lyon: String,
    agents: [Agent; 2],
    podman: Podman,
    site: Site,
}

impl Company {
    fn start() -> Self {
        Self::on(Site::start())
    }

    fn on(site: Site) -> Self {
        let podman = Podman::serving();
        let target = format!("echo={}", echo_service());
        let [(paris, first), (lyon, second)] = ["paris", "lyon"].map(|town| {
            let flags = ["--label", &format!("site={town}"), "--target", &target];
            site.runner(&podman, town, "allow = ['exec', 'host-paths', 'privileged']", &flags)
        });
        Self { paris, lyon, agents: [first, second], podman, site }
    }

    #[track_caller]
    fn ctl(&self, words: &str) -> Outcome {
        self.site.ctl(&Vec::from_iter(words.split(' ')))
    }

    #[track_caller]
    fn deploy(&self, manifest: &str) {
        self.ctl(&format!(
            "apply --no-pin --wait --yes -f {}",
            self.site.dir.write("app.toml", manifest)
        ))
        .ok();
    }

    fn workload(&self, id: &str, name: &str) -> Value {
        let device = self.site.wait_device(id, "a heartbeat", |_| true);
        let mut all = device["workloads"].as_array().into_iter().flatten();
        all.find(|one| one["name"] == name).cloned().unwrap_or_default()
    }
}

fn in_paris(name: &str, containers: &str) -> String {
    manifest(name, containers).replace("\"*\"", "\"site=paris\"")
}

/// It serves `page`, and then the value of its secret `db`.
fn shop(port: u16, page: &str) -> String {
    in_paris("shop", &format!("{}secrets = {{ DB = 'db' }}\n", web(port, &format!("{page} $DB"))))
}

fn idle(name: &str) -> String {
    manifest(name, &script("a", "echo at work; exec sleep 999"))
}

#[test]
fn a_deployer_applies_rolls_out_and_deletes_with_secrets_of_their_own() {
    let (company, port) = (Company::start(), free_port());
    let ci = company.site.operator("ci", CI);
    let me = ci.ctl("whoami -o json").json();
    assert_eq!((&me["role"], &me["scope"]["selector"]), (&json!("deployer"), &json!("site=paris")));
    assert_has(&company.ctl("whoami").ok(), "admin");
    assert_has(&company.ctl("operator list").ok(), "shop* on site=paris");

    company.ctl("secret set db fleets").ok();
    ci.apply(&shop(port, "one"), "").fails(1, "the fleet's secret db is outside the scope");
    ci.ctl("secret set db own").ok();
    ci.apply(&shop(port, "one"), "--wait --owner git").ok();
    wait_page(port, "one own");
    assert_has(&ci.apply(&shop(port, "one"), "--owner git").ok(), "unchanged");
    ci.ctl("secret set db newer --wait").ok();
    wait_page(port, "one newer");
    ci.apply(&shop(port, "two"), "--waves 1,100%").ok();
    wait_page(port, "two newer");
    let broken = in_paris("shop", &script("web", "exit 3"));
    ci.apply(&broken, "--waves 1,100%").fails(1, "halted");
    wait_page(port, "two newer");

    // They and an admin take turns, and everyone sees one deployment.
    company.ctl("rollout undo shop --to-revision 1 --wait").ok();
    wait_page(port, "one newer");
    ci.ctl("rollout restart shop --wait").ok();
    ci.ctl("secret set db newest --wait").ok();
    wait_page(port, "one newest");
    let viewer = company.site.operator("board", "--role viewer");
    let history = viewer.ctl("rollout history shop -o json").json();
    let authors = Vec::from_iter(history.as_array().unwrap().iter().map(|one| one["by"].clone()));
    assert_eq!(authors, ["ci", "ci", "ci", "admin", "ci", "ci"]);
    assert_has(&viewer.ctl("get deployments").ok(), "1/1");
    ci.ctl(&format!("logs {} shop", company.paris)).ok();
    company.ctl("gc").ok();
    // An edit never swaps the fleet's secret for theirs.
    company.deploy(&shop(port, "admin"));
    ci.ctl("scale shop --replicas 0").fails(1, "the secret db is outside the scope");
    ci.ctl("secret set other--db x").fails(1, CI_SCOPE);

    ci.ctl("delete deployment shop --yes --wait").ok();
    assert_eq!(company.podman.running(".shop."), []);
    ci.ctl("secret delete db").ok();
    assert!(!company.ctl("secret list").ok().contains("ci--db"));
}

#[test]
fn each_refusal_names_the_role_and_the_scope() {
    let company = Company::start();
    let ci = company.site.operator("ci", CI);
    company.deploy(&idle("shop-all"));
    let sleeper = script("a", "exec sleep 999");
    for (manifest, cause) in [
        (in_paris("bank", &sleeper), "the deployment bank is outside the scope"),
        (idle("shop"), "outside the scope"),
        (in_paris("shop-all", &sleeper), "shop-all reaches beyond the scope"),
        (in_paris("shop", &format!("{sleeper}privileged = true")), "`--allow privileged`"),
        (
            in_paris("shop", &format!("{sleeper}volumes = ['bank:/data:shared']")),
            "shared volume bank",
        ),
    ] {
        let outcome = ci.apply(&manifest, "");
        outcome.fails(1, cause);
        outcome.fails(1, CI_SCOPE);
    }
    let (paris, lyon) = (&company.paris, &company.lyon);
    for words in [
        "delete deployment shop-all --yes",
        "scale shop-all --replicas 2",
        "rollout restart shop-all",
        &format!("label device {lyon} site=paris"),
        &format!("var set {paris} a=b"),
        &format!("secret set db x --device {paris}"),
        &format!("drain {paris}"),
        &format!("logs {lyon} shop-all"),
        &format!("reboot {paris}"),
        &format!("delete device {lyon}"),
        &format!("device revoke {lyon}"),
        "operator add friend",
        "token create",
        "backup -",
        "gc",
        "audit retention 1d --yes",
    ] {
        ci.ctl(words).fails(1, CI_SCOPE);
    }
    ci.ctl(&format!("exec {paris} shop-all -- true")).fails(125, CI_SCOPE);
    company
        .ctl("operator add x --role viewer -l a=b")
        .fails(1, "only --role support and --role deployer");
    company.ctl("operator add x --role support --allow privileged").fails(1, "applies none");
    company.ctl("operator add a.b").fails(2, "not a valid operator name");
}

#[test]
fn support_uses_logs_exec_restarts_and_tunnels_only_in_their_scope() {
    let company = Company::start();
    let (paris, lyon) = (&company.paris, &company.lyon);
    company.deploy(&idle("shop"));
    let sam = company.site.operator("sam", "--role support -l site=paris");
    let scope = "sam has the role support, for the deployments * on the devices site=paris";
    assert_has(&sam.ctl(&format!("logs {paris} shop")).ok(), "at work");
    assert_eq!(sam.ctl("logs -l site shop").ok().matches("at work").count(), 1);
    assert_eq!(sam.ctl(&format!("exec {paris} shop -- echo hi")).ok(), "hi\n");
    let running = |id: &str| company.podman.running(&format!("{id}.shop."));
    let before = [paris, lyon].map(|id| running(id));
    assert_has(&sam.ctl("rollout restart shop").ok(), paris);
    wait_until("a new container", || !running(paris).is_empty() && running(paris) != before[0]);
    assert_eq!(running(lyon), before[1]);

    company.site.wait_connected(paris);
    let port = free_port();
    let forwarder = Process::spawn(&mut sam.command(&format!("port-forward {paris} {port}:echo")));
    forwarder.wait_stdout("Forwarding");
    assert!(echoes(&visit(port)));
    for words in [
        format!("logs {lyon} shop"),
        format!("connect {lyon} echo"),
        "delete deployment shop --yes".into(),
        "secret set a b".into(),
    ] {
        sam.ctl(&words).fails(1, scope);
    }
    sam.apply(&idle("shop"), "").fails(1, scope);

    // The scope goes by the labels as they are now.
    company.ctl(&format!("label device {paris} site=nice")).ok();
    assert!(!echoes(&visit(port)));
    sam.ctl(&format!("exec {paris} shop -- true")).fails(125, scope);
    company.ctl(&format!("label device {lyon} site=paris")).ok();
    sam.ctl(&format!("exec {lyon} shop -- true")).ok();

    company.ctl("operator revoke sam").ok();
    sam.ctl("get devices").fails(1, "rejected the credentials");
    sam.ctl(&format!("connect {lyon} echo")).fails(1, "is revoked");
}

#[test]
fn a_device_follows_a_deployer_into_and_out_of_the_scope_and_through_an_offline_restart() {
    let (mut company, port) = (Company::start(), free_port());
    let ci = company.site.operator("ci", CI);
    company.deploy(&in_paris("shop", &web(port, "admin")));
    ci.apply(&in_paris("shop", &web(port, "ci")), "--wait").ok();
    company.ctl(&format!("label device {} site=nice --yes", company.paris)).ok();
    wait_until("its removal", || company.podman.running(".shop.").is_empty());
    company.ctl(&format!("label device {} site=paris --yes", company.lyon)).ok();
    wait_page(port, "ci");
    company.site.wait_audited(json!({ "action": "remove", "operator": "admin" }));
    // It never started the admin's older version.
    assert_eq!(company.agents[1].log().matches("workload-starting").count(), 1);

    company.site.stop_nats(0);
    company.agents[1].end(Signal::KILL);
    company.podman.run(&["stop", "--all", "--time", "0"]);
    company.agents[1].restart();
    wait_page(port, "ci");
}

#[test]
fn the_hub_lists_a_deployers_service_on_a_cluster() {
    let (http, port) = (free_port(), free_port());
    let company = Company::on(Site::cluster(&["--http", &format!("127.0.0.1:{http}")]));
    let ci = company.site.operator("ci", CI);
    let service =
        format!("{}[services.shop]\nport = 80\n", web(port, "one").replace("127.0.0.1:", ""));
    ci.apply(&in_paris("shop", &service), "--wait").ok();
    wait_page(port, "one");
    wait_until("the service", || {
        http_get(http, "/v1/service/shop").is_some_and(|(_, body)| body.contains(&port.to_string()))
    });
    company.site.wait_audited(json!({ "operator": "ci", "action": "apply", "signature": "valid" }));
}
