//! Real agents, podmans, two hubs and a three-node cluster under a seeded run of faults, while an
//! operator keeps applying. The seed fixes the faults and their order, but not the timing.

mod cluster;
mod faults;
mod invariants;
mod operator;
mod world;

use crate::harness::*;
use faults::{Fault, Schedule};
use operator::while_changing;
use std::collections::BTreeMap;
use std::time::Instant;
use world::World;

/// After so many, everything is mended and the invariants are checked.
const ROUND: usize = 50;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// `make chaos` sets `FAULTS` and `SEED`.
#[test]
fn a_seeded_run_of_faults_breaks_no_invariant() {
    let (count, seed) = (setting("FAULTS", 40) as usize, setting("SEED", 1));
    println!("{count} faults with SEED={seed}");
    Namespace::new().enter(|| {
        let (mut world, mut operators) = World::start();
        let (mut schedule, mut kinds) = (Schedule::new(seed), BTreeMap::new());
        for done in (0..count).step_by(ROUND) {
            let faults = ROUND.min(count - done);
            let inflicted = while_changing(&mut operators[1..], seconds(5.0), || {
                schedule.inflict(&mut world, faults)
            });
            inflicted.iter().for_each(|fault| *kinds.entry(fault.kind()).or_insert(0) += 1);
            let mended = Instant::now();
            if let Err(violation) = world.settle(&mut operators, DEADLINE * 2) {
                panic!("{violation}\nwith SEED={seed}, after {inflicted:?}");
            }
            let (acknowledged, tried) = operators
                .iter()
                .fold((0, 0), |sum, one| (sum.0 + one.acknowledged, sum.1 + one.tried));
            println!(
                "{} faults, {acknowledged} of {tried} changes acknowledged; converged in {:.0?}",
                done + faults,
                mended.elapsed()
            );
        }
        println!("{kinds:#?}");
        assert!(
            operators[1..].iter().all(|one| one.acknowledged as usize > count / 50),
            "too few changes got through to show anything"
        );
    });
}

#[test]
fn each_invariant_fails_when_it_is_broken_on_purpose() {
    Namespace::new().enter(|| {
        let (mut world, mut operators) = World::start();
        let backup = world.site.dir.join("backup");
        world.site.ctl(&["backup", &backup]).ok();

        world.inflict(Fault::FreezeAgent(0));
        operators[1].change();
        assert_has(&world.settle(&mut operators, seconds(5.0)).unwrap_err(), "did not converge");
        world.mend(Fault::FreezeAgent(0));
        world.settle(&mut operators, DEADLINE).unwrap();

        // No agent mends a rule that someone has added.
        sh("iptables -w -t raw -A PREROUTING -i eth0 -j DROP");
        assert_has(&world.settle(&mut operators, seconds(0.0)).unwrap_err(), "answers \"\"");
        sh("iptables -w -t raw -F");

        world.site.ctl(&["restore", &backup, "--yes"]).ok();
        assert_has(&world.settle(&mut operators, DEADLINE).unwrap_err(), "apply was lost");

        let device = &world.devices[0];
        std::fs::remove_file(device.marker("visitor")).unwrap();
        assert_has(&device.check_nothing_lost().unwrap_err(), "lost the volume of visitor");

        for (device, name) in world.devices[1..].iter().zip(["anchor", "steady"]) {
            let (container, _) = &device.podman.running(&format!(".{name}."))[0];
            device.podman.run(&["rm", "--force", "--time", "0", container]);
            let violation = device.check_nothing_lost().unwrap_err();
            assert_has(&violation, &format!("{name} without an instruction"));
        }
    });
}
