use super::*;
use serde_json::Value;
use std::process::Command;

/// busybox, with a `/www` to serve.
pub const IMAGE: &str = "localhost/busybox:1";

/// One folder for all, so that no two podmans give out the same subnet.
const NETWORKS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/networks");

/// Is there only where a test has a `/run/containers` of its own.
const PRIVATE_MARK: &str = "/run/containers/private";

/// A podman with storage of its own, emptied when dropped. `PODMAN` names another build than the
/// one on `PATH`.
pub struct Podman {
    pub dir: Dir,
    /// Ends the ids of the devices that use it, since all podmans share the host's networks.
    pub mark: String,
    service: Option<Process>,
}

/// Gives this thread, and all that it starts, an empty `/run/containers` and empty `folders`.
fn hide(folders: &[&str]) {
    #[expect(deprecated, reason = "it is unsound only for descriptors, which stay shared")]
    rustix::thread::unshare(rustix::thread::UnshareFlags::NEWNS).unwrap();
    let script = r#"mount --make-rslave /
        for folder in /run/containers "$@"; do mkdir -p "$folder"; mount -t tmpfs none "$folder"; done
        touch "$0""#;
    run(command("sh", &["-ec", script, PRIVATE_MARK]).args(folders)).ok();
}

impl Podman {
    pub fn new() -> Self {
        // aardvark-dns before 1.11 closes its sockets for a moment whenever a container starts or
        // stops. If tests shared one, they would fail each other's lookups.
        if !Path::new(PRIVATE_MARK).exists() {
            hide(&[]);
        }
        let dir = Dir::new();
        let settings = include_str!("../../../scripts/containers.conf");
        let helpers = std::env::var("PODMAN_HELPERS")
            .map(|folder| format!("helper_binaries_dir = [{folder:?}]"));
        let settings = settings.replace(
            "[engine]",
            &format!("[engine]\nlock_type = \"file\"\n{}", helpers.unwrap_or_default()),
        );
        // CONTAINERS_CONF takes the place of the system's file, whose defaults devices have.
        let system = std::fs::read_to_string("/usr/share/containers/containers.conf").unwrap();
        let system: toml::Table = toml::from_str(&system).unwrap();
        let settings = settings.replace(
            "[containers]\n",
            &format!("[containers]\n{}", system["containers"].as_table().unwrap()),
        );
        let pools = "default_subnet_pools = [{ base = \"10.199.0.0/16\", size = 27 }]";
        dir.write(
            "containers.conf",
            format!("{settings}network_config_dir = {NETWORKS:?}\n{pools}\n"),
        );
        Self { dir, mark: format!("{:06x}", fastrand::u32(..1 << 24)), service: None }
    }

    /// Makes those that this thread starts in a [`Namespace`] another host's. All podmans that see
    /// one `/run/containers` use one DNS server, which can't answer across namespaces.
    pub fn leave_host() {
        hide(&[NETWORKS]);
    }

    /// With its API up, and [`IMAGE`].
    pub fn serving() -> Self {
        let mut podman = Self::new();
        podman.import(IMAGE, "base", &[]);
        podman.serve();
        podman
    }

    pub fn socket(&self) -> String {
        self.dir.join("podman.sock")
    }

    pub fn serve(&mut self) {
        let address = format!("unix://{}", self.socket());
        self.service =
            Some(Process::spawn(&mut self.command(&["system", "service", "-t", "0", &address])));
        wait_until("podman's socket", || {
            std::os::unix::net::UnixStream::connect(self.socket()).is_ok()
        });
    }

    /// Another socket for the service, on which requests of this method and part of a path are late.
    pub fn delaying(&self, method: &'static str, part: &'static str, delay: Duration) -> String {
        use std::io::{Read, Write, copy};
        use std::net::Shutdown;
        use std::os::unix::net::{UnixListener, UnixStream};
        let (real, own) = (self.socket(), self.dir.join("slow.sock"));
        let listener = UnixListener::bind(&own).unwrap();
        let relay = move |client: &UnixStream, mut service: &UnixStream| {
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    let _ = copy(&mut { service }, &mut { client });
                    client.shutdown(Shutdown::Both)
                });
                let mut buffer = [0; 8192];
                while let Ok(length @ 1..) = { client }.read(&mut buffer) {
                    let request = String::from_utf8_lossy(&buffer[..length]);
                    if request.starts_with(method) && request.contains(part) {
                        std::thread::sleep(delay);
                    }
                    let _ = service.write_all(&buffer[..length]);
                }
                service.shutdown(Shutdown::Both)
            })
        };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(service) = UnixStream::connect(&real) else { break };
                std::thread::spawn(move || relay(&client, &service));
            }
        });
        own
    }

    /// The containers live on.
    pub fn kill_service(&mut self) {
        self.service = None;
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn service_pid(&self) -> u32 {
        self.service.as_ref().unwrap().pid()
    }

    pub fn signal_service(&self, signal: Signal) {
        self.service.as_ref().unwrap().signal(signal);
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let [root, run, tmp] = ["root", "run", "tmp"].map(|name| self.dir.join(name));
        let program = std::env::var("PODMAN").unwrap_or("podman".into());
        let mut command =
            command(&program, &["--root", &root, "--runroot", &run, "--tmpdir", &tmp]);
        // conmon leaves a file named `oom` wherever podman was started.
        command.current_dir(self.dir.path());
        command.args(args).env("CONTAINERS_CONF", self.dir.join("containers.conf"));
        command
    }

    /// A folder for `PATH`, in which `podman` is this one.
    pub fn as_program(&self) -> String {
        let wrapped = self.command(&[]);
        let words = std::iter::once(wrapped.get_program()).chain(wrapped.get_args());
        let words = Vec::from_iter(words.map(|word| word.to_str().unwrap())).join(" ");
        let (path, settings) = (std::env::var("PATH").unwrap(), self.dir.join("containers.conf"));
        let script =
            format!("#!/bin/sh\nPATH={path} CONTAINERS_CONF={settings} exec {words} \"$@\"");
        sh(&format!("chmod +x {}", self.dir.write("bin/podman", script)));
        self.dir.join("bin")
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        run(&mut self.command(args)).ok()
    }

    /// Makes an image of busybox that serves `page` on port 80 unless told otherwise.
    pub fn import(&self, name: &str, page: &str, changes: &[&str]) {
        let build = Dir::new();
        build.write("root/www/index.html", page);
        let script = "mkdir root/bin root/etc; echo hello > root/etc/motd; mkdir -m 1777 root/tmp; cp /bin/busybox root/bin
            for applet in $(/bin/busybox --list); do [ $applet = busybox ] || echo $applet; done |
                perl -lne 'symlink q(busybox), qq(root/bin/$_)'
            tar -C root -cf image.tar .";
        run(command("sh", &["-ec", script]).current_dir(build.path())).ok();
        let mut import =
            self.command(&["import", "--change", r#"CMD ["httpd", "-f", "-h", "/www"]"#]);
        import.args(changes.iter().flat_map(|change| ["--change", change]));
        run(import.args([&build.join("image.tar"), name])).ok();
    }

    pub fn has_image(&self, name: &str) -> bool {
        run(&mut self.command(&["image", "exists", name])).code == Some(0)
    }

    /// The containers whose names hold `part`, in order of name.
    pub fn containers(&self, part: &str) -> Vec<Value> {
        // Listing fails now and then while a container is being removed.
        let listed = wait_for("podman ps", || {
            serde_json::from_str::<Vec<Value>>(
                &run(&mut self.command(&["ps", "-a", "--format", "json"])).out,
            )
            .ok()
        });
        let name = |one: &Value| one["Names"][0].as_str().unwrap().to_owned();
        let mut found: Vec<Value> =
            listed.into_iter().filter(|one| name(one).contains(part)).collect();
        found.sort_by_key(name);
        found
    }

    /// The id and process of each such container that runs. Any restart changes this.
    pub fn running(&self, part: &str) -> Vec<(String, u64)> {
        let up = self.containers(part).into_iter().filter(|one| one["State"] == "running");
        up.map(|one| (one["Id"].as_str().unwrap().to_owned(), one["Pid"].as_u64().unwrap()))
            .collect()
    }

    /// Runs a script in the first such container.
    #[track_caller]
    pub fn exec(&self, part: &str, script: &str) -> String {
        self.run(&["exec", &self.running(part)[0].0, "sh", "-ec", script])
    }

    pub fn networks(&self) -> Vec<String> {
        let listed =
            self.command(&["network", "ls", "--format", "{{.Name}}"]).output().unwrap().stdout;
        String::from_utf8_lossy(&listed)
            .lines()
            .filter(|name| name.contains(&self.mark))
            .map(Into::into)
            .collect()
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        self.kill_service();
        let _ = self.command(&["rm", "--all", "--force", "--time", "0"]).output();
        let _ = self.command(&["network", "rm", "--force"]).args(self.networks()).output();
        // A killed start leaves its name behind, and the DNS server ends only once it has none.
        let script = r#"cd /run/containers/networks/aardvark-dns && rm ./*"$0"* && pkill -HUP -F aardvark.pid aardvark-dns"#;
        let _ = command("sh", &["-c", script, &self.mark]).output();
        let _ = command("umount", &["-R", &self.dir.join("root/overlay")]).output();
        let _ = command("umount", &["-R", &self.dir.join("root")]).output();
    }
}
