//! The ladder, and who is blamed.

use super::tests::World;
use crate::agent::runtime::ContainerState;
use crate::agent::runtime::facts::Route;
use crate::agent::workloads::images::Healing;
use crate::protocol::condition::HostCode;
use crate::protocol::record::Cordon;
use crate::protocol::workload::{Verdict, WorkloadState};
use serde_json::{Value, json};

/// Past probation, with nothing done yet.
fn running(container: Value, prepare: impl FnOnce(&mut World)) -> World {
    let mut world = World::new();
    prepare(&mut world);
    world.workload.set_allow(&["devices".parse().unwrap()].into());
    world.order(container, 1);
    assert_eq!(world.run(200).verdict, Verdict::Passed);
    world.done.clear();
    world
}

fn plug(world: &mut World, path: &str, numbers: &[u64]) {
    world.host.nodes.insert(path.into(), numbers.iter().copied().collect());
}

fn codes(world: &World) -> Vec<HostCode> {
    world.workload.conditions().into_iter().map(|(code, _)| code).collect()
}

#[test]
fn a_crash_loop_is_restarted_then_made_anew_then_has_its_image_checked_ever_more_rarely() {
    let mut world = running(json!({ "image": "a" }), |_| {});
    let crash = |world: &mut World| {
        world.exit(1);
        while world.run(1).pods[0].state != crate::protocol::workload::PodState::Running {}
    };
    (0..4).for_each(|_| crash(&mut world));
    assert_eq!(world.done, ["start", "start", "remove", "create", "start", "check", "start"]);
    (4..100).for_each(|_| crash(&mut world));
    let count = |what| world.done.iter().filter(|one| **one == what).count();
    assert_eq!((count("check"), count("remove")), (5, 5));
}

#[test]
fn a_release_goes_back_at_once_but_is_not_blamed_for_a_damaged_image_even_across_a_restart() {
    let mut world = running(json!({ "image": "a" }), |_| {});
    world.order(json!({ "image": "b" }), 2);
    world.run(1);
    world.healings = vec![Healing::Waiting("the registry is away".into()); 100];
    world.exit(1);
    for _ in 0..2 {
        let status = world.run(100);
        assert_eq!((status.state, status.verdict), (WorkloadState::Retrying, Verdict::Pending));
        assert!(status.running.is_some() && world.found[0].life == ContainerState::Running);
        world.restart("boot");
    }
    world.healings = vec![Healing::Mended];
    let status = world.run(100);
    assert_eq!((status.verdict, status.running), (Verdict::Passed, None));
}

#[test]
fn fetching_an_image_in_vain_is_rationed() {
    let mut world = World::new();
    world.healings = vec![Healing::Futile("the card is failing".into()); 1000];
    world.order(json!({ "image": "bad" }), 1);
    world.run(7 * 24 * 3600);
    assert!((10..30).contains(&(1000 - world.healings.len())));
}

#[test]
fn a_device_that_goes_and_comes_back_costs_no_release_its_probation() {
    let container = |image| json!({ "image": image, "devices": ["/dev/serial/a:/dev/modem"] });
    let mut world = running(container("a"), |world| plug(world, "/dev/serial/a", &[1]));
    world.order(container("b"), 2);
    world.run(1);
    world.done.clear();
    plug(&mut world, "/dev/serial/a", &[]);
    assert_eq!(world.run(100).state, WorkloadState::Degraded);
    world.exit(1);
    assert_eq!(
        (world.run(100).verdict, codes(&world)),
        (Verdict::Probation, vec![HostCode::DeviceMissing])
    );
    plug(&mut world, "/dev/serial/a", &[2]);
    assert_eq!((world.run(100).verdict, codes(&world)), (Verdict::Passed, vec![]));
    assert_eq!(world.done, ["remove", "create", "start"]);
}

#[test]
fn a_crash_before_the_dead_name_server_was_noticed_costs_no_release_its_probation() {
    let mut world = running(json!({ "image": "a" }), |_| {});
    world.order(json!({ "image": "b" }), 2);
    world.run(1);
    world.host.has_lost_name_server = true;
    world.exit(1);
    world.run(0);
    world.host.has_lost_name_server = false;
    assert_eq!(world.run(200).verdict, Verdict::Passed);
}

#[test]
fn in_a_folder_of_devices_only_a_replugging_restarts_what_works() {
    let container = json!({ "image": "a", "devices": ["/dev/bus/usb"] });
    let mut world = running(container, |world| plug(world, "/dev/bus/usb", &[1, 2]));
    for (numbers, starts) in [(&[1, 2, 3][..], 1), (&[1], 1), (&[1, 4], 2)] {
        plug(&mut world, "/dev/bus/usb", numbers);
        assert_eq!((world.run(100).state, world.starts), (WorkloadState::Running, starts));
    }
}

#[test]
fn no_change_of_the_host_reruns_a_finished_job_or_starts_a_drained_container() {
    for restart in ["on-failure", "always"] {
        let container = json!({ "image": "a", "restart": restart, "devices": ["/dev/a"] });
        let mut world = running(container, |world| plug(world, "/dev/a", &[1]));
        match restart {
            "always" => world.workload.set_cordon(1, Cordon { drained: true, paused: false }),
            _ => world.exit(0),
        }
        world.run(5);
        world.done.clear();
        plug(&mut world, "/dev/a", &[2]);
        world.host.resolver = Some("new".into());
        world.run(100);
        assert_eq!(world.done, [""; 0]);
    }
}

#[test]
fn new_dns_settings_are_passed_on_once_even_if_they_came_while_the_agent_was_down() {
    let mut world =
        running(json!({ "image": "a" }), |world| world.host.resolver = Some("1".into()));
    for (resolver, mends) in [(Some("1"), 0), (None, 0), (Some("2"), 1), (Some("2"), 1)] {
        world.restart("boot");
        world.host.resolver = resolver.map(Into::into);
        world.run(100);
        assert_eq!(world.done, vec!["mend"; mends]);
    }
}

#[test]
fn a_given_subnet_that_hides_the_lan_stops_its_containers_until_that_is_over() {
    let mut world = World::new();
    let spec = json!({ "containers": { "web": { "image": "a" } }, "networks": { "default": { "subnet": "10.5.0.0/24" } } });
    world.order_spec(spec);
    world.run(200);
    world.host.routes =
        vec![Route { to: "10.5.0.0/16".parse().unwrap(), by: "eth0".into(), is_broad: false }];
    assert_eq!(
        (world.run(100).state, codes(&world)),
        (WorkloadState::Retrying, vec![HostCode::AddressClash])
    );
    assert_ne!(world.found[0].life, ContainerState::Running);
    world.host.routes.clear();
    assert_eq!((world.run(1).state, world.starts), (WorkloadState::Running, 2));
}

fn exit_of(world: &mut World, name: &str, code: i32) {
    let named = world.found.iter_mut().filter(|one| one.id.container.as_str() == name);
    named.for_each(|one| one.life = ContainerState::Exited(code));
}

#[test]
fn a_job_that_ran_before_its_release_was_cleared_of_blame_does_not_run_again() {
    let mut world = running(json!({ "image": "a" }), |_| {});
    let job = json!({ "image": "b", "restart": "never" });
    world.order_spec(json!({ "containers": { "web": { "image": "b" }, "job": job } }));
    world.run(1);
    exit_of(&mut world, "job", 0);
    world.run(5);
    world.healings = vec![Healing::Mended];
    exit_of(&mut world, "web", 1);
    assert_eq!(world.run(100).verdict, Verdict::Passed);
    assert!(world.found.iter().all(|one| one.id.container.as_str() == "web"));
}

#[test]
fn a_siblings_missing_device_excuses_no_bad_release() {
    let mut world = World::new();
    world.workload.set_allow(&["devices".parse().unwrap()].into());
    let spec = |image| json!({ "containers": { "web": { "image": image }, "modem": { "image": "a", "devices": ["/dev/a"] } } });
    plug(&mut world, "/dev/a", &[1]);
    world.order_spec(spec("a"));
    world.run(200);
    plug(&mut world, "/dev/a", &[]);
    world.order_spec(spec("bad"));
    assert_eq!(world.run(100).verdict, Verdict::Failed);
}

#[test]
fn a_job_that_must_not_restart_is_left_to_finish_on_the_hardware_that_it_had() {
    let container = json!({ "image": "a", "restart": "never", "devices": ["/dev/a"] });
    let mut world = running(container, |world| plug(world, "/dev/a", &[1]));
    plug(&mut world, "/dev/a", &[2]);
    assert_eq!((world.run(100).state, world.starts), (WorkloadState::Degraded, 1));
}
