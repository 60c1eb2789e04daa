//! Where `fleetctl` reads images from, and for which platforms.

use super::*;
use serde_json::json;

#[test]
fn each_platform_of_the_selected_devices_gets_its_build() {
    let (nats, layers, dir) = (Nats::start(), Layers::new(), Dir::new());
    nats.devices();
    let mut wire = Wire::connect(&nats);
    for (id, arch, machine, version) in [
        ("pi-zero", "arm", "armv6l", "0.2.0"),
        ("pi-3", "arm", "armv7l", "0.2.0"),
        ("pi-5", "arm64", "aarch64", "0.2.0"),
        ("risc", "riscv64", "riscv64", "0.2.0"),
        ("old", "arm64", "aarch64", "0.1.0"),
    ] {
        wire.beat(id, json!({ "labels": { "arch": arch }, "inventory": { "arch": machine }, "agent_version": version }));
    }
    let archive = layers.index(
        NAME,
        &["amd64", "arm64/v8", "arm/v6", "arm/v7"].map(|platform| (platform, &[][..])),
    );
    let compose = dir.write(
        "compose.yaml",
        format!("x-fleet: {{delivery: fleet}}\nservices:\n  web: {{image: '{NAME}'}}"),
    );
    let apply = |flags: &[&str]| {
        nats.ctl(
            &[
                &["apply", "-f", &compose, "--name", "app", "-l", "*", "--images-from", &archive],
                flags,
            ]
            .concat(),
        )
    };
    let said = apply(&[]).err;
    assert_has(
        &said,
        "(old) would refuse app: its agent, 0.1.0, is too old for `delivery = \"fleet\"`",
    );
    assert_has(&said, "(risc) would refuse app: localhost/app:1 has no build for its riscv64");
    let platforms = || Vec::from_iter(images(&nats).iter().map(|one| one["platforms"][0].clone()));
    assert_eq!(platforms(), ["arm/v6", "arm/v7", "arm64"]);
    apply(&["--platform", "amd64"]).ok();
    assert_eq!(platforms().len(), 4);
    assert_has(&apply(&["--dry-run"]).ok(), "app unchanged");
    let shown = nats.ctl(&["describe", "deployment", "app"]).ok();
    assert_has(&shown, "delivery = \"fleet\"");
    assert_has(&shown, "image = \"localhost/app:1\"");
}

#[test]
fn the_local_podman_is_read_and_what_cannot_be_read_changes_nothing() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (_device, builder) = (rig.device("a", ""), Podman::new());
    builder.import(NAME, "built here", &[]);
    let apply = |image: &str, flags: &[&str]| {
        let file = rig.dir.write("app.toml", app(image, port));
        run(rig
            .nats
            .ctl_command(&[&["apply", "-f", &file], flags].concat())
            .env("PATH", builder.as_program()))
    };
    apply("localhost/absent", &[]).fails(
        1,
        "app.toml:6: can't read localhost/absent:latest: this machine's podman doesn't have it",
    );
    builder.run(&["save", "-o", &rig.dir.join("docker.tar"), NAME]);
    apply(NAME, &["--images-from", &rig.dir.join("docker.tar"), "--dry-run"]).ok();
    sh(&format!("cd {}; tar -cf plain.tar app.toml", rig.dir.join("")));
    for other in [rig.dir.join("plain.tar"), rig.dir.join("app.toml"), rig.dir.write("empty", "")] {
        apply(NAME, &["--images-from", &other])
            .fails(1, "is not an OCI archive; `podman save --format oci-archive`");
    }
    apply(NAME, &["--images-from", "nowhere.tar"]).fails(1, "nowhere.tar: No such file");
    apply(NAME, &["--platform", "arm/v6"]).fails(1, "it has no build for arm/v6, only for");
    apply(NAME, &["--platform", "arm64", "--delivery", "registry"])
        .fails(1, "need --delivery fleet");
    let other = layers.image("localhost/other:1", &[]);
    apply(NAME, &["--images-from", &other]).fails(1, "has none of these images");
    let foreign = layers.index(NAME, &[("arm/v6", &[])]);
    apply(NAME, &["--images-from", &foreign, "--platform", "arm/v6"]).fails(1, "only for arm/v6");
    let rotten = version(&layers, "rotten", 1);
    sh(&format!("dd if=/dev/zero of={rotten} bs=4096 seek=100 count=1 conv=notrunc"));
    apply(NAME, &["--images-from", &rotten]).fails(1, "a layer can't be unpacked");
    assert!(rig.nats.keys("spec.").is_empty());

    apply(NAME, &["--wait"]).ok();
    wait_page(port, "built here");
    assert_has(&apply(NAME, &[]).ok(), "app unchanged");
    builder.import(NAME, "built again", &[]);
    run(rig.nats.ctl_command(&["set", "image", "app", NAME]).env("PATH", builder.as_program()))
        .ok();
    wait_page(port, "built again");
    builder.import(NAME, "as zstd", &[]);
    let packed = rig.dir.join("zstd.tar");
    builder.run(&["push", "--compression-format=zstd", NAME, &format!("oci-archive:{packed}")]);
    apply(NAME, &["--images-from", &packed]).ok();
    wait_page(port, "as zstd");
}
