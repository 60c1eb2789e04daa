use super::{kill, wait_diagnosis};
use crate::harness::*;

fn serving(name: &str, image: &str, port: u16) -> String {
    manifest(
        name,
        &format!(
            "[containers.web]\nimage = '{image}'\nstop_timeout = 0\nports = ['127.0.0.1:{port}:80']\nvolumes = ['data:/data']\n"
        ),
    )
}

/// Runs `script` in the folder of the layer that has the file `marker`.
fn in_layer(rig: &Rig, marker: &str, script: &str) {
    sh(&format!(
        "cd {}; cd $(dirname $(ls -d */diff/{marker} | head -n 1 | cut -d/ -f1-2)); {script}",
        rig.podman.dir.join("root/overlay")
    ));
}

/// With storage on a disk of its own, and without an image.
fn rig_on(mount: &str) -> Rig {
    let mut podman = Podman::new();
    sh(&format!("cd {}; mkdir root; {mount}", podman.dir.join("")));
    podman.serve();
    Rig { nats: Nats::start(), podman, dir: Dir::new() }
}

/// podman syncs at each step, and the agent syncs the whole filesystem after a pull. On the machine's
/// own disk, both would wait for whatever else is being written there.
const IN_MEMORY: &str = "mount -t tmpfs none root";

const EMPTY_A_FILE: &str = "rm diff/bin/busybox; install /dev/null diff/bin/busybox";

#[test]
fn a_damaged_image_that_came_through_the_fleet_comes_that_way_again() {
    let (rig, layers, port) = (rig_on(IN_MEMORY), Layers::new(), free_port());
    let mut device = rig.device("a", "");
    let archive = layers.image(IMAGE, &[&layers.layer("mkdir www; printf shop > www/index.html")]);
    rig.apply(
        &serving("shop", IMAGE, port),
        &["--delivery", "fleet", "--images-from", &archive, "--wait"],
    )
    .ok();
    in_layer(&rig, "bin/busybox", EMPTY_A_FILE);
    rig.reboot(&mut device);
    rig.wait_event("image-repaired");
    wait_page(port, "shop");
}

#[test]
fn a_damaged_image_is_fetched_again_once_the_registry_is_back_and_the_volume_stays() {
    let (rig, mut registry, port) = (rig_on(IN_MEMORY), Registry::start(false), free_port());
    let mut device = rig.device("a", "");
    let (tag, pinned) = registry.push("shop:1", "shop");
    rig.deploy(&serving("shop", &tag, port));
    rig.podman.exec(".shop.", "echo kept > /data/file");

    registry.stop();
    in_layer(&rig, "bin/busybox", EMPTY_A_FILE);
    rig.reboot(&mut device);
    wait_diagnosis(&device, "image-damaged", "reach the registry");
    assert!(rig.podman.has_image(&pinned));
    registry.resume();
    wait_page(port, "shop");
    rig.wait_event("image-repaired");
    device.wait_cleared("image-damaged");

    device.end(Signal::KILL);
    rig.podman.run(&["stop", "--all", "--time", "0"]);
    in_layer(&rig, "bin/busybox", "rm -r $PWD");
    device.restart();
    wait_page(port, "shop");
    assert_eq!(rig.podman.exec(".shop.", "cat /data/file"), "kept\n");
}

/// As on a worn card, a failing container comes round again while podman is still removing its image.
#[test]
fn a_repair_gets_through_when_podman_is_slow_to_remove_the_image() {
    let (rig, registry, port) = (rig_on(IN_MEMORY), Registry::start(false), free_port());
    let (id, config) = rig.config("a", "");
    let slow = rig.podman.delaying("DELETE", "/images/", seconds(10.0));
    let mut device = rig.adopt(id, Agent::start(&config.replace(&rig.podman.socket(), &slow)));
    rig.deploy(&serving("shop", &registry.push("shop:1", "shop").0, port));

    in_layer(&rig, "bin/busybox", EMPTY_A_FILE);
    rig.reboot(&mut device);
    wait_page(port, "shop");
    rig.wait_event("image-repaired");
    assert!(!device.log().contains("can't be removed"), "{}", device.log());
}

#[test]
fn a_damaged_layer_is_not_blamed_on_a_later_release_nor_mended_under_what_works() {
    let (rig, registry, port) = (rig_on(IN_MEMORY), Registry::start(false), free_port());
    let device = rig.device("a", "");
    let [one, two] =
        ["one", "two"].map(|page| registry.push_layer(&format!("shop:{page}"), page, 0).0);
    rig.deploy(&serving("shop", &one, port));
    in_layer(&rig, "bin/busybox", "truncate -s 0 diff/etc/motd");
    let needs_it = "command = ['sh', '-c', '[ -s /etc/motd ] && exec httpd -f -h /www']";
    rig.apply(&(serving("shop", &two, port) + needs_it), &[]).ok();
    assert_has(&wait_diagnosis(&device, "image-damaged", "fleetctl drain"), "while shop/web runs");
    wait_page(port, "one");
    assert_eq!(rig.wait_state(&device, "shop", "retrying")["verdict"], "pending");

    rig.ctl(&["drain", &device.id, "--yes"]).ok();
    device.wait_cleared("image-damaged");
    assert_eq!(rig.podman.running(""), []);
    rig.ctl(&["uncordon", &device.id]).ok();
    wait_page(port, "two");
    assert!(!device.log().contains("workload-rolled-back"));
}

#[test]
fn deployments_that_share_a_damaged_image_and_only_fail_their_checks_download_it_once() {
    let (rig, registry, ports) =
        (rig_on(IN_MEMORY), Registry::start(false), [free_port(), free_port()]);
    let device = rig.device("a", "");
    let (tag, _) = registry.push("shop:1", "shop");
    for (name, port) in ["a", "b"].into_iter().zip(ports) {
        rig.deploy(
            &(serving(name, &tag, port)
                + "health = { exec = 'test -s /etc/motd', interval = '1s', retries = 1 }"),
        );
    }
    let layers_sent = || {
        registry
            .log()
            .lines()
            .filter(|line| {
                line.contains("GET") && line.split(' ').nth(9).is_some_and(|bytes| bytes.len() > 5)
            })
            .count()
    };
    assert_eq!(layers_sent(), 1);
    in_layer(&rig, "etc/motd", "truncate -s 0 diff/etc/motd");
    rig.wait_event("image-repaired");
    for name in ["a", "b"] {
        rig.podman.wait_output(&format!(".{name}.web."), "cat /etc/motd", "hello");
        rig.wait_state(&device, name, "running");
    }
    assert_eq!(layers_sent(), 2);
}

#[test]
fn a_crash_loop_on_a_sound_image_downloads_nothing() {
    let (rig, registry, port) = (rig_on(IN_MEMORY), Registry::start(false), free_port());
    let device = rig.device("a", "");
    rig.deploy(&serving("shop", &registry.push("shop:1", "shop").0, port));
    let (requests, mut last) = (registry.log().lines().count(), 0);
    for _ in 0..4 {
        last = wait_for("a new run", || {
            rig.podman.running(".shop.").pop().map(|(_, pid)| pid).filter(|pid| *pid != last)
        });
        kill(last);
    }
    rig.wait_workload(&device, "shop", "back", |one| one["pods"][0]["restarts"] == 4);
    wait_page(port, "shop");
    assert_has(&device.log(), "keeps crashing, and is made anew");
    assert_has(&rig.podman.run(&["events", "--stream=false", "--format", "{{.Status}}"]), "save");
    assert_eq!(registry.log().lines().count(), requests);
}

/// A copy of the disk's file has only what the kernel has written to it, as a card has after a cut.
#[test]
fn an_image_is_on_disk_before_it_is_reported_as_staged() {
    let rig = rig_on("truncate -s 64M disk; mkfs.ext4 -q disk; mount -o loop disk root");
    let (registry, port) = (Registry::start(false), free_port());
    let device = rig.device("a", "");
    let app = serving("shop", &registry.push("shop:1", "shop").0, port);
    rig.apply(&app, &["--stage"]).ok();
    rig.wait_state(&device, "shop", "staged");
    let check = "cp disk copy; mkdir cut; mount -o loop copy cut; cmp cut/overlay/*/diff/bin/busybox /bin/busybox";
    run(command("unshare", &["--mount", "sh", "-ec", check]).current_dir(rig.podman.dir.path()))
        .ok();
}

#[test]
fn a_full_card_loses_its_spare_image_first_and_never_the_last_good_one() {
    let rig = rig_on("mount -t tmpfs -o size=16m none root");
    let (registry, port) = (Registry::start(false), free_port());
    let device = rig.device("a", "");
    let pinned = ["one", "two", "three"].map(|page| {
        let (tag, pinned) = registry.push_layer(&format!("shop:{page}"), page, 5);
        rig.deploy(&serving("shop", &tag, port));
        wait_page(port, page);
        pinned
    });
    rig.wait_event("to make room");

    rig.apply(&serving("shop", &registry.push_layer("shop:big", "big", 12).0, port), &[]).ok();
    assert_has(&wait_diagnosis(&device, "storage-full", "larger card"), "MB are lacking");
    assert_eq!(pinned.map(|image| rig.podman.has_image(&image)), [false, false, true]);
    wait_page(port, "three");
}

#[test]
fn a_deleted_deployment_takes_its_condition_along() {
    let rig = rig_on("mount -t tmpfs -o size=16m none root");
    rig.podman.import(IMAGE, "base", &[]);
    let device = rig.device("a", "");
    assert!(std::fs::write(rig.podman.dir.join("root/filler"), vec![0; 16 << 20]).is_err());
    rig.apply(&manifest("shop", &script("app", "exec sleep 9999")), &[]).ok();
    wait_diagnosis(&device, "storage-full", "larger card");
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    rig.nats.wait_device(&device.id, "no condition", |info| codes(info).is_empty());
}

#[test]
fn a_container_that_only_podmans_storage_remembers_gives_up_its_name() {
    let (mut rig, port) = (Rig::start(), free_port());
    let mut device = rig.device("a", "");
    rig.deploy(&manifest("shop", &web(port, "shop")));
    device.end(Signal::KILL);
    rig.podman.run(&["stop", "--all", "--time", "0"]);
    rig.podman.kill_service();
    sh(&format!("cd {}; rm -f libpod/bolt_state.db db.sql", rig.podman.dir.join("root")));
    rig.podman.serve();
    device.restart();
    wait_page(port, "shop");
}
