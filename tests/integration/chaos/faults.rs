//! The faults, how each is mended, and the order in which they come.

use super::world::{DEVICES, HUBS, World};
use crate::harness::*;
use std::time::{Duration, Instant};

/// Each has the number of its device, hub or node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    KillAgent(usize),
    FreezeAgent(usize),
    KillPodman(usize),
    FreezePodman(usize),
    CutOffDevice(usize),
    FillDisk(usize),
    /// By so many days.
    StepClock(usize, i32),
    KillHub(usize),
    FreezeHub(usize),
    KillNode(usize),
    FreezeNode(usize),
    /// From the other nodes. Its clients stay, and it may serve them stale values.
    CutOffNode(usize),
    /// Those of the host that the devices share. The agents must mend what these leave behind.
    FlushFirewall,
    ChangeNameServer,
    /// A route appears to where that device's bridge is.
    ClaimSubnet(usize),
    /// And then its container. A kill of that alone is a crash, for which a new version rightly goes back.
    KillMonitor(usize),
    DeleteState(usize),
}

use Fault::*;

impl Fault {
    fn pick(random: &mut fastrand::Rng) -> Self {
        let (device, node) = (random.usize(..DEVICES), random.usize(..3));
        let hub = random.usize(..HUBS);
        let days = random.choice([-20_000, -400, -1, 1, 400, 4000]).unwrap();
        let all = [
            KillAgent(device),
            FreezeAgent(device),
            KillPodman(device),
            FreezePodman(device),
            CutOffDevice(device),
            FillDisk(device),
            StepClock(device, days),
            KillHub(hub),
            FreezeHub(hub),
            KillNode(node),
            FreezeNode(node),
            CutOffNode(node),
            FlushFirewall,
            ChangeNameServer,
            ClaimSubnet(device),
            KillMonitor(device),
            DeleteState(device),
        ];
        random.choice(all).unwrap()
    }

    pub fn kind(self) -> String {
        format!("{self:?}").split('(').next().unwrap().into()
    }

    /// No part has two faults at once. The cluster is one part, since it can spare only one node.
    fn part(self) -> (&'static str, usize) {
        match self {
            KillAgent(device) | FreezeAgent(device) | DeleteState(device) => ("agent", device),
            FlushFirewall | ChangeNameServer | ClaimSubnet(_) => ("host", 0),
            KillMonitor(device) => ("container", device),
            KillPodman(device) | FreezePodman(device) => ("podman", device),
            CutOffDevice(device) => ("link", device),
            FillDisk(device) => ("disk", device),
            StepClock(device, _) => ("clock", device),
            KillHub(hub) | FreezeHub(hub) => ("hub", hub),
            KillNode(_) | FreezeNode(_) | CutOffNode(_) => ("cluster", 0),
        }
    }
}

impl World {
    pub fn inflict(&mut self, fault: Fault) {
        match fault {
            KillAgent(device) => drop(self.devices[device].agent.end(Signal::KILL)),
            FreezeAgent(device) => self.devices[device].agent.signal(Signal::STOP),
            KillPodman(device) => self.devices[device].podman.kill_service(),
            FreezePodman(device) => self.devices[device].podman.signal_service(Signal::STOP),
            CutOffDevice(device) => drop_packets("--append", self.devices[device].group, ""),
            FillDisk(device) => {
                let filler = self.devices[device].on_disk("filler");
                assert!(std::fs::write(filler, vec![0; 32 << 20]).is_err());
            }
            StepClock(device, days) => {
                self.devices[device].agent.dir.write("clock", format!("{days:+}d"));
            }
            KillHub(hub) => self.hubs.each[hub].stop(Signal::KILL),
            FreezeHub(hub) => self.hubs.each[hub].process().signal(Signal::STOP),
            KillNode(_) | FreezeNode(_) | CutOffNode(_) => fault.strike(&mut self.site),
            // The OUTPUT chain of the filter table has the faults that cut parts off.
            FlushFirewall => drop(sh("iptables -w -t nat -F; iptables -w -F FORWARD")),
            ChangeNameServer => {
                self.name_server = self.name_server % 200 + 1;
                self.host.set_resolver(&format!(
                    "search lan{}\nnameserver {NEIGHBOUR_IP}\n",
                    self.name_server
                ));
            }
            ClaimSubnet(device) => {
                let address = self.devices[device]
                    .inspect("{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}");
                address.into_iter().for_each(|address| {
                    drop(sh(&format!("ip route replace {address}/32 via {NEIGHBOUR_IP} proto 99")))
                });
            }
            KillMonitor(device) => self.devices[device].kill("{{.State.ConmonPid}} {{.State.Pid}}"),
            DeleteState(device) => {
                // The agent may be writing there just now.
                let _ = std::fs::remove_dir_all(self.devices[device].on_disk("state"));
            }
        }
    }

    pub fn mend(&mut self, fault: Fault) {
        match fault {
            KillAgent(device) => self.devices[device].agent.restart(),
            FreezeAgent(device) => self.devices[device].agent.signal(Signal::CONT),
            KillPodman(device) => self.devices[device].podman.serve(),
            FreezePodman(device) => self.devices[device].podman.signal_service(Signal::CONT),
            CutOffDevice(device) => drop_packets("--delete", self.devices[device].group, ""),
            FillDisk(device) => {
                std::fs::remove_file(self.devices[device].on_disk("filler")).unwrap()
            }
            StepClock(device, _) => drop(self.devices[device].agent.dir.write("clock", "+0")),
            KillHub(hub) => self.hubs.each[hub].resume(),
            FreezeHub(hub) => self.hubs.each[hub].process().signal(Signal::CONT),
            KillNode(_) | FreezeNode(_) | CutOffNode(_) => fault.lift(&mut self.site),
            ClaimSubnet(_) => drop(sh("ip route flush proto 99")),
            FlushFirewall | ChangeNameServer | KillMonitor(_) | DeleteState(_) => {}
        }
    }
}

/// Those of the cluster's nodes.
impl Fault {
    pub fn strike(self, site: &mut Site) {
        match self {
            KillNode(node) => site.kill_nats(node),
            FreezeNode(node) => site.server(node).signal(Signal::STOP),
            CutOffNode(node) => drop_routes("--append", site, node),
            _ => unreachable!(),
        }
    }

    pub fn lift(self, site: &mut Site) {
        match self {
            KillNode(node) => site.start_nats(node),
            FreezeNode(node) => site.server(node).signal(Signal::CONT),
            CutOffNode(node) => drop_routes("--delete", site, node),
            _ => unreachable!(),
        }
    }
}

fn drop_routes(verb: &str, site: &Site, node: usize) {
    let routes = site.ports[0] + 2000;
    for end in ["--sport", "--dport"] {
        drop_packets(verb, Site::group(node), &format!("{end} {routes}:{}", routes + 2));
    }
}

/// Drops what one process sends, which stalls its connections in both directions.
fn drop_packets(verb: &str, group: u32, ports: &str) {
    let rule = format!("-w {verb} OUTPUT -p tcp {ports} -m owner --gid-owner {group} -j DROP");
    run(command("iptables", &[]).args(rule.split_whitespace())).ok();
}

pub struct Schedule(fastrand::Rng);

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Faults overlap. Most are brief, and some outlast the deadlines by which a silence is noticed.
    pub fn inflict(&mut self, world: &mut World, count: usize) -> Vec<Fault> {
        let (mut all, mut active) = (Vec::new(), Vec::<(Duration, Fault)>::new());
        let (mut now, mut cluster_rests_until) = (Duration::ZERO, Duration::ZERO);
        while all.len() < count || !active.is_empty() {
            let (started, gap) = (Instant::now(), seconds(self.0.f64()));
            active.extract_if(.., |(end, _)| *end <= now).for_each(|(_, fault)| world.mend(fault));
            let (fault, span) = (Fault::pick(&mut self.0), seconds(self.0.f64().powi(5) * 20.0));
            let is_cluster = fault.part().0 == "cluster";
            let is_taken = active.iter().any(|(_, other)| other.part() == fault.part());
            if all.len() < count && !is_taken && !(is_cluster && now < cluster_rests_until) {
                if is_cluster {
                    // A node that has not caught up is as good as down.
                    world.site.wait_for_replicas();
                    cluster_rests_until = now + span + seconds(2.0);
                }
                world.inflict(fault);
                all.push(fault);
                active.push((now + span, fault));
            }
            std::thread::sleep(gap.saturating_sub(started.elapsed()));
            now += gap;
        }
        all
    }
}
