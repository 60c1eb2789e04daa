//! `fleetctl export` and `fleet-agent import`, in a fleet that signs.

use super::*;
use std::path::Path;

struct Scene {
    site: Site,
    podman: Podman,
    layers: Layers,
    port: u16,
}

fn import(dir: &Dir, file: &str) -> Outcome {
    run(&mut command(AGENT, &["import", file, "--config", &dir.join("config.toml")]))
}

impl Scene {
    fn start() -> Self {
        Self {
            site: Site::start(),
            podman: Podman::serving(),
            layers: Layers::new(),
            port: free_port(),
        }
    }

    fn id(&self) -> String {
        format!("a-{}", self.podman.mark)
    }

    fn config(&self, token: &str) -> String {
        let config = self.site.joining(&self.id(), token).replace("runtime_enabled = false", "");
        format!("{config}[runtime]\nsocket = {:?}\n", self.podman.socket())
    }

    fn apply(&self, page: &str, more: &str) {
        let file = self.site.dir.write("app.toml", format!("{}{more}", app(NAME, self.port)));
        let archive = version(&self.layers, page, 1);
        self.site.ctl(&["apply", "-f", &file, "-l", "site=paris", "--images-from", &archive]).ok();
    }

    fn export(&self, name: &str, flags: &[&str]) -> (String, Outcome) {
        let file = self.site.dir.join(name);
        let outcome = self.site.ctl(&[&["export", "--out", &file], flags].concat());
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        (file, outcome)
    }
}

#[test]
fn a_preloaded_card_runs_at_first_boot_and_enrolling_restarts_nothing() {
    let mut scene = Scene::start();
    let (mut registry, other_port) = (Registry::start(false), free_port());
    let token = scene.site.token(&["--label", "site=paris"]);
    scene.apply("one", "env.SITE = '${label.site}'");
    let pulled = registry.push_list("menu:1", "menu");
    for (name, selector) in [("menu", "site=paris"), ("elsewhere", "site=rome")] {
        let file = scene.site.dir.write("menu.toml", app(&pulled, other_port));
        scene
            .site
            .ctl(&["apply", "-f", &file, "--name", name, "-l", selector, "--delivery", "registry"])
            .ok();
    }
    let (file, said) = scene.export("paris.fleet", &["-l", "site=paris"]);
    assert_has(&said.out, "with 2 deployments (app, menu)");
    let late_token = scene.site.token(&["--label", "site=paris"]);
    registry.stop();
    scene.site.stop(Signal::TERM);

    let late = Dir::new();
    late.write("config.toml", scene.config(&late_token));
    import(&late, &file).fails(1, "it has no word of this device's token");
    let mut device = Agent::start_with(&scene.config(&token), |dir, _| {
        dir.write("state/import", std::fs::read(&file).unwrap());
    });
    wait_page(scene.port, "one");
    wait_page(other_port, "menu");
    assert_eq!(scene.podman.exec(".app.", "echo $SITE"), "paris\n");
    wait_until("the file to go", || !Path::new(&device.dir.join("state/import")).exists());

    device.end(Signal::KILL);
    scene.podman.run(&["stop", "--all", "--time", "0"]);
    device.restart();
    wait_page(scene.port, "one");
    wait_page(other_port, "menu");
    let running = scene.podman.running("");
    scene.site.start_hub();
    scene.site.wait_device(&scene.id(), "both running", |info| {
        info["workloads"].as_array().unwrap().iter().filter(|one| one["state"] == "running").count()
            == 2
    });
    assert_eq!(scene.podman.running(""), running);

    // Its own login may read images, and a viewer's only their list.
    scene.apply("two", "");
    wait_page(scene.port, "two");
    let viewer = scene.site.dir.join("viewer");
    scene.site.ctl(&["operator", "add", "ann", "--read-only", "--out", &viewer]).ok();
    let home = Dir::new();
    let ctl = |args: &[&str]| run(command(FLEETCTL, args).env("FLEETCTL_HOME", home.path()));
    ctl(&["context", "import", &viewer]).ok();
    assert_has(&ctl(&["get", "images"]).ok(), "localhost/app:1");
    let mut login = scene.site.login(&format!("{viewer}/operator.creds")).unwrap();
    login.cannot_publish("$JS.API.DIRECT.GET.FLEET_IMAGES_default.fleet.default.image.chunk.0.0");
}

#[test]
fn a_stick_updates_an_offline_device_and_only_ever_forwards() {
    let mut scene = Scene::start();
    let mut device = Agent::start(&scene.config(&scene.site.token(&["--label", "site=paris"])));
    device.wait_ready();
    device.end(Signal::TERM);
    scene.apply("one", "");
    let (first, _) = scene.export("first.fleet", &[]);
    scene
        .site
        .ctl(&[
            "apply",
            "-f",
            &scene.site.dir.write("own.toml", manifest("own", &script("job", "true"))),
            "-l",
            "site=paris",
        ])
        .ok();
    let (unpinned, said) = scene.export("unpinned.fleet", &[]);
    assert_has(&said.err, "own won't start unless the device has localhost/busybox:1");
    let elsewhere = Dir::new();
    sh(&format!("cp -a {} {}", device.dir.join("."), elsewhere.join("")));
    assert_has(
        &import(&elsewhere, &unpinned).ok(),
        "own waits, unless the device has what it lacks: localhost/busybox:1",
    );
    scene.site.ctl(&["delete", "deployment", "own", "--yes"]).ok();
    let (roman, _) = scene.export("rome.fleet", &["-l", "site=rome"]);
    scene
        .site
        .ctl(&["secret", "set", "db", "--from-file", &scene.site.dir.write("db", "hunter2")])
        .ok();
    scene.site.ctl(&["var", "set", &scene.id(), "MODE=fast"]).ok();
    scene.apply("two", "secrets.DB = 'db'\nenv.MODE = '${var.MODE}'");
    let (bare, said) = scene.export("bare.fleet", &[]);
    assert_has(&said.err, "app won't start without its secrets (db)");
    let (second, _) = scene.export("second.fleet", &["--with-secrets"]);
    let holds_secret = |file: &str| sh(&format!("tar -tf {file}")).contains("secret.");
    assert!(holds_secret(&second) && !holds_secret(&bare));
    scene.site.ctl(&["delete", "deployment", "app", "--yes"]).ok();
    let (last, _) = scene.export("last.fleet", &[]);
    scene.site.stop(Signal::TERM);
    scene.site.stop_nats(0);

    let stranger = Site::start();
    stranger
        .ctl(&[
            "apply",
            "-f",
            &stranger.dir.write("app.toml", manifest("app", &script("web", "true"))),
        ])
        .ok();
    stranger.ctl(&["export", "--out", &stranger.dir.join("other.fleet")]).ok();
    let whole = std::fs::read(&first).unwrap();
    let changed = |name: &str, at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        scene.site.dir.write(name, bytes)
    };
    let find =
        |text: &str| whole.windows(text.len()).position(|part| part == text.as_bytes()).unwrap();
    for (file, words) in [
        (stranger.dir.join("other.fleet"), "is signed by a key that is not trusted"),
        (roman, "it is for other devices: this one's labels don't meet site=rome"),
        (changed("plan", find("\"attempt\":") + 10), "its plan was altered"),
        (changed("spec", find("\"probation\"") + 2), "in the file is damaged"),
        (changed("layer", whole.len() / 2), "an image in it is damaged"),
        (scene.site.dir.write("half", &whole[..whole.len() / 2]), "it is cut short"),
        (scene.site.dir.write("empty", ""), "is no file from `fleetctl export`"),
        ("/dev/zero".into(), "it is not a plain file"),
    ] {
        import(&device.dir, &file).fails(1, words);
    }
    assert!(!Path::new(&device.dir.join("state/import")).exists());

    assert_has(&import(&device.dir, &first).ok(), "app runs as spec ");
    device.restart();
    wait_page(scene.port, "one");
    assert_has(
        &import(&device.dir, &bare).ok(),
        "app waits, unless the device has what it lacks: secret.fleet.db.",
    );
    import(&device.dir, &first).fails(1, "it is older than the last file");
    import(&device.dir, &second).ok();
    wait_page(scene.port, "two");
    assert_eq!(scene.podman.exec("web", "echo $DB $MODE"), "hunter2 fast\n");

    let (running, spent) =
        (scene.podman.running("web"), || !Path::new(&device.dir.join("state/import")).exists());
    wait_until("the file to go", spent);
    assert_has(
        &import(&device.dir, &first).ok(),
        "app stays as it is, since the device has later word of it",
    );
    wait_until("the old file to go", spent);
    assert_eq!(scene.podman.running("web"), running);
    device
        .dir
        .write("state/import", std::fs::read(changed("plan", find("\"attempt\":") + 10)).unwrap());
    assert_has(&device.wait_condition("import-invalid").1, "its plan was altered");
    assert_has(&import(&device.dir, &last).ok(), "app is removed");
    wait_until("the container to go", || scene.podman.containers("web").is_empty());
    device.wait_cleared("import-invalid");
}
