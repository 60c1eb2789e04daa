//! Changes one deployment again and again, and remembers what the fleet has promised.

use crate::harness::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// The first never changes, and the last is also deleted now and then.
pub const DEPLOYMENTS: [&str; 4] = ["anchor", "steady", "networked", "visitor"];

/// A deployment's version, or none once it is deleted.
pub type Version = Option<u32>;

pub struct Operator {
    pub deployment: &'static str,
    home: String,
    dir: Dir,
    /// The last acknowledged change, and those tried since, any of which may have taken effect.
    possible: Vec<Version>,
    pub tried: u32,
    pub acknowledged: u32,
    pub violation: Option<String>,
}

impl Operator {
    pub fn start(site: &Site, deployment: &'static str, flags: &[&str]) -> Self {
        let (home, dir, possible) = (site.dir.join(""), Dir::new(), vec![Some(0)]);
        let operator =
            Self { deployment, home, dir, possible, tried: 0, acknowledged: 0, violation: None };
        operator.ctl(&[&["apply", "-f", &operator.manifest()], flags].concat()).ok();
        operator
    }

    fn ctl(&self, args: &[&str]) -> Outcome {
        run(command(FLEETCTL, args).env("FLEETCTL_HOME", &self.home))
    }

    fn manifest(&self) -> String {
        let network =
            if self.deployment == "networked" { "ports = ['80']" } else { "network = 'none'" };
        let serve = format!(
            "echo {} > /www/index.html; ln -sf /etc/resolv.conf /www; exec httpd -f -h /www",
            self.tried
        );
        let app = script("app", &serve);
        let more = format!("volumes = ['data:/data']\nlabels = {{ version = '{}' }}", self.tried);
        self.dir.write("app.toml", manifest(self.deployment, &format!("{app}{more}\n{network}")))
    }

    /// What the plan has, unless it can't be read now.
    pub fn planned(&mut self) -> Option<Version> {
        let name = self.deployment;
        let Outcome { code, out, err } = self.ctl(&["get", "deployment", name, "-o", "toml"]);
        let version = match code {
            Some(0) => {
                let manifest: toml::Value = toml::from_str(&out).unwrap();
                manifest["containers"]["app"]["labels"]["version"].as_str().unwrap().parse().ok()
            }
            _ if err.contains("no deployment") => None,
            _ => return None,
        };
        if !self.possible.contains(&version) {
            let lost = format!("{name} is {version:?}, not one of {:?}", self.possible);
            self.violation.get_or_insert(format!("an acknowledged apply was lost: {lost}"));
        }
        Some(version)
    }

    pub fn change(&mut self) {
        // The new version would hide the loss of the one before.
        let deletes = self.planned().flatten().is_some() && self.deployment == "visitor";
        if self.violation.is_some() {
            return;
        }
        self.tried += 1;
        let outcome = match deletes {
            true => self.ctl(&["delete", "deployment", self.deployment, "--yes"]),
            false => self.ctl(&["apply", "-f", &self.manifest()]),
        };
        if outcome.code == Some(0) {
            self.possible.clear();
            self.acknowledged += 1;
        } else {
            eprintln!("{} {}: {}", self.deployment, self.tried, outcome.err.trim());
        }
        self.possible.push((!deletes).then_some(self.tried));
    }
}

/// The operators race each other for as long as `work` takes, each resting up to `pause` in between.
pub fn while_changing<T>(
    operators: &mut [Operator],
    pause: Duration,
    work: impl FnOnce() -> T,
) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        for operator in operators {
            scope.spawn(move || {
                while !stopped.load(SeqCst) {
                    operator.change();
                    std::thread::sleep(pause.mul_f64(fastrand::f64()));
                }
            });
        }
        let _stop = Stop(stopped);
        work()
    })
}
