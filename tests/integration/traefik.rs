//! An unmodified Traefik in front of real containers.

use crate::harness::*;
use std::collections::BTreeSet;

const TOKEN: &str = "0123456789abcdef";

struct Traefik {
    port: u16,
    _process: Process,
}

impl Traefik {
    /// `settings` are those of the Nomad provider.
    fn start(hub: u16, settings: &[&str]) -> Self {
        let (port, program) =
            (free_port(), concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/traefik/bin/traefik"));
        let own =
            [format!("endpoint.address=http://127.0.0.1:{hub}"), format!("endpoint.token={TOKEN}")];
        let settings = own
            .iter()
            .map(String::as_str)
            .chain(settings.iter().copied())
            .map(|setting| format!("--providers.nomad.{setting}"));
        let mut traefik = command(
            program,
            &[
                "--global.checkNewVersion=false",
                "--global.sendAnonymousUsage=false",
                "--providers.providersThrottleDuration=100ms",
            ],
        );
        Self {
            port,
            _process: Process::spawn(
                traefik.arg(format!("--entryPoints.web.address=127.0.0.1:{port}")).args(settings),
            ),
        }
    }

    fn polling(hub: u16, settings: &[&str]) -> Self {
        Self::start(hub, &[&["refreshInterval=300ms"], settings].concat())
    }

    /// The pages, or else the statuses, that enough requests to reach every instance get.
    fn answers(&self, host: &str) -> BTreeSet<String> {
        let ask = |_| match get_with(self.port, "/", &[("Host", host)]) {
            Some((200, page)) => page,
            other => other.map_or("nothing".into(), |(status, _)| status.to_string()),
        };
        (0..8).map(ask).collect()
    }

    #[track_caller]
    fn wait(&self, host: &str, expected: &[&str]) {
        wait_until(&format!("{expected:?} at {host}"), || {
            self.answers(host).iter().eq(BTreeSet::from_iter(expected).into_iter().copied())
        });
    }
}

/// Two devices whose label `name` is `a` and `b`, and a hub with a token.
struct Fleet {
    agents: Vec<(String, Agent)>,
    site: Site,
    podman: Podman,
    http: u16,
    dir: Dir,
}

impl Fleet {
    fn start() -> Self {
        let (http, dir, podman) = (free_port(), Dir::new(), Podman::serving());
        let site = Site::serving(&[
            "--http",
            &http.to_string(),
            "--http-token-file",
            &dir.write("token", format!("{TOKEN}\r\n")),
        ]);
        let settings = format!(
            "[runtime]\nsocket = {:?}\n[agent]\nheartbeat_interval = 1\nstate_dir = 'state'\nadvertise_address = '127.0.0.1'\n",
            podman.socket()
        );
        let agents = ["a", "b"].map(|name| {
            let id = format!("{name}-{}", podman.mark);
            let agent = site.add(
                &id,
                &settings,
                &["--label", &format!("name={name}"), "--allow", "tunnel-services"],
            );
            site.wait_device(&id, "online", |device| device["status"] == "online");
            (id, agent)
        });
        Self { agents: agents.into(), site, podman, http, dir }
    }

    #[track_caller]
    fn apply(&self, file: &str, content: &str, flags: &[&str]) -> Outcome {
        self.site.ctl(&[&["apply", "--wait", "-f", &self.dir.write(file, content)], flags].concat())
    }
}

/// A container that serves the device's name after `page`, and is healthy while that page is there.
fn serving(name: &str, page: &str, more: &str) -> String {
    let health = "health = { http = '/index.html', port = 80, interval = '200ms', retries = 2 }";
    manifest(
        name,
        &format!(
            "{}{health}\n{more}",
            script(
                "web",
                &format!(
                    "[ -e /ill ] || printf {page}${{label.name}} > /www/index.html; exec httpd -f -h /www"
                )
            )
        ),
    )
}

const SHOP: &str = "ports = ['127.0.0.1::80']\n[services.shop]\ntags = ['traefik.http.routers.shop.rule=Host(`shop.example`)']";

#[test]
fn requests_reach_both_devices_one_through_the_tunnel_and_none_that_is_drained_unhealthy_or_dead() {
    let mut fleet = Fleet::start();
    let both = [Traefik::polling(fleet.http, &[]), Traefik::start(fleet.http, &["watch=true"])];
    let wait =
        |expected: &[&str]| both.iter().for_each(|traefik| traefik.wait("shop.example", expected));
    wait(&["404"]);
    let hidden = SHOP.replace("ports = ['127.0.0.1::80']", "") + "\nport = 80\nvia = 'tunnel'";
    fleet.apply("near.toml", &serving("near", "", SHOP), &["-l", "name=a"]).ok();
    fleet.apply("far.toml", &serving("far", "", &hidden), &["-l", "name=b"]).ok();
    wait(&["a", "b"]);
    assert!(fleet.podman.containers(".far.")[0]["Ports"].is_null());

    let [a, b] = [0, 1].map(|index| fleet.agents[index].0.clone());
    fleet.site.ctl(&["drain", &b]).ok();
    wait(&["a"]);
    fleet.site.ctl(&["uncordon", &b]).ok();
    wait(&["a", "b"]);

    // The container still answers, with an error that must reach nobody.
    fleet.podman.exec(&a, "touch /ill; rm /www/index.html");
    wait(&["b"]);
    fleet.site.ctl(&["delete", "pod", &a, "near"]).ok();
    wait(&["a", "b"]);

    // Its container runs on, and would answer.
    fleet.agents[0].1.end(Signal::KILL);
    wait(&["b"]);
    fleet.site.stop(Signal::TERM);
    fleet.site.start_hub();
    both[0].wait("shop.example", &["b"]);
}

#[test]
fn constraints_exposure_the_default_rule_and_scale_to_zero_work_as_with_nomad() {
    let fleet = Fleet::start();
    let services = "ports = ['127.0.0.1::80']\n[services.plain]\n[services.chosen]\ntags = ['traefik.enable=true', 'edge.enable=false', 'zone=eu']\n\
        [services.own]\ntags = ['edge.http.routers.own.rule=Host(`own.example`)', 'traefik.enable=false']";
    fleet.apply("shop.toml", &serving("shop", "", services), &[]).ok();
    let settings: [&[&str]; 5] = [
        &[],
        &["exposedByDefault=false"],
        &["constraints=!Tag(`zone=eu`)"],
        &["prefix=edge", "namespaces=default"],
        &["allowEmptyServices=true", "watch=true"],
    ];
    let all = settings.map(|settings| Traefik::polling(fleet.http, settings));
    let expected = [
        [true, true, false],
        [false, true, false],
        [true, false, false],
        [true, false, true],
        [true, true, false],
    ];
    for (traefik, expected) in all.iter().zip(expected) {
        let hosts = || ["plain", "chosen", "own.example"].into_iter().zip(expected);
        hosts()
            .filter(|(_, is_routed)| *is_routed)
            .for_each(|(host, _)| traefik.wait(host, &["a", "b"]));
        hosts().filter(|(_, is_routed)| !is_routed).for_each(|(host, _)| {
            assert_eq!(traefik.answers(host), ["404".into()].into(), "{host}")
        });
    }
    fleet.site.ctl(&["scale", "shop", "--replicas", "0"]).ok();
    all[4].wait("plain", &["503"]);
    all[0].wait("plain", &["404"]);
    fleet.site.ctl(&["scale", "shop", "--replicas", "1"]).ok();
    all[4].wait("plain", &["a", "b"]);
    fleet.site.ctl(&["delete", "deployment", "shop", "--yes"]).ok();
    all[4].wait("plain", &["404"]);
}

#[test]
fn a_canary_gets_its_own_route_and_joins_the_others_with_the_last_wave() {
    let fleet = Fleet::start();
    let traefik = Traefik::polling(fleet.http, &[]);
    fleet.apply("shop.toml", &serving("shop", "old-", SHOP), &[]).ok();
    fleet
        .apply("shop.toml", &serving("shop", "new-", &format!("{SHOP}\ncanary = true")), &[])
        .fails(1, "name another than shop in canary_tags");
    let next = serving(
        "shop",
        "new-",
        &format!("{SHOP}\ncanary_tags = ['traefik.http.routers.next.rule=Host(`next.example`)']"),
    );
    fleet
        .apply("shop.toml", &next, &["--waves", "name=a", "--timeout", "0s"])
        .fails(1, "waits in wave 1/2");
    traefik.wait("next.example", &["new-a"]);
    traefik.wait("shop.example", &["old-b"]);
    assert_has(
        &get_with(fleet.http, "/v1/service/shop", &[("X-Nomad-Token", TOKEN)]).unwrap().1,
        "traefik.nomad.canary=true",
    );
    fleet.site.ctl(&["rollout", "resume", "shop"]).ok();
    traefik.wait("shop.example", &["new-a", "new-b"]);
    traefik.wait("next.example", &["404"]);

    // While the two versions' rules differ, the route stays up.
    let moved = serving("shop", "last-", &SHOP.replace("shop.example", "moved.example"));
    fleet
        .apply("shop.toml", &moved, &["--waves", "name=a", "--timeout", "0s"])
        .fails(1, "waits in wave 1/2");
    traefik.wait("shop.example", &["last-a", "new-b"]);
    fleet.site.ctl(&["rollout", "resume", "shop"]).ok();
    traefik.wait("moved.example", &["last-a", "last-b"]);
}

#[test]
fn a_compose_file_written_for_traefik_under_docker_works_unchanged() {
    let fleet = Fleet::start();
    let compose = format!(
        "name: blog\nx-fleet: {{ selector: '*', probation: 1s }}\nservices:\n  web:\n    image: {IMAGE}\n    stop_grace_period: 0s\n    labels:
      - traefik.enable=true
      - traefik.docker.network=proxy
      - traefik.http.routers.blog.rule=Host(`blog.example`)
      - traefik.http.routers.blog.service=mine
      - traefik.http.services.mine.loadbalancer.server.port=80\n"
    );
    let personal = compose.replace("blog.example", "${device.id}.example");
    fleet.apply("compose.yaml", &personal, &[]).fails(1, "can't hold a placeholder");
    let outcome = fleet.apply("compose.yaml", &compose, &[]);
    assert_has(&outcome.err, "port 80 of web is published on a port that each device picks");
    outcome.ok();
    Traefik::polling(fleet.http, &["exposedByDefault=false"]).wait("blog.example", &["base"]);
    let manifest = fleet.site.ctl(&["get", "deployment", "blog", "-o", "toml"]).ok();
    assert_has(&manifest, "[services.web-blog]");
    assert_has(&fleet.apply("again.toml", &manifest, &[]).ok(), "blog unchanged:");
}
