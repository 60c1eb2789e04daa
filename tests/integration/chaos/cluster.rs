//! Faults of the cluster's nodes alone, mostly of the bucket's leader, under operators who never rest.

use super::faults::Fault::{CutOffNode, FreezeNode, KillNode};
use super::operator::{DEPLOYMENTS, Operator, while_changing};
use super::setting;
use crate::harness::*;

/// `make chaos` sets `NODE_FAULTS` and `SEED`.
#[test]
fn with_one_node_down_every_change_gets_through_and_no_read_goes_back() {
    let mut random = fastrand::Rng::with_seed(setting("SEED", 1));
    Namespace::new().enter(|| {
        let mut site = Site::cluster(&[]);
        let mut operators = DEPLOYMENTS.map(|name| Operator::start(&site, name, &[]));
        for round in 0..setting("NODE_FAULTS", 3) as usize {
            let leader = site.wait_for_replicas();
            let node = if round % 4 < 3 { leader } else { random.usize(..3) };
            let fault = [CutOffNode, FreezeNode, KillNode][round % 3](node);
            println!("{round}: {fault:?}, with {leader} leading");
            while_changing(&mut operators, seconds(0.5), || {
                fault.strike(&mut site);
                std::thread::sleep(seconds(4.0 + random.f64() * 12.0));
                fault.lift(&mut site);
                std::thread::sleep(seconds(2.0));
            });
            site.wait_for_replicas();
            for operator in &mut operators {
                // Read again, since a stale value is gone by now and a lost one is not.
                let now = wait_for("the plan", || operator.planned());
                assert_eq!(operator.violation, None, "after {fault:?}; it is now {now:?}");
            }
        }
        let tried: u32 = operators.iter().map(|one| one.tried).sum();
        let acknowledged: u32 = operators.iter().map(|one| one.acknowledged).sum();
        println!("{acknowledged} of {tried} changes acknowledged");
        assert_eq!(acknowledged, tried);
    });
}
