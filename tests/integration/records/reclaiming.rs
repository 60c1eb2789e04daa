//! What is deleted goes, once no device needs word of it.

use super::{apply, idle};
use crate::harness::*;
use serde_json::json;

fn slots(nats: &Nats) -> usize {
    nats.plan()["deployments"].as_object().unwrap().len()
}

#[test]
fn names_that_come_and_go_leave_nothing_behind_without_anyone_asking() {
    let nats = Nats::start();
    nats.devices();
    // It has been away since before any of them.
    Wire::connect(&nats).beat("old", json!({ "no_runtime": true, "state": "stopping" }));
    for round in 0..9 {
        let folder = Dir::new();
        let names = Vec::from_iter((0..500).map(|number| format!("pull-request-{round}-{number}")));
        names.iter().for_each(|name| _ = folder.write(&format!("{name}.toml"), idle(name, "1")));
        nats.ctl(&["apply", "-f", &folder.join("")]).ok();
        run(nats.ctl_command(&["delete", "deployment", "--yes"]).args(&names)).ok();
        assert!(slots(&nats) < 70, "{}", slots(&nats));
    }
    assert!(nats.keys("").len() < 80, "{:?}", nats.keys(""));
    assert_has(&nats.ctl(&["gc", "--dry-run"]).ok(), "would erase 32 tombstones");
    assert_has(&nats.ctl(&["gc"]).ok(), "erased 32 tombstones");
    assert_eq!((slots(&nats), nats.keys("born").len(), nats.keys("spec").len()), (1, 0, 0));
}

#[test]
fn a_tombstone_waits_for_devices_that_are_away_and_a_forgotten_one_keeps_an_orphan() {
    let rig = Rig::start();
    let [mut away, paused, mut forgotten] =
        ["away", "paused", "lost"].map(|name| rig.device(name, ""));
    rig.deploy(&idle("shop", "1"));
    let replay = rig.nats.login().get("plan").payload;
    away.end(Signal::KILL);
    forgotten.end(Signal::KILL);
    rig.ctl(&["pause", &paused.id]).ok();
    rig.nats.wait_status(&forgotten.id, "offline");
    rig.ctl(&["delete", "device", &forgotten.id]).ok();
    rig.ctl(&["delete", "deployment", "shop", "--yes"]).ok();
    let held_by = |device: &Device| format!("kept 1 tombstone (shop): the device {}", device.id);
    assert_has(&rig.ctl(&["gc"]).ok(), &held_by(&away));

    away.restart();
    wait_until("only the paused one", || rig.ctl(&["gc"]).ok().contains(&held_by(&paused)));
    rig.ctl(&["uncordon", &paused.id]).ok();
    wait_until("the tombstone to go", || rig.ctl(&["gc"]).ok().contains("erased 1 tombstone"));
    let running = rig.podman.running(".shop.");
    assert_eq!(running.len(), 1);

    // Neither a restart nor a replay of the old plan brings it back.
    rig.wait_beats(&away, 2);
    away.restart();
    rig.wait_beats(&away, 2);
    let current = rig.nats.login().get("plan").payload;
    rig.nats.login().put("plan", None, &replay);
    rig.nats.wait_device(&away.id, "the replay", |info| codes(info) == ["plan-behind"]);
    assert_eq!(rig.podman.running(".shop."), running);
    rig.nats.login().put("plan", None, &current);

    forgotten.restart();
    let info = rig.nats.wait_device(&forgotten.id, "an orphan", |info| {
        info["problems"].to_string().contains("workload-orphaned")
    });
    assert_eq!((&info["health"], rig.podman.running(".shop.")), (&json!("warning"), running));
    rig.ctl(&["delete", "deployment", "shop", "--yes", "--wait"]).ok();
    assert_eq!(rig.podman.running(".shop."), []);

    // The name can be used again.
    rig.ctl(&["gc"]).ok();
    rig.deploy(&idle("shop", "2"));
    assert_eq!(rig.podman.running(".shop.").len(), 3);
}

#[test]
fn act_reclaims_as_apply_does() {
    let nats = Nats::start();
    apply(&nats, &idle("shop", "1"), &[]).ok();
    // A store that is nearly full leaves nothing for later.
    super::server::limit_bucket(&nats, 20_000);
    let actions = (0..60).map(|round| {
        let patch = json!({ "containers": { "web": { "env": { "V": round.to_string() } } } });
        let action = json!({ "action_type": "patch", "resource_type": "deployment", "name": "shop", "patch": patch });
        format!("{action}\n")
    });
    let input = std::fs::File::open(nats.dir.write("actions", String::from_iter(actions))).unwrap();
    let answers = run(nats.ctl_command(&["act"]).stdin(input)).ok();
    assert_eq!(answers.matches(r#""ok":true"#).count(), 60, "{answers}");
    assert!(nats.keys("spec").len() < 40);
}
