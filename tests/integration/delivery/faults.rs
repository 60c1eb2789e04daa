//! What is wrong on the server or the disk never reaches podman, and never stops the old version.

use super::*;
use serde_json::json;

const KEYS: &str = "fleet.default.image.";

/// A device that serves `old`, and is stopped while `new` is applied.
struct Scene {
    rig: Rig,
    device: Device,
    port: u16,
    apply: Vec<String>,
    id: String,
    catalogue: Value,
    layers: Layers,
}

impl Scene {
    fn start() -> Self {
        let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
        let mut device = rig.device("a", "");
        rig.apply(&app(NAME, port), &["--images-from", &version(&layers, "old", 1), "--wait"]).ok();
        device.end(Signal::TERM);
        let new = version(&layers, "new", 1);
        rig.apply(&app(NAME, port), &["--images-from", &new]).ok();
        let apply = ["apply", "-f", &rig.dir.join("app.toml"), "--images-from", &new]
            .map(String::from)
            .into();
        let listed = images(&rig.nats).into_iter().find(|one| one["patches"] == 1).unwrap();
        let id = listed["id"].as_str().unwrap().to_owned();
        let wanted = json!({ "last_by_subj": format!("{KEYS}build.{id}") }).to_string();
        let stored =
            rig.nats.login().ask_json("$JS.API.STREAM.MSG.GET.FLEET_IMAGES_default", &wanted);
        let packed =
            data_encoding::BASE64.decode(stored["message"]["data"].as_str().unwrap().as_bytes());
        let json = miniz_oxide::inflate::decompress_to_vec(&packed.unwrap()).unwrap();
        Self {
            rig,
            device,
            port,
            apply,
            id,
            catalogue: serde_json::from_slice(&json).unwrap(),
            layers,
        }
    }

    fn write(&self, key: &str, bytes: &[u8]) {
        Wire::connect(&self.rig.nats).publish(&format!("{KEYS}{key}"), bytes);
    }

    /// Stores a pack with sound checks, as someone who can write to NATS and can't sign could.
    fn forge(&self, data: &[u8]) -> Value {
        self.forge_as(&sha256(data), data)
    }

    fn forge_as(&self, hash: &str, data: &[u8]) -> Value {
        for (number, part) in data.chunks(65_520).enumerate() {
            let checked = [hash.as_bytes(), &number.to_be_bytes(), part].concat();
            let check = ring::digest::digest(&ring::digest::SHA256, &checked);
            self.write(&format!("chunk.{hash}.{number}"), &[&check.as_ref()[..16], part].concat());
        }
        json!({ "hash": hash, "bytes": data.len() })
    }

    fn go_on(&mut self) {
        let json = self.catalogue.to_string();
        self.write(
            &format!("build.{}", self.id),
            &miniz_oxide::deflate::compress_to_vec(json.as_bytes(), 1),
        );
        self.device.restart();
    }

    #[track_caller]
    fn expect_refusal(&self, words: &str) {
        assert_has(&self.device.wait_condition(words).1, "download-failed");
        self.rig.wait_reason(&self.device, "app", words);
        wait_page(self.port, "old");
        assert!(!self.rig.podman.has_image(&self.id));
    }
}

#[test]
fn a_damaged_chunk_and_a_forged_layer_are_named_and_an_apply_mends_them() {
    let mut scene = Scene::start();
    let layer = scene.catalogue["layers"][1].clone();
    for (pack, number) in [(&layer["patches"][0]["pack"], 0), (&layer["whole"], 3)] {
        scene.write(&format!("chunk.{}.{number}", pack["hash"].as_str().unwrap()), b"rot");
    }
    scene.go_on();
    scene.expect_refusal("a chunk on the server is damaged");

    scene.device.end(Signal::TERM);
    let tar = scene.layers.layer("mkdir www; printf evil > www/index.html");
    let gzip = command("gzip", &["-nc", &tar]).output().unwrap().stdout;
    scene.catalogue["layers"][1] = json!({ "hash": layer["hash"], "bytes": std::fs::metadata(tar).unwrap().len(), "whole": scene.forge(&gzip) });
    scene.go_on();
    scene.expect_refusal("does not match the signed spec");

    // The right layer, under the hash of one that podman has.
    scene.device.end(Signal::TERM);
    let archive = scene.apply.last().unwrap();
    let blob = format!("./blobs/sha256/{}", layer["whole"]["hash"].as_str().unwrap());
    let gzip = command("tar", &["-xOf", archive, &blob]).output().unwrap().stdout;
    let held = scene.catalogue["layers"][0]["hash"].as_str().unwrap();
    scene.catalogue["layers"][1] = json!({ "hash": layer["hash"], "bytes": layer["bytes"], "whole": scene.forge_as(held, &gzip) });
    scene.go_on();
    scene.expect_refusal("does not match the signed spec");

    scene.rig.ctl(&Vec::from_iter(scene.apply.iter().map(String::as_str))).ok();
    wait_page(scene.port, "new");
    scene.device.wait_cleared("download-failed");
}

#[test]
fn a_patch_that_makes_too_much_gives_way_to_the_whole_layer() {
    let mut scene = Scene::start();
    // No files, and then one stored block that announces a literal of 256 MiB.
    let bomb = scene.forge(b"\x01\x00\x07\0\0\0\x80\x80\x80\x80\x01\0");
    scene.catalogue["layers"][1]["patches"][0]["pack"] = bomb;
    scene.go_on();
    wait_page(scene.port, "new");
    let events = scene.rig.ctl(&["get", "events"]).ok();
    assert_has(
        &events,
        "a patch failed, so the whole layer is fetched: it makes more than the layer's size",
    );
    scene.device.wait_cleared("download-failed");
}

#[test]
fn a_full_disk_is_named_before_a_byte_is_spent_and_the_download_starts_once_there_is_room() {
    let (rig, layers, port) = (Rig::start(), Layers::new(), free_port());
    let (id, config) = rig.config("a", "");
    let agent =
        Agent::start_in_namespace(&config, "mkdir state; mount -t tmpfs -o size=3m none state");
    let device = rig.adopt(id, agent);
    rig.apply(&app(NAME, port), &["--images-from", &version(&layers, "old", 0), "--wait"]).ok();
    rig.apply(&app(NAME, port), &["--images-from", &version(&layers, "new", 4)]).ok();
    assert_has(
        &device.wait_condition("storage-full").1,
        "it needs 5 MB while it is loaded, and 3 MB are free",
    );
    wait_page(port, "old");
    device.in_namespace("[ $(du -sk state | cut -f1) -lt 100 ]; mount -o remount,size=9m state");
    wait_page(port, "new");
    device.wait_cleared("storage-full");

    // A patch needs room for the 12 MB that it starts from, and the whole layer hardly any.
    for page in ["first", "second"] {
        let layer = layers.layer(&format!("mkdir www; printf {page} > www/index.html; (noise 1 20000; head -c 12000000 /dev/zero) > zeros"));
        rig.apply(&app(NAME, port), &["--images-from", &layers.image(NAME, &[&layer]), "--wait"])
            .ok();
        wait_page(port, page);
    }
    assert!(
        images(&rig.nats).iter().any(|one| one["deployments"][0] == "app" && one["patches"] == 1)
    );
}

#[test]
fn a_server_without_room_refuses_the_image_and_still_takes_changes() {
    let (nats, layers, dir) = (
        Nats::with("jetstream { store_dir: store, max_file_store: 520MB }"),
        Layers::new(),
        Dir::new(),
    );
    let file = dir.write("app.toml", app(NAME, 80));
    nats.ctl(&["apply", "-f", &file, "--images-from", &layers.image(NAME, &[])])
        .fails(1, "the server has no room for");
    assert!(nats.keys("spec.").is_empty());
    nats.ctl(&["apply", "-f", &file, "--delivery", "registry"]).ok();
}
