//! Changes the plan again and again, and remembers what the fleet has promised.

use crate::harness::*;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The first never changes, and the last is also deleted now and then.
pub const DEPLOYMENTS: [&str; 4] = ["anchor", "steady", "networked", "visitor"];

/// A deployment's version, or none once it is deleted.
pub type Version = Option<u32>;

pub struct Operator {
    home: String,
    dir: Dir,
    /// The last acknowledged change, and those tried since, any of which may have taken effect.
    possible: BTreeMap<&'static str, Vec<Version>>,
    latest: u32,
    lost: Option<String>,
    pub acknowledged: usize,
    pub refused: usize,
}

impl Operator {
    pub fn start(site: &Site) -> Self {
        let (possible, latest, lost, acknowledged, refused) = Default::default();
        let (home, dir) = (site.dir.join(""), Dir::new());
        let mut operator = Self { home, dir, possible, latest, lost, acknowledged, refused };
        for name in DEPLOYMENTS {
            operator.manifest(name);
            operator.possible.insert(name, vec![Some(0)]);
        }
        operator.ctl(&["apply", "--wait", "-f", &operator.dir.join("")]).ok();
        operator
    }

    fn ctl(&self, args: &[&str]) -> Outcome {
        run(command(FLEETCTL, args).env("FLEETCTL_HOME", &self.home))
    }

    fn manifest(&self, name: &str) -> String {
        let network = if name == "networked" { "" } else { "network = 'none'" };
        let app = script("app", "exec sleep 99999");
        let more = format!("volumes = ['data:/data']\nlabels = {{ version = '{}' }}", self.latest);
        self.dir.write(&format!("{name}.toml"), manifest(name, &format!("{app}{more}\n{network}")))
    }

    /// What the plan has, unless it can't be read now.
    pub fn planned(&mut self, name: &'static str) -> Option<Version> {
        let Outcome { code, out, err } = self.ctl(&["get", "deployment", name, "-o", "toml"]);
        let version = match code {
            Some(0) => {
                let manifest: toml::Value = toml::from_str(&out).unwrap();
                manifest["containers"]["app"]["labels"]["version"].as_str().unwrap().parse().ok()
            }
            _ if err.contains("no deployment") => None,
            _ => return None,
        };
        let possible = &self.possible[name];
        if !possible.contains(&version) {
            let lost =
                format!("an acknowledged apply was lost: {name} is {version:?}, not {possible:?}");
            self.lost.get_or_insert(lost);
        }
        Some(version)
    }

    pub fn check_nothing_lost(&self) -> Result<(), String> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    pub fn change(&mut self, name: &'static str) {
        // The new version would hide the loss of the one before.
        let deletes = self.planned(name).flatten().is_some() && name == "visitor";
        self.latest += 1;
        let outcome = match deletes {
            true => self.ctl(&["delete", "deployment", name, "--yes"]),
            false => self.ctl(&["apply", "-f", &self.manifest(name)]),
        };
        let possible = self.possible.get_mut(name).unwrap();
        if outcome.code == Some(0) {
            possible.clear();
            self.acknowledged += 1;
        } else {
            self.refused += 1;
        }
        possible.push((!deletes).then_some(self.latest));
    }

    pub fn while_applying<T>(&mut self, work: impl FnOnce() -> T) -> T {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let stopped = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for name in DEPLOYMENTS[1..].iter().cycle().take_while(|_| !stopped.load(SeqCst)) {
                    self.change(name);
                    std::thread::sleep(seconds(1.0));
                }
            });
            let _stop = Stop(&stopped);
            work()
        })
    }
}
