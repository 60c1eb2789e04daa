use super::*;

#[test]
fn a_deleted_namespace_or_definition_or_a_lost_cluster_removes_no_workload() {
    let (mut shops, port) = (Shops::start("fleet-system"), free_port());
    let (_agent, mut controller) = (shops.device("a"), shops.controller());
    shops.apply("web", &page(port, "one"));
    shops.wait_reason("web", "Ready");
    let before = (shops.plan(), shops.podman.running(".web."));
    for loss in ["namespace shops", "crd fleetdeployments.fleet-agent.internal", "everything"] {
        if loss == "everything" {
            shops.kube.wipe();
            shops.install();
            controller = shops.controller();
            shops.wait_renewals(&controller, 2);
        } else {
            // It ends only once the finalizer is released.
            shops.kube.ctl(&format!("delete {loss}")).ok();
            shops.install();
        }
        // A resource of the same name takes its deployment up again, as it is.
        shops.apply("web", &page(port, "one"));
        shops.wait_reason("web", "Ready");
        assert_eq!((shops.plan(), shops.podman.running(".web.")), before, "{loss}");
    }

    // Nor does a namespace that hangs on the finalizer while nobody listens, and is forced out.
    controller.process.end(Signal::TERM).ok();
    shops.kube.ctl("delete namespace shops --wait=false").ok();
    shops
        .kube
        .wait("-n shops fd web", "deleted", |one| one["metadata"]["deletionTimestamp"].is_string());
    let bare = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shops" } });
    let bare = shops.kube.dir.write("bare.json", bare.to_string());
    shops.kube.ctl(&format!("replace --raw /api/v1/namespaces/shops/finalize -f {bare}")).ok();
    shops.kube.ctl("wait --for delete namespace shops").ok();
    shops.install();
    let mut controller = shops.controller();
    shops.kube.ctl("-n shops wait --for delete fd/web").ok();
    shops.apply("web", &page(port, "one"));
    shops.wait_reason("web", "Ready");

    // Nor a resource that is forced out.
    controller.process.end(Signal::TERM).ok();
    shops.kube.ctl("-n shops delete fd web --wait=false").ok();
    shops
        .kube
        .ctl(r#"-n shops patch fd web --type merge -p {"metadata":{"finalizers":null}}"#)
        .ok();
    let controller = shops.controller();
    shops.wait_renewals(&controller, 2);
    assert_eq!(shops.plan(), before.0);
    wait_page(port, "one");
}

#[test]
fn a_controller_that_goes_with_its_namespace_releases_the_finalizers_first() {
    let (shops, port) = (Shops::start("shops"), free_port());
    let (_agent, mut controller) = (shops.device("a"), shops.controller());
    shops.apply("web", &page(port, "one"));
    shops.wait_reason("web", "Ready");
    // Kubernetes deletes nothing else in a namespace until its Pods have ended. This one stands for it.
    let mut pod = shops.kube.get("-n shops deployment fleet-controller")["spec"]["template"].take();
    json_patch::merge(
        &mut pod,
        &json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": "a", "namespace": "shops", "finalizers": ["example.com/ending"] },
        }),
    );
    shops.kube.apply(&pod.to_string());
    shops.kube.ctl("delete namespace shops --wait=false").ok();
    shops.kube.wait("-n shops pod a", "to be ended", |one| {
        one["metadata"]["deletionTimestamp"].is_string()
    });
    controller.process.end(Signal::TERM).ok();
    shops.kube.ctl(r#"-n shops patch pod a --type merge -p {"metadata":{"finalizers":null}}"#).ok();
    shops.kube.ctl("wait --for delete namespace shops --timeout 80s").ok();
    assert!(shops.plan()["deployments"]["web"]["spec"].is_string());
}

#[test]
fn it_outlasts_the_api_server_nats_and_its_twin() {
    let (mut shops, port) = (Shops::start("fleet-system"), free_port());
    let ((id, _agent), first) = (shops.device("a"), shops.controller());
    let leads = |pod: &Pod| pod.metric("controller_leading") == 1.0;
    let deploy = |shops: &Shops, text: &str| {
        shops.apply("web", &page(port, text));
        shops.wait_reason("web", "Ready");
        assert_eq!(http_get(port, "/"), Some((200, text.into())));
    };
    deploy(&shops, "one");
    let second = shops.controller();
    second.process.wait_log("standing by");
    assert_eq!(http_get(second.health, "/readyz"), Some((200, "ok\nstanding by\n".into())));

    let writes = first.writes();
    first.process.signal(Signal::STOP);
    deploy(&shops, "two");
    first.process.signal(Signal::CONT);
    first.process.wait_log("standing by");
    assert!(leads(&second) && !leads(&first));
    assert_eq!(first.writes(), writes);
    drop(first);

    shops.kube.stop();
    wait_until("it to stop leading", || !leads(&second));
    assert_eq!(http_get(second.health, "/readyz").unwrap().0, 503);
    shops.kube.resume();
    deploy(&shops, "three");

    shops.site.stop_nats(0);
    shops.apply("web", &page(port, "four"));
    shops.wait_reason("web", "FleetUnreachable");
    assert_has(&http_get(second.health, "/readyz").unwrap().1, "can't read the fleet");
    assert_eq!(shops.kube.get(&format!("device {id}"))["status"]["state"], "online");
    shops.site.start_nats(0);
    deploy(&shops, "four");

    // A wiped server gets the deployment again, and a deletion waits for the server.
    shops.site.stop_nats(0);
    run(command("sh", &["-ec", "rm -r \"$(find . -type d -name jetstream -prune)\""])
        .current_dir(shops.site.dir.path()))
    .ok();
    shops.site.start_nats(0);
    wait_until("the plan", || {
        shops.site.ctl(&["get", "deployment", "web", "-o", "toml"]).code == Some(0)
    });
    shops.wait_reason("web", "Ready");
    shops.site.stop_nats(0);
    shops.kube.ctl("-n shops delete fd web --wait=false").ok();
    shops.wait_reason("web", "Retrying");
    shops.site.start_nats(0);
    shops.kube.ctl("-n shops wait --for delete fd/web --timeout 80s").ok();
    wait_until("no container", || shops.podman.running(".web.").is_empty());
    wait_until("readiness", || http_get(second.health, "/readyz").unwrap().0 == 200);
}
