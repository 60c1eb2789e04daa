use super::*;
use serde_json::{Value, json};
use std::process::Command;

/// A real API server with RBAC, its etcd, and the controller that empties deleted namespaces. There is
/// no kubelet. `make test-kubernetes` fetches them.
pub struct Kube {
    pub dir: Dir,
    pub port: u16,
    store: String,
    servers: Vec<Process>,
    etcd: Process,
}

/// `fleetctl` as a rendered Deployment would run it.
pub struct Pod {
    pub process: Process,
    pub health: u16,
    _files: Dir,
}

fn tool(name: &str, args: &[&str]) -> Command {
    command(&format!("{}/target/tools/kubernetes/bin/{name}", env!("CARGO_MANIFEST_DIR")), args)
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

impl Kube {
    pub fn start() -> Self {
        let dir = Dir::new();
        let store = format!("http://127.0.0.1:{}", free_port());
        let flags = format!(
            "--data-dir etcd --unsafe-no-fsync --log-level error --listen-client-urls {store} \
             --advertise-client-urls {store} --listen-peer-urls http://127.0.0.1:{}",
            free_port()
        );
        let etcd = Process::spawn(tool("etcd", &words(&flags)).current_dir(dir.path()));
        let port = free_port();
        let token = format!("{:032x}", fastrand::u128(..));
        dir.write("tokens", format!("{token},admin,admin,system:masters\n"));
        run(&mut command("openssl", &["genrsa", "-out", &dir.join("accounts.key")])).ok();
        let mut kube = Self { dir, port, store, servers: Vec::new(), etcd };
        kube.kubeconfig("admin", &token);
        kube.resume();
        kube
    }

    /// Gives its path.
    pub fn kubeconfig(&self, name: &str, token: &str) -> String {
        let server = format!("https://127.0.0.1:{}", self.port);
        let cluster = json!({ "server": server, "certificate-authority": self.dir.join("certs/apiserver.crt") });
        let config = json!({
            "current-context": "a",
            "contexts": [{ "name": "a", "context": { "cluster": "a", "user": "a" } }],
            "clusters": [{ "name": "a", "cluster": cluster }],
            "users": [{ "name": "a", "user": { "token": token } }],
        });
        self.dir.write(name, config.to_string())
    }

    pub fn resume(&mut self) {
        let flags = format!(
            "--etcd-servers {} --bind-address 127.0.0.1 --secure-port {} --cert-dir certs \
             --advertise-address 192.0.2.1 --endpoint-reconciler-type none --token-auth-file tokens \
             --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer test \
             --service-account-key-file accounts.key --service-account-signing-key-file accounts.key",
            self.store, self.port
        );
        let spawn = |name, flags: &str| {
            Process::spawn(tool(name, &words(flags)).current_dir(self.dir.path()))
        };
        self.servers = vec![spawn("kube-apiserver", &flags)];
        wait_until("the API server", || {
            self.ctl("get namespace default").code == Some(0)
                && self.ctl("get --raw /readyz").code == Some(0)
        });
        let flags =
            "--kubeconfig admin --controllers namespace --leader-elect=false --secure-port 0";
        self.servers.push(spawn("kube-controller-manager", flags));
    }

    pub fn stop(&mut self) {
        self.servers.clear();
    }

    /// Restarts with nothing stored, as a cluster that was made anew.
    pub fn wipe(&mut self) {
        self.stop();
        run(&mut tool("etcdctl", &["--endpoints", &self.store, "del", "--prefix", "/registry"]))
            .ok();
        assert!(self.etcd.is_running());
        self.resume();
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut kubectl = tool("kubectl", args);
        kubectl.env("KUBECONFIG", self.dir.join("admin")).env("HOME", self.dir.path());
        kubectl
    }

    /// Runs kubectl as the administrator.
    #[track_caller]
    pub fn ctl(&self, line: &str) -> Outcome {
        run(&mut self.command(&words(line)))
    }

    #[track_caller]
    pub fn apply(&self, objects: &str) {
        self.ctl(&format!(
            "apply --warnings-as-errors -f {}",
            self.dir.write("objects.yaml", objects)
        ))
        .ok();
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.ctl(&format!("get {what} -o json")).json()
    }

    #[track_caller]
    pub fn wait(&self, what: &str, state: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{what}: {state}"), || {
            serde_json::from_str(&self.ctl(&format!("get {what} -o json")).out).ok().filter(&holds)
        })
    }

    /// Under the `restricted` Pod Security level.
    pub fn add_namespace(&self, name: &str) {
        let labels = ["enforce", "warn"]
            .map(|mode| (format!("pod-security.kubernetes.io/{mode}"), "restricted"));
        let metadata = json!({ "name": name, "labels": Value::from_iter(labels) });
        self.apply(
            &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }).to_string(),
        );
    }

    pub fn add_definitions(&self) {
        self.apply(&run(&mut command(FLEETCTL, &["render", "crds"])).ok());
        self.ctl("wait --for condition=Established crd --all").ok();
    }

    /// Stands in for the kubelet: runs a Deployment's arguments, with its Secret and its account's
    /// token where a Pod has them. `ports` replaces some of its own.
    pub fn run_pod(&self, namespace: &str, name: &str, ports: &[(u16, u16)]) -> Pod {
        let script = r#"mount --bind "$0" /run; mount -t tmpfs none /var/lib; mkdir /var/lib/fleet-hub; exec "$@""#;
        let launch = |run: &str, _: &str| {
            command("unshare", &["--mount", "sh", "-ec", script, run, FLEETCTL])
        };
        self.run_pod_by(launch, namespace, name, ports)
    }

    /// `launch` gets the folder that is to be `/run`, and the image.
    pub fn run_pod_by(
        &self,
        launch: impl FnOnce(&str, &str) -> Command,
        namespace: &str,
        name: &str,
        ports: &[(u16, u16)],
    ) -> Pod {
        let files = Dir::new();
        let deployment = self.get(&format!("-n {namespace} deployment {name}"));
        let pod = &deployment["spec"]["template"]["spec"];
        for (key, value) in
            self.get(&format!("-n {namespace} secret {name}"))["data"].as_object().unwrap()
        {
            let content = data_encoding::BASE64.decode(value.as_str().unwrap().as_bytes()).unwrap();
            files.write(&format!("secrets/fleet-agent/{key}"), content);
        }
        if let Some(account) = pod["serviceAccountName"].as_str() {
            let token = self.ctl(&format!("-n {namespace} create token {account}")).ok();
            let ca = self.dir.read("certs/apiserver.crt");
            for (file, content) in
                [("token", token.trim()), ("ca.crt", &ca), ("namespace", namespace)]
            {
                files.write(&format!("secrets/kubernetes.io/serviceaccount/{file}"), content);
            }
        }
        let health = free_port();
        let args = pod["containers"][0]["args"].as_array().unwrap().iter().map(|arg| {
            let arg = arg.as_str().unwrap();
            let moved = ports
                .iter()
                .copied()
                .chain([(7777, health)])
                .find(|(old, _)| arg.ends_with(&format!(":{old}")));
            moved.map_or(arg.into(), |(_, new)| format!("127.0.0.1:{new}"))
        });
        let mut launch = launch(&files.join(""), pod["containers"][0]["image"].as_str().unwrap());
        launch.args(args).env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        launch.env("KUBERNETES_SERVICE_PORT", self.port.to_string());
        Pod { process: Process::spawn(&mut launch), health, _files: files }
    }
}

impl Pod {
    /// The sum of the series whose line has `part`.
    pub fn metric(&self, part: &str) -> f64 {
        let (_, page) = wait_for("the metrics", || http_get(self.health, "/metrics"));
        let lines = page.lines().filter(|line| line.contains(part) && !line.starts_with('#'));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Its writes to the API server, but for its Lease.
    pub fn writes(&self) -> f64 {
        ["Device", "FleetDeployment", "Event"]
            .iter()
            .map(|kind| self.metric(&format!("kind=\"{kind}\"")))
            .sum()
    }
}
