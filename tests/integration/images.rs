//! Pinning, pulling and pruning, against a real registry.

use crate::harness::*;

fn serving(name: &str, image: &str, port: u16) -> String {
    manifest(
        name,
        &format!(
            "[containers.web]\nimage = \"{image}\"\nstop_timeout = 0\nports = [\"127.0.0.1:{port}:80\"]"
        ),
    )
}

#[test]
fn a_repushed_tag_is_a_new_release_and_only_our_own_stale_images_are_pruned() {
    let (rig, registry, port) = (Rig::start(), Registry::start(false), free_port());
    let _device = rig.device("a", "");
    let theirs = registry.push("theirs:1", "theirs");
    rig.podman.run(&["pull", "--tls-verify=false", &theirs.1]);
    rig.deploy(&serving("shop", &theirs.0, port));

    let pinned = ["one", "two", "three"].map(|page| {
        let (tag, pinned) = registry.push("shop:latest", page);
        rig.deploy(&serving("shop", &tag, port));
        wait_page(port, page);
        pinned
    });
    let spec = rig.ctl(&["get", "deployments", "-o", "json"]).json();
    assert_eq!(spec[0]["spec"]["containers"]["web"]["image"], pinned[2].replace('@', ":latest@"));
    wait_until("the oldest to be pruned", || !rig.podman.has_image(&pinned[0]));
    assert!(rig.podman.has_image(&pinned[1]));

    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    wait_until("ours to be pruned", || pinned.iter().all(|image| !rig.podman.has_image(image)));
    assert!(rig.podman.has_image(&theirs.1) && rig.podman.has_image(IMAGE));
    let absent = theirs.0.replace("theirs:1", "theirs:absent");
    rig.apply(&serving("shop", &absent, port), &[]).fails(1, "app.toml:5: can't pin");
}

#[test]
fn a_private_registry_takes_a_secret() {
    let (rig, registry, port) = (Rig::start(), Registry::start(true), free_port());
    let device = rig.device("a", "");
    let app = serving("shop", &registry.push("shop:1", "private").0, port);
    rig.apply(&app, &[]).fails(1, "for a private image that registry_secret names a login");
    rig.apply(&app, &["--no-pin"]).ok();
    rig.wait_reason(&device, "shop", "authentication required");

    rig.ctl(&["secret", "set", "login", REGISTRY_LOGIN]).ok();
    rig.deploy(&(app + "registry_secret = \"login\""));
    wait_page(port, "private");
    assert!(!device.log().contains("s3cret"));
}

#[test]
fn a_stalled_pull_holds_up_neither_its_own_old_version_nor_another_deployment() {
    let (rig, registry, [a, b]) =
        (Rig::start(), Registry::start(false), [free_port(), free_port()]);
    let device = rig.device("a", "");
    rig.deploy(&manifest("a", &web(a, "old a")));
    rig.deploy(&manifest("b", &web(b, "b")));
    let relay = Relay::to(registry.port);
    let image = registry.push("a:2", "new a").1;
    relay.go_silent();
    rig.apply(
        &serving(
            "a",
            &image.replace(&format!(":{}/", registry.port), &format!(":{}/", relay.port)),
            a,
        ),
        &[],
    )
    .ok();
    wait_until("the pull to start", || relay.connections() > 0);

    rig.podman.run(&["kill", "--all"]);
    for name in ["a", "b"] {
        rig.wait_workload(&device, name, "restarted", |one| {
            one["pods"][0]["restarts"] == 1 && one["pods"][0]["state"] == "running"
        });
    }
    wait_page(a, "old a");
    wait_page(b, "b");
    assert_eq!(rig.wait_workload(&device, "a", "reported", |_| true)["verdict"], "pending");

    rig.deploy(&serving("a", &image, a));
    wait_page(a, "new a");
}

#[test]
fn a_registry_that_fails_again_and_again_is_outlasted() {
    let (rig, mut registry, port) = (Rig::start(), Registry::start(false), free_port());
    let device = rig.device("a", "");
    let relay = Relay::to(registry.port);
    let image = registry
        .push("shop:1", "at last")
        .1
        .replace(&format!(":{}/", registry.port), &format!(":{}/", relay.port));
    registry.stop();
    rig.apply(&serving("shop", &image, port), &[]).ok();
    rig.wait_reason(&device, "shop", "can't pull");
    let failed = relay.connections();
    wait_until("more attempts", || relay.connections() > 2 * failed);
    registry.resume();
    wait_page(port, "at last");
    assert_eq!(rig.ctl(&["get", "events"]).ok().matches("workload-retrying").count(), 1);
}

#[test]
fn a_pull_onto_a_full_disk_resumes_when_there_is_room() {
    let (mut podman, registry, port) = (Podman::new(), Registry::start(false), free_port());
    let storage = podman.dir.join("root");
    run(&mut command("sh", &["-ec", "mkdir $0; mount -t tmpfs -o size=24m none $0", &storage]))
        .ok();
    podman.import(IMAGE, "base", &[]);
    podman.serve();
    let rig = Rig { nats: Nats::start(), podman, dir: Dir::new() };
    let device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "old")));
    let filler = format!("{storage}/filler");
    assert!(std::fs::write(&filler, vec![0; 32 << 20]).is_err());

    rig.apply(&serving("shop", &registry.push("shop:2", "new").0, port), &[]).ok();
    assert_eq!(rig.wait_reason(&device, "shop", "no space left")["state"], "retrying");
    wait_page(port, "old");
    std::fs::remove_file(filler).unwrap();
    wait_page(port, "new");
}
