//! What a device downloads, by what it holds.

use super::*;

#[test]
fn a_patch_rebuilds_a_layer_with_whiteouts_hard_links_attributes_and_long_names() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (device, relay) = rig.relayed_device("a", "");
    let lower = layers.layer("mkdir -p opaque gone; noise 2 300000 > gone/big; noise 3 300000 > opaque/old; noise 4 300000 > low");
    let long = format!("{0}/{0}", "long".repeat(40));
    let upper = |page: &str| {
        layers.layer(&format!(
            "mkdir -p www opaque $(dirname {long}); printf {page} > www/index.html
            touch .wh.gone opaque/.wh..wh..opq; noise 5 300000 > opaque/new
            (noise 6 400000; echo {page}; noise 7 400000) > {long}; ln {long} twin; ln twin a-twin
            noise 8 300000 > 'ünï code'; setfattr -n user.page -v {page} 'ünï code'; chmod 4711 'ünï code'
            if [ {page} = second ]; then (noise 4 300000; echo more) > low; fi"
        ))
    };
    let [first, second] =
        ["first", "second"].map(|page| layers.image(NAME, &[&lower, &upper(page)]));
    let apply =
        |archive: &str, flag: &str| rig.apply(&app(NAME, port), &["--images-from", archive, flag]);
    assert!(cost(&relay, || drop(apply(&first, "--wait").ok())) > 3 * MEGABYTE);
    wait_page(port, "first");

    let foreseen = apply(&second, "--dry-run").ok();
    assert_has(
        &foreseen,
        &format!("1 device ({}) would download up to 1 KiB, for images of ", device.id),
    );
    assert_eq!(images(&rig.nats).len(), 1, "a dry run stores nothing");
    let bytes = cost(&relay, || drop(apply(&second, "--wait").ok()));
    wait_page(port, "second");
    assert!(bytes < 100_000, "{bytes}\n{}", device.log());
    let seen = rig.podman.exec(
        "web",
        &format!("ls /opaque; ls /gone 2>&1 || true; stat -c %h /twin; cmp /twin /{long}; stat -c %a /ünï*; stat -c %s /low"),
    );
    assert_eq!(seen, "new\nls: /gone: No such file or directory\n3\n4711\n300005\n");
    let root = format!("/proc/{}/root/ünï code", rig.podman.running("web")[0].1);
    assert_eq!(
        run(&mut command("getfattr", &["--only-values", "-n", "user.page", &root])).ok(),
        "second"
    );
    assert!(rig.podman.containers("reader").is_empty());
    wait_until("the packs to go", || !std::path::Path::new(&device.state("images")).exists());

    let bytes = cost(&relay, || drop(rig.ctl(&["rollout", "undo", "app", "--wait"]).ok()));
    wait_page(port, "first");
    assert!(bytes < 100_000, "{bytes}");
}

#[test]
fn a_device_that_pulled_from_a_registry_and_skipped_releases_gets_one_patch() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (mut registry, (mut device, relay)) = (Registry::start(true), rig.relayed_device("a", ""));
    rig.ctl(&["secret", "set", "login", "--from-file", &rig.dir.write("login", REGISTRY_LOGIN)])
        .ok();
    let push = |page: &str| {
        let image = registry.push_archive(&format!("app:{page}"), &version(&layers, page, 2)).0;
        app(&image, port).replace("stop_timeout", "registry_secret = \"login\"\nstop_timeout")
    };
    rig.apply(&push("v1"), &["--delivery", "registry", "--wait"]).ok();
    device.end(Signal::TERM);
    for page in ["v2", "v3", "v4"] {
        rig.apply(&push(page), &[]).ok();
    }
    registry.stop();
    let bytes = cost(&relay, || {
        device.restart();
        wait_page(port, "v4");
    });
    assert!(bytes < 100_000, "{bytes}\n{}", device.log());
    let state = std::fs::read_to_string(device.state("workload.app.json")).unwrap();
    assert_eq!(state.matches("secret.fleet.login").count(), usize::from(state.contains("app:v1@")));

    // An edit needs no registry, and restarts nothing that it doesn't change.
    let running = rig.podman.running("web");
    rig.ctl(&["patch", "app", "-p", r#"{"probation":"2s"}"#, "--wait"]).ok();
    assert_eq!(rig.podman.running("web"), running);
}

#[test]
fn staging_and_waves_bring_the_image_ahead_and_a_bad_one_is_rolled_back() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (device, relay) = rig.relayed_device("a", "");
    let apply = |archive: &str, flags: &[&str]| {
        rig.apply(&app(NAME, port), &[&["--images-from", archive], flags].concat())
    };
    apply(&version(&layers, "one", 1), &["--wait"]).ok();
    let other = layers.image(
        NAME,
        &[&layers.layer("mkdir www; printf two > www/index.html; noise 2 1000000 > x")],
    );
    let staged = cost(&relay, || {
        apply(&other, &["--stage", "--waves", "1,100%"]).ok();
        rig.wait_workload(&device, "app", "staged", |one| one["staged"]["state"] == "staged");
    });
    wait_page(port, "one");
    let released = cost(&relay, || drop(rig.ctl(&["rollout", "resume", "app"]).ok()));
    wait_page(port, "two");
    assert!(staged > MEGABYTE && released < MEGABYTE / 10, "{staged} {released}");

    let broken = layers.image(NAME, &[&layers.layer("mkdir bin; touch bin/.wh.httpd")]);
    assert_eq!(apply(&broken, &["--wait"]).code, Some(1));
    wait_page(port, "two");
}

#[test]
fn a_download_keeps_its_limit_shows_its_progress_and_resumes_after_any_break() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (mut device, relay) = rig.relayed_device("a", "download_limit = \"512KiB/s\"");
    let hub = WebHub::start(&rig.nats, &[]);
    rig.apply(&app(NAME, port), &["--images-from", &layers.image(NAME, &[]), "--wait"]).ok();
    let (before, started) = (relay.bytes(), std::time::Instant::now());
    relay.cut_after([MEGABYTE / 2]);
    let flags = [
        "apply",
        "-f",
        &rig.dir.join("app.toml"),
        "--images-from",
        &version(&layers, "big", 7),
        "--wait",
    ];
    let waiting = Process::spawn(&mut rig.nats.ctl_command(&flags));
    waiting.wait_stdout("KiB downloaded, ");
    hub.wait_text("/api/deployments", " to go");
    wait_until("the bytes in `get pods`", || rig.ctl(&["get", "pods"]).ok().contains("KiB to go)"));

    // A power cut can leave holes anywhere in what was not synced.
    wait_until("2 MB", || relay.bytes() > before + 2 * MEGABYTE);
    device.end(Signal::KILL);
    sh(&format!(
        "dd if=/dev/zero of=$(ls {}/*) bs=4096 seek=20 count=1 conv=notrunc",
        device.state("images")
    ));
    device.restart();
    rig.wait_beats(&device, 2);
    assert!(relay.bytes() < before + 7 * MEGABYTE, "heartbeats come during the download");
    wait_page(port, "big");
    let bytes = relay.bytes() - before;
    assert!(bytes < 7_600_000 && relay.connections() >= 3, "{bytes}");
    assert!(started.elapsed().as_secs_f64() > 6.8e6 / (512.0 * 1024.0));
}

#[test]
fn images_are_listed_with_their_users_and_gc_takes_only_those_that_have_none() {
    let (mut nats, layers, dir) = (Nats::start(), Layers::new(), Dir::new());
    let apply = |nats: &Nats, name: &str, archive: &str| {
        let file = dir.write("app.toml", app(NAME, 80));
        nats.ctl(&["apply", "-f", &file, "--name", name, "--images-from", archive]).ok()
    };
    let stored = |nats: &Nats| {
        let stores = nats.ctl(&["gc", "-o", "json"]).json()["stores"].take();
        stores.as_array().unwrap().iter().find(|one| one["store"] == "image").unwrap()["bytes"]
            .as_u64()
            .unwrap()
    };
    let [one, two] = ["one", "two"].map(|page| version(&layers, page, 1));
    apply(&nats, "shop", &one);
    apply(&nats, "shop", &two);
    apply(&nats, "till", &one);
    let table = nats.ctl(&["get", "images"]).ok();
    assert_has(&table, "till,shop's history");
    assert_has(&table, "1 (1 KiB)   shop");
    let both = stored(&nats);
    nats.ctl(&["delete", "deployment", "shop"]).ok();
    assert_has(&nats.ctl(&["gc", "--dry-run"]).ok(), "would erase 1 image (localhost/app:1 ");
    assert!((1_000_000..1_100_000).contains(&(both - stored(&nats))));
    assert_eq!(images(&nats)[0]["deployments"][0], "till");
    assert_has(&nats.ctl(&["backup", &dir.join("backup")]).err, "holds no image");

    // One whose catalogue can't be read may have any layer.
    let (before, id) = (stored(&nats), images(&nats)[0]["id"].take());
    Wire::connect(&nats)
        .publish(&format!("fleet.default.image.build.{}", id.as_str().unwrap()), "rot");
    assert_has(&nats.ctl(&["gc"]).ok(), "one that is in use can't be read");
    assert!(stored(&nats) > before - 2000);
    apply(&nats, "till", &one);

    nats.wipe();
    assert_has(&nats.ctl(&["restore", &dir.join("backup")]).err, "lacks the images of till");
    assert_has(&nats.ctl(&["get", "images"]).ok(), "missing; apply again");
    assert_has(
        &nats.ctl(&["scale", "till", "--replicas", "0"]).err,
        "only devices that have it can run it",
    );
    apply(&nats, "till", &one);
    assert_eq!(images(&nats)[0]["is_stored"], true);

    nats.ctl(&["delete", "deployment", "till"]).ok();
    assert_eq!((stored(&nats), images(&nats).len()), (0, 0));
}
