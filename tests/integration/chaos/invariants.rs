//! What must hold whatever happened.

use super::operator::{DEPLOYMENTS, Operator, Version};
use super::world::{Board, World};
use crate::harness::*;
use serde_json::Value;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

fn require(holds: bool, violation: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(violation()) }
}

impl World {
    /// Waits for everything to converge, and gives the first violation.
    pub fn settle(&self, operators: &mut [Operator], patience: Duration) -> Result<(), String> {
        let started = Instant::now();
        loop {
            let converged = self.check_converged(operators);
            operators.iter().find_map(|one| one.violation.clone()).map_or(Ok(()), Err)?;
            if converged.is_ok() || started.elapsed() > patience {
                self.devices.iter().try_for_each(Board::check_nothing_lost)?;
                return converged.map_err(|cause| format!("the fleet did not converge: {cause}"));
            }
            std::thread::sleep(seconds(1.0));
        }
    }

    fn check_converged(&self, operators: &mut [Operator]) -> Result<(), String> {
        let planned = operators.iter_mut().map(|one| Some((one.deployment, one.planned()?)));
        let planned: Vec<_> = planned.collect::<Option<_>>().ok_or("no plan can be read")?;
        let listed = self.site.ctl(&["get", "devices", "-o", "json"]);
        let listed: Vec<Value> = serde_json::from_str(&listed.out).map_err(|_| listed.err)?;
        self.devices.iter().try_for_each(|device| {
            let id = &device.id;
            let info = listed
                .iter()
                .find(|info| info["device_id"] == **id)
                .ok_or("a device is unlisted")?;
            let mut workloads = info["workloads"].as_array().into_iter().flatten();
            let is_well = info["status"] == "online"
                && codes(info).is_empty()
                && workloads.all(|workload| workload["state"] == "running");
            require(is_well, || format!("{id} reports {info}"))?;
            device.check_runs(&planned)?;
            self.check_answers(info, &planned)?;
            self.hubs.each.iter().try_for_each(|hub| self.check_reaches(hub, id))
        })
    }

    /// Whichever hub has the device's tunnel.
    fn check_reaches(&self, hub: &PeerHub, id: &str) -> Result<(), String> {
        let word = std::fs::File::open(self.site.dir.write("word", id)).unwrap();
        let echoed =
            run(self.site.ctl_command(&["connect", id, "echo", "--url", &hub.url()]).stdin(word));
        require(echoed.out == id, || format!("{} does not reach {id}: {}", hub.url(), echoed.err))?;
        let is_up =
            |line: &str| line.contains("device_up") && line.contains(id) && line.ends_with(" 1");
        require(hub.get("/metrics").lines().any(is_up), || {
            format!("{} does not see {id}", hub.url())
        })
    }

    /// From the LAN, on the port that the device reports: the planned version, with the host's DNS settings.
    fn check_answers(&self, info: &Value, planned: &[(&str, Version)]) -> Result<(), String> {
        let mut workloads = info["workloads"].as_array().into_iter().flatten();
        let workload = workloads.find(|one| one["name"] == "networked").ok_or("no workload")?;
        let port = workload["pods"][0]["ports"][0].as_str().and_then(|port| port.split(':').next());
        let get = |path| {
            self.host
                .on_lan(&format!("curl -s -m 2 {DEVICE_IP}:{}/{path} || true", port.unwrap_or("0")))
        };
        let version =
            planned.iter().find(|(name, _)| *name == "networked").and_then(|(_, version)| *version);
        let (id, page, resolver) = (&info["device_id"], get(""), get("resolv.conf"));
        require(page.trim().parse().ok() == version, || {
            format!(
                "{id} answers {page:?} on {port:?}, not {version:?}, with:\n{}",
                sh("iptables -w -t nat -S; ip route")
            )
        })?;
        let is_current = self.name_server == 0
            || resolver.split_whitespace().any(|word| word == format!("lan{}", self.name_server));
        require(is_current, || format!("{id} has old DNS settings: {resolver}"))
    }
}

impl Board {
    /// By podman's own word: those versions run, and no other container is left.
    fn check_runs(&self, planned: &[(&str, Version)]) -> Result<(), String> {
        let words = |one: &Value| {
            let (labels, state) = (&one["Labels"], &one["State"]);
            format!("{} {} {state}", labels["fleet-agent.deployment"], labels["version"])
                .replace('"', "")
        };
        let mut found: Vec<String> = self.podman.containers("").iter().map(words).collect();
        let wanted = planned
            .iter()
            .filter_map(|(name, version)| Some(format!("{name} {} running", (*version)?)));
        let mut wanted: Vec<String> = wanted.collect();
        found.sort();
        wanted.sort();
        require(found == wanted, || format!("{} has {found:?}, not {wanted:?}", self.id))
    }

    pub fn check_nothing_lost(&self) -> Result<(), String> {
        let id = &self.id;
        for name in DEPLOYMENTS {
            let marker = std::fs::read_to_string(self.marker(name)).unwrap_or_default();
            require(marker == name, || format!("{id} lost the volume of {name}"))?;
        }
        let is_untouched = self.podman.running(".anchor.") == self.anchor;
        require(is_untouched, || format!("{id} stopped or removed anchor without an instruction"))?;
        let events =
            self.podman.run(&["events", "--stream=false", "--format", "{{.Status}} {{.Name}}"]);
        // Not `networked`, which the host's faults strike, and which is made anew for some.
        let own = events.lines().filter(|line| line.contains(".steady.app."));
        let own: Vec<_> = own.filter_map(|line| line.split_once(' ')).collect();
        let Some(at) = removal_of_all(&own) else { return Ok(()) };
        let around = &own[at.saturating_sub(12)..own.len().min(at + 4)];
        Err(format!("{id} removed all of steady without an instruction: {around:#?}"))
    }
}

/// An update makes the new container before it removes the old one. Only two may go with no other in
/// their place: one that never started, since a podman that was killed can leave it half made, and one
/// that is made anew after its third crash, as on a full disk.
fn removal_of_all(events: &[(&str, &str)]) -> Option<usize> {
    let mut starts = BTreeMap::new();
    (0..events.len()).find(|&at| match events[at] {
        ("remove", container) => {
            let was_working = matches!(starts.remove(container), Some(1 | 2));
            // Such a podman may also have made one without noting it, which then shows up next.
            let is_last = events.get(at + 1).is_none_or(|(status, _)| *status == "create");
            was_working && starts.is_empty() && is_last
        }
        (status @ ("create" | "start"), container) => {
            *starts.entry(container).or_insert(0) += u32::from(status == "start");
            false
        }
        _ => false,
    })
}

#[test]
fn a_removal_counts_unless_it_is_part_of_an_update_or_a_repair() {
    let removal = |starts, before: &[_]| {
        let lives = [("start", "old"), ("died", "old")].repeat(starts);
        let end = [("remove", "old"), ("create", "next")];
        removal_of_all(&[&[("create", "old")], &lives[..], before, &end].concat()).is_some()
    };
    assert_eq!([0, 1, 2, 3].map(|starts| removal(starts, &[])), [false, true, true, false]);
    assert!(!removal(1, &[("create", "new")]));
}
