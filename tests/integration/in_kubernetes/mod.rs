//! The controller, as `render controller` installs it, between a real API server and real devices.

mod devices;
mod faults;
mod workloads;

use crate::harness::*;
use serde_json::{Value, json};

/// A signed fleet, and a cluster whose controller serves the namespace `shops`.
struct Shops {
    kube: Kube,
    site: Site,
    podman: Podman,
    /// Where the controller runs.
    home: &'static str,
}

impl Shops {
    fn start(home: &'static str) -> Self {
        let shops =
            Self { site: Site::start(), kube: Kube::start(), podman: Podman::serving(), home };
        shops.site.ctl(&["operator", "add", "k8s", "--out", &shops.site.dir.join("k8s")]).ok();
        shops.install();
        shops
    }

    fn install(&self) {
        [self.home, "shops"].iter().for_each(|name| self.kube.add_namespace(name));
        self.kube.add_definitions();
        let login = self.site.dir.join("k8s");
        let render = ["render", "controller", "-n", self.home, "--watch", "shops", "--dir", &login];
        self.kube.apply(&self.site.ctl(&render).ok());
    }

    fn controller(&self) -> Pod {
        self.kube.run_pod(self.home, "fleet-controller", &[])
    }

    fn device(&self, name: &str) -> (String, Agent) {
        self.site.runner(&self.podman, name, "", &["--label", "site=paris"])
    }

    #[track_caller]
    fn apply(&self, name: &str, spec: &Value) {
        let resource = json!({
            "apiVersion": "fleet-agent.internal/v1alpha1",
            "kind": "FleetDeployment",
            "metadata": { "name": name, "namespace": "shops" },
            "spec": spec,
        });
        self.kube.apply(&resource.to_string());
    }

    /// Waits for the current generation's condition `Ready` to have `reason`, and gives its message.
    #[track_caller]
    fn wait_reason(&self, name: &str, reason: &str) -> String {
        let found = self.kube.wait(&format!("-n shops fd {name}"), reason, |one| {
            one["status"]["observedGeneration"] == one["metadata"]["generation"]
                && one["status"]["conditions"][0]["reason"] == reason
        });
        found["status"]["conditions"][0]["message"].as_str().unwrap().into()
    }

    fn plan(&self) -> Value {
        serde_json::from_slice(&self.site.admin().get("plan").payload).unwrap()
    }

    /// Time for a mistake to show: the controller has read the plan several times.
    fn wait_renewals(&self, controller: &Pod, count: u8) {
        let before = controller.metric("kind=\"Lease\"");
        wait_until("its Lease", || {
            controller.metric("kind=\"Lease\"") >= before + f64::from(count)
        });
    }
}

/// For the devices in Paris: a container that runs `script`, and then serves `/www` on `port`.
fn serving(port: u16, script: &str) -> Value {
    let web = json!({
        "image": IMAGE,
        "stop_timeout": 0,
        "command": ["sh", "-ec", format!("{script}; exec httpd -f -h /www")],
        "ports": [format!("127.0.0.1:{port}:80")],
    });
    json!({
        "targetSelector": { "matchLabels": { "site": "paris" } },
        "manifest": { "probation": 1, "containers": { "web": web } },
    })
}

fn page(port: u16, text: &str) -> Value {
    serving(port, &format!("printf {text} > /www/index.html"))
}
