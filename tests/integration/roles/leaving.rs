//! What becomes of a deployer's deployments when the deployer goes, or the server's data does.

use super::bypass::{container, entry, now, put_plan};
use super::*;

#[test]
fn revoking_a_deployer_keeps_their_workloads_and_signs_only_what_was_within_the_scope() {
    let (company, port) = (Company::start(), free_port());
    let ci = company.site.operator("ci", CI);
    // The fleet's plan gets a horizon that is later than their deployment.
    ci.ctl("secret set db own").ok();
    ci.apply(&shop(port, "one"), "--wait").ok();
    ci.apply(&shop(port, "two"), "--wait").ok();
    company.deploy(&idle("brief"));
    company.ctl("delete deployment brief --yes --wait").ok();
    company.ctl("gc").ok();
    let login = company.site.login(&ci.file("operator.creds")).unwrap();
    let own =
        login.ask("$JS.API.DIRECT.GET.FLEET_SCOPED_default_ci.fleet.default.scoped.ci.plan", "");
    let mut own: Value = serde_json::from_slice(&own.payload).unwrap();
    own["deployments"]["shop-root"] = entry(&ci, &login, container(json!({ "privileged": true })));
    own["deployments"]["bank"] = entry(&ci, &login, json!({}));
    own["secrets"]["db"] = now().into();
    own["secrets"]["ci--none"] = now().into();
    own["generation"] = now().into();
    ci.put(&login, "plan", &own.to_string());
    wait_until("the refusal", || {
        company.workload(&company.paris, "shop-root")["state"] == "refused"
    });
    let before = company.podman.running(&company.podman.mark);

    company.ctl("operator revoke ci").fails(1, "ci is shut out of NATS and the hub");
    ci.ctl("get devices").fails(1, "rejected the credentials");
    assert_has(&company.ctl("operator revoke ci --yes").err, "1 deployment (shop)");
    let plan: Value = serde_json::from_slice(&company.site.admin().get("plan").payload).unwrap();
    let names = Vec::from_iter(plan["deployments"].as_object().unwrap().keys());
    assert_eq!(names, ["fleet-agent-reclaimed", "shop"]);
    assert_eq!(Vec::from_iter(plan["secrets"].as_object().unwrap().keys()), ["ci--db"]);
    let generation = &plan["deployments"]["shop"]["generation"];
    wait_until("the adopted entry", || {
        company.workload(&company.paris, "shop")["gen"] == *generation
    });
    assert_eq!(company.podman.running(&company.podman.mark), before);
    company.site.wait_audited(json!({ "operator": "ci", "action": "apply", "signature": "valid" }));

    company.ctl("backup -").ok();

    // It is whole without them: on another device, and a version back.
    company.ctl(&format!("label device {} site=nice --yes", company.paris)).ok();
    wait_until("its removal", || company.podman.running(".shop.").is_empty());
    company.ctl(&format!("label device {} site=paris --yes", company.lyon)).ok();
    wait_page(port, "two own");
    company.ctl("rollout undo shop --wait").ok();
    wait_page(port, "one own");
    // A new key under the same name takes over, secrets and all.
    company.site.operator("ci", CI).apply(&shop(port, "three"), "--wait").ok();
    wait_page(port, "three own");
    ci.ctl("get devices").fails(1, "rejected the credentials");
}

#[test]
fn a_wiped_server_gets_the_deployers_back_from_a_backup_but_not_one_who_was_revoked_since() {
    let (mut company, port) = (Company::start(), free_port());
    let ci = company.site.operator("ci", CI);
    let gone = company.site.operator("gone", "--role deployer --deployments old");
    gone.ctl("secret set db theirs").ok();
    ci.ctl("secret set db own").ok();
    ci.apply(&shop(port, "one"), "--wait").ok();
    let (backup, before) = (company.site.dir.join("backup.json"), company.podman.running(".shop."));
    company.ctl(&format!("backup {backup}")).ok();
    company.ctl("operator revoke gone --yes").ok();

    company.site.stop_nats(0);
    std::fs::remove_dir_all(company.site.key("nats-data")).unwrap();
    company.site.start_nats(0);
    company.ctl(&format!("restore {backup} --yes")).fails(0, "gone was revoked after the backup");
    gone.ctl("get devices").fails(1, "rejected the credentials");
    company.site.wait_device(&company.paris, "its return", |one| one["status"] == "online");
    assert_has(&ci.apply(&shop(port, "one"), "--wait").ok(), "unchanged");
    assert_eq!(company.podman.running(".shop."), before);
    ci.apply(&shop(port, "two"), "--wait").ok();
    wait_page(port, "two own");
}

#[test]
fn revoking_a_deployer_removes_nothing_of_another_who_has_the_same_names() {
    let (company, port) = (Company::start(), free_port());
    let ci = company.site.operator("ci", CI);
    let lyon = company.site.operator("lyon", "--role deployer -l site=lyon");
    lyon.apply(&in_paris("shop", &web(port, "lyon")).replace("paris", "lyon"), "--wait").ok();
    ci.apply(&in_paris("shop", &web(free_port(), "paris")), "")
        .fails(1, "shop reaches beyond the scope");
    let login = company.site.login(&ci.file("operator.creds")).unwrap();
    let mut earlier = entry(&ci, &login, json!({}));
    earlier["generation"] = 1.into();
    put_plan(&ci, &login, json!({ "shop": earlier }));
    let before = company.podman.running(&company.lyon);
    assert_has(&company.ctl("operator revoke ci --yes").err, "1 deployment (shop) won't be signed");
    assert_has(&lyon.ctl("get deployments").ok(), "site=lyon");

    company.ctl("operator revoke lyon --discard --yes").ok();
    assert_has(&company.ctl("describe deployment shop").ok(), "orphaned");
    company.ctl(&format!("ping {}", company.lyon)).ok();
    assert_eq!(company.podman.running(&company.lyon), before);
}
