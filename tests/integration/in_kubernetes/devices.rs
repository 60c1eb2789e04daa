use super::*;

#[test]
fn each_device_has_a_resource_that_follows_it_and_is_not_written_otherwise() {
    let shops = Shops::start("fleet-system");
    let (kube, controller) = (&shops.kube, shops.controller());
    let mut agents =
        ["till-07", "Till_07"].map(|id| shops.site.add(id, QUICK, &["--label", "site=paris"]));
    kube.wait("devices", "both", |all| all["items"].as_array().unwrap().len() == 2);
    kube.ctl("wait --for condition=Ready device till-07 till-07.11").ok();
    let table = kube.ctl("get devices -l site=paris -o wide").ok();
    let row = table.lines().last().unwrap();
    assert_eq!(
        Vec::from_iter(row.split_whitespace().take(4)),
        ["till-07.11", "online", "fine", "0/0"]
    );
    assert_has(row, "Till_07");
    assert!(
        kube.get("device till-07")["status"]["hardware"]["memory"]
            .as_str()
            .unwrap()
            .ends_with("Mi")
    );

    shops.site.ctl(&["label", "device", "till-07", "ring=lab", "site-"]).ok();
    kube.ctl("annotate device till-07 note=mine").ok();
    kube.ctl("label device till-07 stray=yes").ok();
    let device = kube.wait("device till-07", "its labels", |one| {
        let labels = &one["metadata"]["labels"];
        labels["ring"] == "lab" && labels["site"].is_null() && labels["stray"].is_null()
    });
    assert_eq!(device["metadata"]["annotations"]["note"], "mine");
    kube.ctl("delete device till-07.11").ok();
    kube.wait("device till-07.11", "to be back", |_| true);

    let writes = controller.writes();
    shops.wait_renewals(&controller, 2);
    assert_eq!(controller.writes(), writes);
    drop(controller);
    let controller = shops.controller();
    wait_until("the next copy", || controller.metric("controller_devices ") == 2.0);
    shops.wait_renewals(&controller, 1);
    assert_eq!(controller.writes(), 0.0);

    agents[0].end(Signal::KILL);
    let device = kube.wait("device till-07", "offline", |one| one["status"]["state"] == "offline");
    assert!(device["status"]["lastSeen"].is_string());
    shops.site.ctl(&["delete", "device", "till-07"]).ok();
    kube.wait("devices", "one", |all| all["items"].as_array().unwrap().len() == 1);
}

#[test]
fn the_controller_has_no_right_to_spare_and_the_rendered_hub_enrols_a_device() {
    let mut shops = Shops::start("fleet-system");
    for (what, is_allowed) in [
        ("get secrets -n shops", true),
        ("list secrets -n shops", false),
        ("get secrets -n fleet-system", false),
        ("create fleetdeployments -n shops", false),
        ("delete fleetdeployments -n shops", false),
        ("update leases/other -n fleet-system", false),
        ("get namespaces/default", false),
        ("create pods -n fleet-system", false),
    ] {
        let asked =
            format!("auth can-i {what} --as system:serviceaccount:fleet-system:fleet-controller");
        assert_eq!(shops.kube.ctl(&asked).code == Some(0), is_allowed, "{what}");
    }

    shops.site.stop(Signal::TERM);
    let token = shops.site.dir.write("token", "a-long-enough-token-for-the-page");
    shops.kube.apply(
        &shops.site.ctl(&["render", "hub", "-n", "shops", "--http-token-file", &token]).ok(),
    );
    let secret = shops.kube.get("-n shops secret fleet-hub");
    let files =
        Vec::from_iter(secret["data"].as_object().unwrap().keys().map(String::as_str)).join(" ");
    let own = "ca.key ca.pem gateway.pem http-token hub.toml nats-accounts.json nats-ca.pem nats-devices.nk nats.creds";
    assert_eq!(files, own);
    let port =
        shops.kube.get("-n shops service fleet-hub")["spec"]["ports"][0]["port"].as_u64().unwrap();
    let http = free_port();
    let _hub = shops.kube.run_pod("shops", "fleet-hub", &[(8443, port as u16), (4646, http)]);
    Agent::start(&shops.site.joining("new", &shops.site.token(&[]))).wait_ready();
    let bearer = [("authorization", "Bearer a-long-enough-token-for-the-page")];
    wait_until("discovery", || {
        get_with(http, "/v1/services", &bearer).is_some_and(|(code, _)| code == 200)
    });
}
