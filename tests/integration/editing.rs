//! `scale`, `autoscale`, `patch`, `set image` and the views of a spec.

use crate::harness::*;

#[test]
fn scaling_leaves_the_other_copies_running_and_a_clash_of_ports_is_refused_at_once() {
    let (rig, port) = (Rig::start(), free_port());
    let devices = [rig.device("a", ""), rig.device("b", "")];
    let db = script("db", "exec sleep 999") + "network = 'none'\nvolumes = ['data:/data']\n";
    rig.deploy(&manifest(
        "shop",
        &(script("web", "exec httpd -f") + "ports = ['127.0.0.1::80']\n" + &db),
    ));
    let (first, before) = (|| rig.podman.running(".0."), rig.podman.running(".shop."));
    rig.ctl(&["scale", "shop", "--replicas", "3"])
        .fails(1, "copies of db would all write to one volume");
    rig.ctl(&["scale", "shop/web", "--replicas", "3", "--wait"]).ok();
    assert_eq!((rig.podman.running(".shop.web.").len(), first()), (6, before.clone()));
    assert_has(&rig.ctl(&["get", "svc"]).ok(), "6/6");
    rig.ctl(&["scale", "deployment", "shop/web", "--replicas=1", "--wait"]).ok();
    assert_eq!(rig.podman.running(".shop."), before);
    rig.ctl(&["scale", "deployment/shop", "--replicas", "0", "--wait"]).ok();
    assert!(rig.podman.containers(".shop.").is_empty());
    rig.ctl(&["scale", "shop", "--replicas", "1", "--wait"]).ok();
    assert_eq!(rig.podman.running(".shop.").len(), 4);
    rig.ctl(&["scale", "shop/web", "--replicas", "65"]).fails(1, "use 0 to 64");
    rig.ctl(&["scale", "shop/wbe", "--replicas", "2"]).fails(1, "the choices are db, web");

    rig.apply(
        &manifest("fixed", &web(port, "page")),
        &["-l", &format!("device-id={}", devices[0].id)],
    )
    .ok();
    rig.ctl(&["scale", "fixed", "--replicas", "2"]).fails(1, "replicas can't share the host port");
    rig.ctl(&["autoscale", "fixed", "--max", "2"]).fails(1, "replicas can't share the host port");
    rig.ctl(&["patch", "shop/web", "-p", r#"{"command":["false"]}"#, "--wait"])
        .fails(1, "rolled-back");
    rig.ctl(&["scale", "shop/web", "--replicas", "2"])
        .fails(1, "was rolled back on 2 of the devices");
    rig.ctl(&["rollout", "undo", "shop", "--wait"]).ok();
    rig.ctl(&["rollout", "restart", "shop", "--waves", "1", "--timeout", "0s"])
        .fails(1, "waits in wave");
    rig.ctl(&["scale", "shop/web", "--replicas", "2"]).fails(1, "a rollout of shop is running");
}

#[test]
fn a_busy_container_scales_up_and_back_while_offline() {
    let mut rig = Rig::start();
    let mut device = rig.device("a", "");
    let burn = script("burn", "while :; do [ -e /data/busy ] || sleep 2; done")
        + "network = 'none'\ncpus = 0.1\nvolumes = ['data:/data']";
    rig.deploy(&manifest("shop", &burn));
    let (first, copies) =
        (rig.podman.running(".shop."), |rig: &Rig| rig.podman.running(".shop.").len());
    rig.ctl(&["autoscale", "shop", "--min", "2", "--max", "1"]).fails(1, "max no less than min");
    rig.ctl(&[
        "autoscale",
        "shop",
        "--min",
        "1",
        "--max",
        "3",
        "--cpu-percent",
        "40",
        "--interval",
        "1s",
        "--cooldown",
        "4s",
        "--wait",
    ])
    .ok();
    rig.nats.stop();
    rig.podman.exec(".shop.", "touch /data/busy");
    wait_until("three copies", || copies(&rig) == 3);
    let busy = rig.podman.running(".shop.");
    device.restart();
    rig.nats.resume();
    wait_until("the listing", || {
        rig.ctl(&["get", "hpa", "-o", "json"]).json()[0]["most_replicas"] == 3
    });
    assert_eq!(rig.podman.running(".shop."), busy, "a restart of the agent keeps the number");

    rig.nats.stop();
    rig.podman.exec(".shop.", "rm /data/busy");
    wait_until("one copy", || rig.podman.running(".shop.") == first);
    rig.nats.resume();
    wait_until("the event", || rig.ctl(&["get", "events"]).ok().contains("to 1 replicas"));
    rig.ctl(&["autoscale", "shop", "--off", "--wait"]).ok();
    assert_eq!(rig.ctl(&["get", "autoscalers", "-o", "json"]).json(), serde_json::json!([]));
}

#[test]
fn a_patch_and_a_new_image_are_checked_like_a_file_and_the_manifest_applies_again_unchanged() {
    let (rig, registry, port) = (Rig::start(), Registry::start(false), free_port());
    let _device = rig.device("a", "");
    let [(first, _), (second, pinned)] =
        ["first", "second"].map(|page| registry.push(&format!("shop:{page}"), page));
    rig.dir.write("odd.bin", b"\xff\0");
    let more = "env = { KEPT = '${device.id}', OLD = '1' }\nfiles = { '/odd' = 'odd.bin' }\nstop_timeout = 0\n[rollout]\nwaves = [1]";
    rig.deploy(&manifest(
        "shop",
        &format!("[containers.web]\nimage = {first:?}\nports = ['127.0.0.1:{port}:80']\n{more}"),
    ));
    let patch = |json: &str| rig.ctl(&["patch", "deployment", "shop", "-p", json]);
    for (bad, cause) in [
        ("{", "not JSON"),
        ("[]", "a JSON object"),
        (
            r#"{"containers":{"web":{"memroy":"1g"}}}"#,
            "shop: containers.web.memroy: unknown key; did you mean \"memory\"?",
        ),
        (r#"{"spec":{"replicas":2}}"#, "as a manifest does"),
        (r#"{"containers":{"web":{"secrets":["db"]}}}"#, "there is no secret db"),
        (r#"{"containers":{"web":{"files":{"/x":"/etc/hostname"}}}}"#, "give the content of /x"),
        (r#"{"containers":{"web":null}}"#, "1 to 32 containers"),
        (r#"{"name":"other"}"#, "can't rename"),
        (r#"{"selector":"nobody"}"#, "pass --yes"),
    ] {
        patch(bad).fails(1, cause);
    }
    assert_has(&patch(r#"{"containers":{"web":{"env":{"OLD":null,"NEW":2}}}}"#).ok(), "wave 1/2");
    assert_eq!(rig.podman.exec(".shop.", "echo ${OLD:-gone} $NEW; wc -c < /odd"), "gone 2\n2\n");
    assert_eq!(rig.ctl(&["get", "configs", "-o", "json"]).json()[0]["data"]["NEW"], "2");

    rig.ctl(&["set", "image", "shop", &format!("web={first}x")]).fails(1, "can't pin");
    assert_has(&rig.ctl(&["set", "image", "shop", &second, "--dry-run"]).ok(), "+image");
    rig.ctl(&["set", "image", "deployment/shop", &format!("web={second}")]).ok();
    wait_page(port, "second");
    let manifest = rig.ctl(&["get", "deployment", "shop", "-o", "toml"]).ok();
    assert_has(&manifest, pinned.split_once('@').unwrap().1);
    assert_has(&rig.apply(&manifest, &[]).ok(), "shop unchanged:");
    assert_has(&patch("{}").ok(), "shop unchanged:");
}
