//! A deployment's life on devices.

use crate::harness::*;

#[test]
fn a_deployment_runs_where_selected_is_updated_and_leaves_only_its_volume() {
    let (rig, port) = (Rig::start(), free_port());
    let paris = rig.device("paris", "[labels]\nsite = \"paris\"");
    let oslo = rig.device("oslo", "[labels]\nsite = \"oslo\"");
    let version = |page: &str| {
        let web = format!(
            "{}volumes = [\"data:/data\"]\nhealth = {{ http = \"/\", port = 80 }}",
            web(port, page)
        );
        manifest("shop", &web).replace("\"*\"", "\"site=paris\"")
    };
    assert_has(&rig.apply(&version("one ${label.site}"), &["--wait"]).ok(), "shop: 1 running");
    wait_page(port, "one paris");
    assert!(rig.podman.containers(&oslo.id).is_empty());
    rig.podman.exec(".shop.", "echo kept > /data/file");

    let pods = rig.ctl(&["get", "pods", "-o", "json"]).json();
    assert_eq!(
        (&pods[0]["device_id"], &pods[0]["state"]),
        (&paris.id.clone().into(), &"running".into())
    );
    assert_eq!(pods[0]["ports"][0], format!("127.0.0.1:{port}:80"));
    assert_has(&rig.ctl(&["get", "deployments"]).ok(), "1/1");
    assert_has(&rig.ctl(&["describe", "deployment", "shop"]).ok(), "workload-passed");
    assert_has(&rig.ctl(&["describe", "device", &paris.id]).ok(), "passed");
    assert_has(&rig.apply(&version("one ${label.site}"), &[]).ok(), "shop unchanged:");

    rig.deploy(&version("two"));
    wait_page(port, "two");
    assert_eq!(rig.podman.containers(".shop.").len(), 1);
    assert_eq!(rig.podman.exec(".shop.", "cat /data/file"), "kept\n");

    rig.ctl(&["delete", "deployment", "shop"]).fails(1, "This removes shop from 1 device");
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    assert!(rig.podman.containers("").is_empty());
    wait_until("the network to go", || rig.podman.networks().is_empty());
    wait_until("the state to go", || !std::fs::exists(paris.state("workload.shop.json")).unwrap());
    assert_has(&rig.podman.run(&["volume", "ls"]), &format!("default.{}.shop.data", paris.id));
    assert_eq!(rig.ctl(&["get", "deployments", "-o", "json"]).json(), serde_json::json!([]));
}

#[test]
fn restarting_the_agent_and_scaling_leave_containers_alone_and_so_are_strangers() {
    let rig = Rig::start();
    let mut device = rig.device("a", "");
    let copies = |count| {
        manifest(
            "pool",
            &format!(
                "{}ports = [\"127.0.0.1::80\"]\nreplicas = {count}",
                script("web", "exec httpd -f -h /www")
            ),
        )
    };
    rig.deploy(&copies(2));
    let before = rig.podman.running(".pool.");
    // It inherits every label of ours.
    rig.podman.run(&["commit", "--quiet", &before[0].0, "localhost/copy"]);
    rig.podman.run(&["create", "--name", "stranger", "localhost/copy"]);

    device.end(Signal::TERM).ok();
    device.restart();
    rig.nats.wait_status(&device.id, "online");
    rig.deploy(&copies(3));
    assert_eq!(rig.podman.running(".pool.")[..2], before);
    let pods = rig.ctl(&["get", "pods", "-o", "json"]).json();
    let ports = pods
        .as_array()
        .unwrap()
        .iter()
        .map(|pod| pod["ports"][0].as_str().unwrap().split(':').nth(1).unwrap());
    let ports: std::collections::BTreeSet<u16> = ports.map(|port| port.parse().unwrap()).collect();
    assert_eq!(ports.len(), 3);
    ports.into_iter().for_each(|port| wait_page(port, "base"));

    rig.deploy(&copies(1));
    wait_until("two to go", || rig.podman.containers(".pool.").len() == 1);
    assert_eq!(rig.podman.running(".pool."), before[..1]);
    rig.ctl(&["delete", "deployment", "pool", "--yes", "--wait"]).ok();
    assert_eq!(rig.podman.containers("stranger").len(), 1);
}

#[test]
fn containers_start_in_order_find_each_other_and_a_job_stays_done() {
    let rig = Rig::start();
    let mut device = rig.device("a", "");
    let containers = [
        script("db", "sleep 1; exec httpd -f -p 5432 -h /www") + "health = { tcp = 5432 }\n",
        script("migrate", "wget -qO- http://db:5432/ >> /data/runs")
            + "restart = \"on-failure\"\ndepends_on = [\"db\"]\nvolumes = [\"data:/data\"]\n",
        script("app", "test -s /data/runs; touch /tmp/up; exec sleep 999")
            + "depends_on = { migrate = \"completed\" }\nvolumes = [\"data:/data\"]\nhealth = { exec = \"test -e /tmp/up\" }\n",
    ];
    rig.deploy(&manifest("stack", &containers.concat()));
    let states = |workload: &serde_json::Value| {
        (0..3).map(|index| workload["pods"][index]["state"].to_string()).collect::<String>()
    };
    assert_eq!(states(&rig.wait_state(&device, "stack", "running")), r#""running""running""done""#);

    rig.reboot(&mut device);
    wait_until("both to be back", || rig.podman.running(".stack.").len() == 2);
    assert_eq!(rig.podman.exec(".app.", "cat /data/runs"), "base");
}

#[test]
fn a_crash_or_a_failed_check_after_probation_restarts_it_with_a_reason() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    let check = "health = { http = \"/\", port = 80, interval = \"200ms\" }";
    rig.deploy(&manifest("shop", &(web(port, "up") + check)));
    let restarted = |count: u32| {
        rig.wait_workload(&device, "shop", "restarted", |one| {
            one["pods"][0]["restarts"] == count && one["state"] == "running"
        })
    };

    rig.podman.run(&["kill", &rig.podman.running(".shop.")[0].0]);
    assert_eq!(restarted(1)["verdict"], "passed");
    rig.podman.exec(".shop.", "rm /www/index.html");
    restarted(2);
    let events = rig.ctl(&["get", "events", "--deployment", "shop"]).ok();
    assert_has(&events, "shop: web exited with code 137");
    assert_has(&events, "shop: web is unhealthy: GET / on port 80: answered 404");

    rig.podman.run(&["rm", "--force", "--time", "0", &rig.podman.running(".shop.")[0].0]);
    wait_page(port, "up");
}

#[test]
fn labels_move_workloads_and_reach_a_device_that_was_offline() {
    let (rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "[labels]\nsite = \"paris\"");
    let id = device.id.clone();
    rig.apply(&manifest("shop", &web(port, "${label.tier}")), &["-l", "site=paris,tier"]).ok();
    let labelled = rig.ctl(&["label", "device", "-l", "site=paris", "tier=edge"]);
    assert_has(&labelled.err, "This starts shop on 1 device");
    wait_page(port, "edge");
    rig.nats.wait_device(&id, "its label", |info| info["labels"]["tier"] == "edge");

    device.end(Signal::TERM).ok();
    rig.ctl(&["label", "device", &id, "site-"]).fails(1, "This removes shop from 1 device");
    rig.ctl(&["label", "device", &id, "site-", "--yes"]).ok();
    assert_eq!(rig.podman.running(".shop.").len(), 1);
    device.restart();
    wait_until("the workload to go", || rig.podman.containers("").is_empty());
    rig.nats.wait_device(&id, "without its site", |info| info["labels"]["site"].is_null());
}

#[test]
fn what_hands_over_the_host_needs_the_devices_own_consent() {
    let (rig, port) = (Rig::start(), free_port());
    let device = rig.device("a", "");
    let shared = rig.dir.write("shared/index.html", "from the host").replace("/index.html", "");
    let serve = script("web", &format!("exec httpd -f -p 127.0.0.1:{port} -h /host"));
    let app = manifest(
        "shop",
        &format!(
            "{serve}network = \"host\"\nvolumes = [\"{shared}:/host:ro\"]\nhealth = {{ tcp = {port} }}"
        ),
    );
    let refusal = r#"add "host-paths", "host-network" to `allow`"#;
    assert_has(&rig.apply(&app, &["--dry-run"]).ok(), refusal);
    rig.apply(&app, &["--wait"])
        .fails(1, &format!("{}): refused: not allowed here; {refusal}", device.id));
    assert!(rig.podman.containers("").is_empty());

    device.dir.write("config.d/allow.toml", "[agent]\nallow = [\"host-paths\", \"host-network\"]");
    wait_page(port, "from the host");
    rig.wait_workload(&device, "shop", "passed", |one| one["verdict"] == "passed");

    device.dir.write("config.d/allow.toml", "[agent]\nallow = [\"host-network\"]");
    rig.wait_reason(&device, "shop", r#"add "host-paths" to"#);
    wait_until("the container to go", || rig.podman.containers("").is_empty());
}

#[test]
fn an_idle_device_with_a_workload_writes_and_logs_nothing() {
    // On a shared host, each test that changes the firewall would wake it.
    Host::run(|_| {
        sh(NO_ACCESS_TIMES);
        let rig = Rig::start();
        let device = rig.device("a", "");
        rig.deploy(&manifest(
            "shop",
            &(web(free_port(), "up") + "health = { http = \"/\", port = 80, interval = 1 }"),
        ));
        rig.wait_beats(&device, 3);
        let activity = || {
            let files = run(&mut command("find", &[&device.state(""), "-printf", "%p %i %C@\n"]));
            (device.bytes_written(), files.ok(), device.log())
        };
        let before = activity();
        // Past a listing, and a re-check of the plan.
        rig.wait_beats(&device, 24);
        assert_eq!(activity(), before);
    });
}
