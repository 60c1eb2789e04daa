//! `control::ops` as another program uses it.

use crate::harness::*;
use fleet_agent::control::manifest;
use fleet_agent::control::ops::deploy::{self, ChangeOptions};
use fleet_agent::control::ops::wait::{self, Outcome};
use fleet_agent::control::ops::{ErrorKind, OpError, Phase, Target};

/// As `examples/deploy.rs` does it, and in a task of its own, as a controller would.
fn deploy(target: &Target, source: &str, options: ChangeOptions) -> Result<Outcome, OpError> {
    let manifest = manifest::parse("app.toml".as_ref(), source, &Default::default()).unwrap();
    let target = target.clone();
    let work = async move {
        let applied = deploy::apply(&target, vec![manifest], &options, &mut ()).await?;
        wait::settle(applied.pending, Some(DEADLINE), &mut ()).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let task = runtime.spawn(work);
    // A worker of tokio has 2 MiB, and an unoptimised program needs some of that for its own calls.
    let thread = std::thread::Builder::new().stack_size(1280 << 10);
    thread.spawn(move || runtime.block_on(task).unwrap()).unwrap().join().unwrap()
}

#[test]
fn a_program_deploys_and_waits_and_can_tell_what_went_wrong() {
    let rig = Rig::start();
    let device = rig.device("a", "");
    let target = rig.nats.target("default");
    let port = free_port();
    let good = manifest("shop", &web(port, "one"));
    assert!(deploy(&target, &good, Default::default()).unwrap().is_success());
    wait_page(port, "one");

    let mut in_waves = ChangeOptions::default();
    in_waves.rollout.waves = Some(vec!["100%".parse().unwrap()]);
    let halted = deploy(&target, &manifest("shop", &script("web", "exit 1")), in_waves).unwrap();
    let failed = halted.unfinished[0].report.in_phase(Phase::Failed).map(|(id, _)| id.as_str());
    assert_eq!((halted.is_success(), Vec::from_iter(failed)), (false, vec![&*device.id]));
    wait_page(port, "one");

    let kind =
        |target, source: &str| deploy(target, source, Default::default()).unwrap_err().kind();
    assert_eq!(kind(&target, &good.replace("\"*\"", "\"site=oslo\"")), ErrorKind::Cancelled);
    assert_eq!(kind(&target, &format!("{good}secrets = [\"absent\"]")), ErrorKind::NotFound);
    let unreachable = good.replace(IMAGE, &format!("127.0.0.1:{}/shop:1", free_port()));
    assert_eq!(kind(&target, &unreachable), ErrorKind::Unavailable);
    let mut elsewhere = target.clone();
    elsewhere.nats.urls = vec![format!("nats://127.0.0.1:{}", free_port()).parse().unwrap()];
    assert!(kind(&elsewhere, &good).is_retryable());
    wait_page(port, "one");
}
