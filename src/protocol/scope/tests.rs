use super::*;
use serde_json::{Value, json};

fn grant(name: &str, selector: &str, deployments: &str) -> Grant {
    let key = nkeys::KeyPair::new_account().public_key();
    let grant = json!({
        "name": name, "generation": 1, "key": key, "account": key, "deploys": true,
        "selector": selector, "deployments": deployments, "allow": [],
    });
    serde_json::from_value(grant).unwrap()
}

/// A tombstone, or an entry with that selector.
fn slot(generation: u64, selector: &str) -> Slot {
    let entry = json!({ "generation": generation, "selector": selector, "spec": "0".repeat(32), "attempt": 1 });
    if selector.is_empty() {
        Slot::deleted(generation)
    } else {
        serde_json::from_value(entry).unwrap()
    }
}

#[test]
fn a_pattern_matches_whole_names_only() {
    let glob = |given: &str| Glob::try_from(given.to_owned()).unwrap();
    for (pattern, name, does) in [
        ("shop-*,web", "shop-", true),
        ("shop-*,web", "web", true),
        ("shop-*,web", "web2", false),
        ("shop-*", "my-shop-a", false),
        ("a*a", "a", false),
        ("a*b*b", "abab", true),
        ("a*b*b", "ab", false),
        ("*-eu", "shop-eu", true),
    ] {
        assert_eq!(glob(pattern).matches(name), does, "{pattern} {name}");
    }
    for (a, b, may) in [
        ("shop-*", "*-eu", true),
        ("shop-*", "bank-*", false),
        ("web", "w*", true),
        ("web", "db", false),
    ] {
        assert_eq!(glob(a).may_overlap(&glob(b)), may, "{a} {b}");
    }
    ["", "a,", "a.b", "a b", "a?"]
        .iter()
        .for_each(|bad| assert!(Glob::try_from(bad.to_string()).is_err()));
}

#[test]
fn a_deployers_slot_replaces_only_an_earlier_one_that_is_within_their_scope() {
    let (paris, lyon) = ("site=paris", "site=lyon");
    for (fleets, of_paris, of_lyon, winner) in [
        (None, Some((2, paris)), None, Some("paris")),
        (Some((1, "ring=a,site=paris")), Some((2, "")), None, Some("paris")),
        (Some((1, "")), Some((2, paris)), None, Some("paris")),
        (Some((3, paris)), Some((2, paris)), None, None),
        (Some((2, paris)), Some((2, paris)), None, None),
        (Some((1, "*")), Some((2, paris)), None, None),
        (Some((1, "*")), Some((2, "")), None, None),
        (None, Some((2, "site in (paris,lyon)")), None, None),
        (None, Some((2, paris)), Some((3, "")), Some("paris")),
        (None, Some((2, paris)), Some((3, lyon)), Some("paris")),
        (Some((1, paris)), Some((2, "")), Some((3, lyon)), Some("lyon")),
    ] {
        let slots = |given: Option<(u64, &str)>| {
            BTreeMap::from_iter(
                given.map(|(at, selector)| ("web".parse().unwrap(), slot(at, selector))),
            )
        };
        let scoped =
            [("lyon", lyon, of_lyon), ("paris", paris, of_paris)].map(|(name, selector, own)| {
                ScopedPlan {
                    grant: grant(name, selector, "*"),
                    plan: Plan { deployments: slots(own), ..Plan::default() },
                }
            });
        let authors = overlay(&mut slots(fleets), &scoped);
        let authors = Vec::from_iter(authors.iter().map(|(_, grant)| grant.name.as_str()));
        assert_eq!(authors, Vec::from_iter(winner), "{fleets:?} {of_paris:?} {of_lyon:?}");
    }
}

#[test]
fn a_shared_name_is_within_a_scope_only_if_the_scope_says_so() {
    let service = |name: &str| {
        serde_json::from_value::<Spec>(
            json!({ "services": { name: Value::Object(Default::default()) } }),
        )
        .unwrap()
    };
    for (selector, deployments, name, is_within) in [
        ("site=paris", "shop*", "shop-api", true),
        ("site=paris", "shop*", "api", false),
        ("site=paris", "*", "api", false),
        ("site=paris", "shop,**", "api", false),
        ("site=paris", "*", "ci--api", true),
        ("site=paris", "*", "ci-eu-api", false),
        ("*", "*", "api", true),
    ] {
        assert_eq!(
            grant("ci", selector, deployments).check_spec(&service(name)).is_ok(),
            is_within,
            "{deployments} {name}"
        );
    }
}

#[test]
fn a_secret_is_a_deployers_only_by_their_whole_name() {
    let owns = |name: &str| grant("ci", "*", "*").owns_secret(&name.parse().unwrap());
    assert_eq!(["ci--db", "ci-db", "ci2--db", "db"].map(owns), [true, false, false, false]);
}
