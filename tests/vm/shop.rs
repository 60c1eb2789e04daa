//! A fleet, a registry and one machine, set up as docs/install.md says, with a web server to update.

use crate::harness::*;
use crate::machine::{GUEST, Machine, SERVER};
use crate::{TARGET, setting};

/// The web server. It tells the registry's log when it stops and when it is up, and serves its
/// version only if its image's files are whole.
const SERVE: &str = r#"#!/bin/sh
tell() { timeout 2 wget -qO- "http://$REGISTRY/$1-$(cat /version)." 2>/dev/null; }
[ -z "$DIES" ] || { tell dying; exit 1; }
trap 'tell stopping; exit' TERM
[ -e /data/sum ] || { head -c 300000 /dev/urandom > /data/file; sync /data/file; sha256sum /data/file > /data/new; sync /data/new; mv /data/new /data/sum; sync /data; }
mkdir -p /tmp/www
sha256sum -cs /sums && sha256sum -cs /data/sum && echo "$(cat /version) $(cut -c 1-16 /data/sum)" > /tmp/www/index.html
httpd -h /tmp/www
tell up
sleep 999999 &
wait
"#;

pub struct Shop {
    pub machine: Machine,
    pub site: Site,
    pub registry: Registry,
    pub package: String,
    builder: Podman,
    /// Of the image that was built last.
    pub version: u32,
    /// A digest of what the volume has.
    volume: String,
}

impl Shop {
    /// `PACKAGE` names another package than this version's.
    pub fn run(work: impl FnOnce(&mut Self) + Send) {
        Namespace::new().enter(|| {
            let mut machine = Machine::new();
            machine.serve_dhcp(true);
            machine.boot("");
            let own = format!(
                "{TARGET}/dist-vm/fleet-agent_{}_{}.deb",
                env!("CARGO_PKG_VERSION"),
                machine.arch
            );
            let mut shop = Self {
                machine,
                site: Site::at(SERVER),
                registry: Registry::open_to_all(),
                package: setting("PACKAGE", &own),
                builder: Podman::new(),
                version: 0,
                volume: String::new(),
            };
            shop.install();
            work(&mut shop);
        });
    }

    fn install(&mut self) {
        self.machine.wait_ssh();
        self.machine.sh(&format!(
            "printf '[[registry]]\\nlocation = \"{}\"\\ninsecure = true\\n' > /etc/containers/registries.conf.d/test.conf; sync",
            self.registry_address()
        ));
        let mut install =
            self.site.ctl_command(&["install", &format!("pi@{GUEST}"), "--device-id", "till-07"]);
        install.args([
            "--label",
            "site=paris",
            "--allow",
            "upgrade,devices,host-network,host-paths,exec,host,reboot",
            "--timeout",
            "5m",
        ]);
        install.args(["--package", &self.package]).args(self.machine.ssh_options());
        assert_has(&self.machine.finish(Process::spawn(&mut install)).ok(), "online");

        let first = self.release("");
        self.deploy(&first);
        self.volume = self.page().trim().strip_prefix("1 ").expect("the first page").into();
    }

    fn registry_address(&self) -> String {
        format!("{SERVER}:{}", self.registry.port)
    }

    /// Pushes the next version, and gives its manifest. It has busybox and two layers of its own, whose
    /// files are in part the same in every version.
    pub fn release(&mut self, more: &str) -> String {
        self.version += 1;
        let (version, registry, build) = (self.version, self.registry_address(), Dir::new());
        build.write("top/serve", SERVE);
        build.write("top/version", version.to_string());
        build.write(
            "Containerfile",
            "FROM scratch\nCOPY base /\nCOPY files /files\nCOPY top /\nCMD [\"/serve\"]\n",
        );
        sh(&format!(
            "cd {}; mkdir -p base/bin base/etc base/tmp files; cp {} base/bin; chmod +x top/serve
            for applet in $(busybox --list); do [ $applet = busybox ] || ln -s busybox base/bin/$applet; done
            for number in $(seq 20); do
                (head -c 60000 /dev/zero | openssl enc -aes-128-ctr -iv 0 -K $number; head -c 40000 /dev/urandom) > files/$number
            done
            sha256sum files/* > top/sums",
            build.join(""),
            self.machine.made("busybox"),
        ));
        let image = format!("{registry}/shop:{version}");
        self.builder.run(&[
            "build",
            "--layers",
            "--timestamp=0",
            "--arch",
            &self.machine.arch,
            "-t",
            &image,
            &build.join(""),
        ]);
        self.builder.run(&["push", "--tls-verify=false", &image]);
        format!(
            "name = 'web'\nselector = 'site=paris'\nprobation = 2\n[containers.web]\nimage = '{image}'\nports = ['8080:80']\n\
            volumes = ['data:/data']\nhealth = {{ tcp = 80, start_period = '2m' }}\nenv.REGISTRY = '{registry}'\n{more}\n"
        )
    }

    pub fn apply(&self, manifest: &str, flags: &[&str]) -> Process {
        let mut apply =
            self.site.ctl_command(&["apply", "--insecure-registry", &self.registry_address()]);
        Process::spawn(apply.args(["-f", &self.site.dir.write("web.toml", manifest)]).args(flags))
    }

    #[track_caller]
    pub fn deploy(&self, manifest: &str) {
        self.machine.finish(self.apply(manifest, &["--wait"])).ok();
    }

    pub fn page(&self) -> String {
        self.machine.get(8080, "")
    }

    /// Waits for one of these versions to answer, with its image and its volume whole.
    #[track_caller]
    pub fn wait_page(&self, versions: &[u32]) {
        let pages: Vec<_> =
            versions.iter().map(|version| format!("{version} {}\n", self.volume)).collect();
        self.machine.wait(&format!("one of the pages {pages:?}"), || pages.contains(&self.page()));
    }

    #[track_caller]
    pub fn wait_device(&self, what: &str, holds: impl Fn(&serde_json::Value) -> bool) {
        self.machine.wait_every(1.0, what, || {
            holds(&self.site.ctl(&["get", "devices", "-o", "json"]).json()[0])
        });
    }

    /// Offline, the machine has its LAN, but neither NATS nor the registry.
    pub fn set_online(&self, is_online: bool) {
        sh(match is_online {
            true => "iptables -F INPUT",
            false => "iptables -A INPUT -i tap0 -p tcp --syn -j REJECT --reject-with tcp-reset",
        });
    }
}
