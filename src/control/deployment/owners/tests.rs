use super::*;
use crate::control::state::fixture::{self, web};

fn owner(name: &str) -> Owner {
    name.parse().unwrap()
}

fn at(generation: u64, name: &str) -> Entry {
    Entry { generation, ..fixture::version(name) }
}

fn applied(entry: Entry, cause: &str) -> Revision {
    Revision { number: 1, entry, cause: cause.into(), by: None, outcome: Outcome::Applied }
}

/// For `git`, which has claimed v2 in place of the v1 of generation 10.
fn standing(entry: Entry, later: &[Revision], asker: &str, input: &Input) -> Standing {
    let mut claim = Claim::new(&owner("git"), Input::default(), &at(0, "v2"));
    claim.precede(Some(&Slot::Live(at(10, "v1"))));
    let owners = Owners { v: FORMAT, claims: [(web(), claim)].into() };
    let plan = Plan { deployments: [(web(), Slot::Live(entry))].into(), ..Plan::default() };
    let history = History { v: FORMAT, revisions: later.into() };
    owners.standing(&plan, &web(), &history, &owner(asker), input)
}

fn unchanged(entry: Entry, later: &[Revision]) -> Standing {
    standing(entry, &[&[applied(at(10, "v1"), "apply")], later].concat(), "git", &Input::default())
}

#[test]
fn a_write_that_was_cut_short_is_made_again_and_one_that_landed_is_not() {
    assert_eq!(unchanged(at(10, "v1"), &[]), Standing::Due);
    assert_eq!(unchanged(at(20, "v2"), &[]), Standing::Current);
    let other = Input { manifest: "other".into(), ..Input::default() };
    assert_eq!(standing(at(20, "v2"), &[], "git", &other), Standing::Due);
}

#[test]
fn a_halt_lasts_through_changes_by_hand_and_needs_no_history() {
    let halted = Revision {
        outcome: Outcome::Halted("it crashed".into()),
        ..applied(at(20, "v2"), "apply")
    };
    let back = Entry { since: 10, ..at(30, "v1") };
    assert_eq!(unchanged(back, &[]), Standing::Halted(String::new()));
    let scaled = [halted, applied(at(40, "v3"), "scale")];
    assert_eq!(unchanged(at(40, "v3"), &scaled), Standing::Halted("it crashed".into()));
}

#[test]
fn an_undo_lasts_and_any_other_change_by_hand_does_not() {
    let ours = applied(at(20, "v2"), "apply");
    let urgent = Entry { now: true, ..at(30, "v1") };
    let with = |cause: &str| [ours.clone(), applied(urgent.clone(), cause)];
    assert_eq!(unchanged(urgent.clone(), &with(&format!("{UNDO} 1"))), Standing::Undone);
    assert_eq!(unchanged(urgent.clone(), &with("")[..1]), Standing::Undone);
    assert_eq!(unchanged(urgent.clone(), &with("apply")), Standing::Drifted);
}

#[test]
fn a_halt_that_the_history_may_have_forgotten_still_holds() {
    let restarts =
        Vec::from_iter((31..41).map(|generation| applied(at(generation, "v1"), "restart")));
    assert_eq!(unchanged(at(40, "v1"), &restarts), Standing::Undone);
}

#[test]
fn the_halt_of_a_rollout_that_a_cut_off_write_was_to_replace_is_not_its_own() {
    let mut claim = Claim::new(&owner("git"), Input::default(), &at(0, "v3"));
    (claim.after, claim.replaced, claim.superseded) = (Some(25), Some(10), Some(20));
    let back = Entry { since: 10, ..at(30, "v1") };
    let after = |outcome| {
        let revisions = vec![Revision { outcome, ..applied(at(20, "v2"), "apply") }];
        claim.withdrawal(&back, &History { v: FORMAT, revisions })
    };
    assert_eq!(after(Outcome::Halted("it crashed".into())), None);
    assert_eq!(after(Outcome::Begun), Some(Standing::Halted(String::new())));
}

#[test]
fn only_a_secret_that_came_with_the_version_is_a_part_of_it() {
    let with = |name: &str, version| Entry {
        secrets: [(name.parse().unwrap(), version)].into(),
        ..at(1, "v1")
    };
    let is_same =
        |name| Claim::new(&owner("git"), Input::default(), &with(name, 1)).is_for(&with(name, 2));
    assert!(is_same("shared") && !is_same("k8s-0-own"));
}

#[test]
fn a_new_secret_retries_a_halted_version_and_not_an_undone_one() {
    let rotated = Input { secrets: "new".into(), ..Input::default() };
    let back = Entry { since: 10, ..at(30, "v1") };
    let after = |reason: &str| {
        let halted =
            Revision { outcome: Outcome::Halted(reason.into()), ..applied(at(20, "v2"), "apply") };
        standing(back.clone(), &[halted], "git", &rotated)
    };
    assert_eq!([after("it crashed"), after(BY_HAND)], [Standing::Due, Standing::Undone]);
}

#[test]
fn a_claim_does_not_pass_to_a_later_deployment_of_the_same_name() {
    let anew = [applied(at(50, "v3"), "apply")];
    assert_eq!(standing(at(50, "v3"), &anew, "git", &Input::default()), Standing::Taken(None));
    let theirs = standing(at(20, "v2"), &[], "other", &Input::default());
    assert_eq!(theirs, Standing::Taken(Some(owner("git"))));
}

#[test]
fn the_documented_claim_is_exactly_the_format() {
    let page = include_str!("../../../../docs/protocol.md");
    let example = page.split("```json").find(|block| block.contains("\"claims\"")).unwrap();
    let example = example.split("```").next().unwrap();
    let owners = Owners::decode(example.as_bytes()).unwrap();
    assert_eq!(json!(owners), serde_json::from_str::<Value>(example).unwrap());
    // Another digest would make every owner apply everything again.
    let Claim { spec, version: stored, .. } = &owners.claims[&web()];
    assert_eq!(version(&Entry { spec: spec.clone(), ..at(1, "") }), *stored);
}
