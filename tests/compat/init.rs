//! `init`, run again on a folder that the release made.

use crate::harness::*;
use crate::shop::agent;
use crate::{NEW, OLD};

#[test]
fn init_brings_a_running_server_up_to_date_and_keeps_identities_and_revocations() {
    let mut site = Site::made_by(OLD.fleetctl, &[]);
    let device = agent(OLD, &site.joining("till", &site.token(&[])));
    device.wait_ready();
    for name in ["eve", "ana"] {
        site.ctl(&["operator", "add", name, "--read-only", "--out", &site.dir.join(name)]).ok();
    }
    site.ctl(&["operator", "revoke", "eve", "--yes"]).ok();
    let hashes =
        |site: &Site| sh(&format!("cd {}; sha256sum *.pem *.nk *.creds *.conf", site.key("")));
    let before = hashes(&site);

    site.fleetctl = NEW.fleetctl;
    let file = site.dir.write("app.toml", manifest("app", &script("a", "true")));
    let diff = |site: &Site, operator: &str| {
        let creds = site.dir.join(&format!("{operator}/operator.creds"));
        site.ctl(&["diff", "-f", &file, "--owner", "git", "--creds", &creds])
    };
    diff(&site, "ana").fails(2, "run `fleetctl init` again");
    let init = |site: &Site| site.ctl(&["init", &site.key(""), "--host", "127.0.0.1"]);
    let said = init(&site).ok();
    assert_has(
        &said,
        "NATS got new rights for control, new rights for devices, new rights for viewers, room for all its devices",
    );
    assert_eq!(hashes(&site), before);
    diff(&site, "ana").fails(2, "add the operator again");

    // The lines that it prints, added as it says, let this server start.
    let lines = said.lines().skip_while(|line| !line.contains("jetstream block")).skip(1).take(3);
    let block = format!("jetstream {{\n{}\n", Vec::from_iter(lines).join("\n"));
    let config = site.dir.read("keys/nats-server.conf").replace("jetstream {\n", &block);
    site.dir.write("keys/nats-server.conf", config);
    site.stop_nats(0);
    init(&site).fails(0, "NATS was not brought up to date");
    site.start_nats(0);
    let said = init(&site).ok();
    assert!(said.contains("today's rights and streams already") && !said.contains("sync_interval"));

    site.ctl(&["operator", "add", "new", "--read-only", "--out", &site.dir.join("new")]).ok();
    diff(&site, "new").fails(1, "deployment app created");
    let login = |name: &str| site.login(&site.dir.join(&format!("{name}/operator.creds")));
    assert!(login("eve").is_none());
    for name in ["ana", "new"] {
        login(name).unwrap().cannot_publish("$KV.fleet_default.plan");
    }
    site.ctl(&["label", "device", "till", "ring=lab"]).ok();
    site.wait_device("till", "its label", |one| {
        one["status"] == "online" && one["labels"]["ring"] == "lab"
    });
    site.fleetctl = OLD.fleetctl;
    site.ctl(&["operator", "revoke", "ana", "--yes"]).ok();
}

#[test]
fn after_init_a_connected_device_of_a_released_fleet_may_read_images() {
    let (mut site, podman, layers, port) =
        (Site::made_by(OLD.fleetctl, &[]), Podman::serving(), Layers::new(), free_port());
    let config = site
        .joining(&format!("till-{}", podman.mark), &site.token(&[]))
        .replace("runtime_enabled = false", "");
    let device = agent(NEW, &format!("{config}[runtime]\nsocket = {:?}\n", podman.socket()));
    device.wait_ready();
    site.fleetctl = NEW.fleetctl;
    site.ctl(&["init", &site.key(""), "--host", "127.0.0.1"]).ok();
    let archive =
        layers.image("localhost/app", &[&layers.layer("mkdir www; printf sent > www/index.html")]);
    let container =
        format!("[containers.web]\nimage = 'localhost/app'\nports = ['127.0.0.1:{port}:80']");
    let file = site.dir.write("app.toml", manifest("app", &container));
    site.ctl(&["apply", "-f", &file, "--delivery", "fleet", "--images-from", &archive]).ok();
    wait_page(port, "sent");
}
