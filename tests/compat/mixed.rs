//! A device of one build, with the `fleetctl` and the hub of the other.

use crate::harness::*;
use crate::shop::Shop;
use crate::{Build, NEW, OLD};
use serde_json::Value;

fn work_together(tools: Build, device: Build) {
    let mut shop = Shop::open(tools, device);
    assert_has(&shop.ctl("ping ID"), "signed by admin");
    assert_has(&shop.ctl("logs ID shop/web"), &Shop::page("one"));
    assert_eq!(shop.ctl("exec ID shop/web -- cat /data/log"), "migrated\n");
    assert_has(&shop.ctl("top pods"), "queue");

    shop.deploy("two");
    assert_has(&shop.ctl("get events --deployment shop"), &shop.id);
    let service_port = wait_for("the service's listener on the hub", || {
        let (_, body) = http_get(shop.http, "/v1/service/shop")?;
        serde_json::from_str::<Value>(&body).ok()?[0]["Port"].as_u64()
    });
    wait_page(service_port.try_into().unwrap(), &Shop::page("two"));

    // The hub stays, so the second operator is of another build than it.
    for operator in [device, tools] {
        shop.site.fleetctl = operator.fleetctl;
        let (_forward, port) = shop.site.port_forward(&shop.id, "shop.www");
        wait_page(port, &Shop::page("two"));
    }

    shop.ctl("delete deployment shop --yes --wait");
    assert_eq!(shop.podman.running(".shop."), []);
}

#[test]
fn the_released_agent_refuses_a_delivered_image_and_after_an_undone_upgrade_starts_the_rest() {
    let (mut rig, layers, [plain, delivered]) =
        (Rig::start(), Layers::new(), [free_port(), free_port()]);
    let (id, config) = rig.config("a", "");
    let mut device = rig.adopt(id.clone(), Agent::start(&config));
    let sent = |page: &str| {
        let archive = layers.image(
            "localhost/app",
            &[&layers.layer(&format!("mkdir www; printf {page} > www/index.html"))],
        );
        let container = format!(
            "[containers.web]\nimage = 'localhost/app'\nports = ['127.0.0.1:{delivered}:80']"
        );
        rig.apply(
            &manifest("sent", &container),
            &["--delivery", "fleet", "--images-from", &archive],
        )
    };
    rig.deploy(&manifest("plain", &web(plain, "plain")));
    sent("one").ok();
    wait_page(delivered, "one");
    device.end(Signal::TERM);

    let released =
        || Process::spawn(&mut command(OLD.agent, &["--config", &device.dir.join("config.toml")]));
    let agent = released();
    rig.wait_reason(&device, "sent", "needs a newer version of this program (format 2)");
    assert_has(&sent("two").err, "is too old for `delivery = \"fleet\"`");
    let job = script("job", "true");
    for (word, section) in [
        ("[host]", "[host]\nrun = 'true'".into()),
        ("keep_logs", format!("keep_logs = true\n{job}")),
        ("schedule", format!("{job}schedule = '@daily'")),
        ("update_lock", format!("{job}update_lock = true")),
    ] {
        rig.apply(&manifest("new", &section), &["--wait"])
            .fails(1, &format!("is too old for `{word}`"));
    }
    // It would take the one for `logs`, and run the other's path.
    rig.ctl(&["logs", &id, "plain", "--previous"]).fails(1, "is too old for this");
    rig.ctl(&["cp", &format!("{id}/plain:/www"), &rig.dir.join("www")])
        .fails(1, "is too old for this");
    wait_page(delivered, "one");
    drop(agent);
    rig.nats.stop();
    rig.podman.run(&["stop", "--all", "--time", "0"]);
    let _agent = released();
    wait_page(plain, "plain");
}

/// With a heartbeat an hour, nothing but a message from the server can bring a change in time.
#[test]
fn a_change_by_either_fleetctl_reaches_either_agent_at_once_with_the_rights_of_either() {
    for founder in [OLD, NEW] {
        let (mut site, podman) = (Site::made_by(founder.fleetctl, &[]), Podman::serving());
        let ids = ["old", "new"].map(|name| format!("{name}-{}", podman.mark));
        let settings = format!(
            "[agent]\nheartbeat_interval = '1h'\nstate_dir = 'state'\n[runtime]\nsocket = {:?}",
            podman.socket()
        );
        let _agents = [(OLD, &ids[0]), (NEW, &ids[1])].map(|(build, id)| {
            let agent = site.add_with(id, &settings, &[], |_, launch| {
                let mut own = command(build.agent, &[]);
                own.args(launch.get_args());
                *launch = own;
            });
            site.wait_device(id, "its heartbeat", |_| true);
            agent
        });
        for (version, tools) in [NEW, NEW, OLD, OLD, NEW, NEW].into_iter().enumerate() {
            site.fleetctl = tools.fleetctl;
            let app = manifest("app", &script("app", &format!("sleep 999{version}")));
            let app = site.dir.write("app.toml", app.replace("probation = 1", "probation = 0"));
            assert_has(&site.ctl(&["apply", "--wait", "-f", &app]).ok(), "2 running");
        }
        assert!(codes(&site.wait_device(&ids[1], "its heartbeat", |_| true)).is_empty());
    }
}

#[test]
fn the_released_agent_works_with_the_new_tools() {
    work_together(NEW, OLD);
}

#[test]
fn the_new_agent_works_with_the_released_tools() {
    work_together(OLD, NEW);
}

#[test]
fn a_compose_file_that_the_released_tools_applied_keeps_its_containers_and_its_data() {
    let rig = Rig::start();
    let _device = rig.device("a", "allow = ['host-paths']");
    rig.dir.write("conf/app.ini", "sent\n");
    rig.dir.write("out/.gitkeep", "");
    let idle = format!("image: '{IMAGE}', command: sleep 9999, stop_grace_period: 0s");
    let file = |fleet: &str| {
        format!(
            "x-fleet: {{ probation: 1s, {fleet} }}\nservices:
  app: {{ {idle}, volumes: [./conf:/conf, ./out:/out, '{}:/host'] }}
  web: {{ {idle}, volumes: ['./out:/www:ro'] }}",
            rig.dir.join("conf")
        )
    };
    let apply = |tools: Build, text: String| {
        let args = [
            "apply",
            "-f",
            &rig.dir.write("compose.yaml", text),
            "--name",
            "shop",
            "-l",
            "*",
            "--wait",
        ];
        run(command(tools.fleetctl, &args).env("NATS_URL", rig.nats.url()))
    };
    apply(OLD, file("")).ok();
    rig.podman.exec(".app.", "echo data > /out/page");
    let before = rig.podman.running(".shop.");
    let again = apply(NEW, file(""));
    assert_has(&again.err, "folders: writable");
    assert_has(&again.ok(), "shop unchanged");
    assert_eq!(rig.podman.running(".shop."), before);

    apply(NEW, file("folders: writable")).ok();
    assert_eq!(rig.podman.exec(".web.", "cat /www/page"), "data\n");
    assert_eq!(rig.podman.exec(".app.", "touch /conf/own; cat /conf/app.ini"), "sent\n");

    // The way back to the released agent.
    apply(NEW, file("folders: read-only")).ok();
    assert_has(&apply(OLD, file("")).ok(), "shop unchanged");
    assert_eq!(rig.podman.exec(".app.", "cat /out/page"), "data\n");
}

#[test]
fn the_release_runs_an_owned_deployment_and_a_name_that_it_uses_anew_is_not_pruned() {
    let (rig, port) = (Rig::start(), free_port());
    let (_, config) = rig.config("a", "");
    let _device = crate::shop::agent(OLD, &config);
    let released =
        |args: &[&str]| run(command(OLD.fleetctl, args).env("NATS_URL", rig.nats.url())).ok();
    let sync = |file: &str| rig.apply(file, &["--owner", "git", "--prune", "--yes"]).ok();
    sync(&manifest("first", &web(port, "one")));
    wait_page(port, "one");
    sync(&manifest("second", &web(port, "two")));
    wait_page(port, "two");
    assert_has(&released(&["get", "deployments"]), "second");

    released(&["delete", "deployment", "second", "--yes"]);
    released(&["apply", "-f", &rig.dir.write("own.toml", manifest("second", &web(port, "mine")))]);
    assert!(!sync(&manifest("third", &script("a", "exec sleep 99"))).contains("pruned"));
    wait_page(port, "mine");
}
