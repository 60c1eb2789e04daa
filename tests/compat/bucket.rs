//! The new `fleetctl` and hub take over a fleet's folder, bucket and backup from the old ones.

use crate::harness::*;
use crate::json::{Compare, assert_kept};
use crate::shop::{Shop, agent};
use crate::{NEW, OLD};
use serde_json::Value;

/// These show only what is stored, so any build must list the same.
const LISTINGS: &[&str] = &[
    "get deployments -o json",
    "get configs -o json",
    "rollout history shop -o json",
    "secret list -o json",
    "var list -o json",
    "operator list -o json",
    "key list -o json",
];

const TOKENS: &str = "token list -o json";

/// A fleet that the release has run for a while.
struct Used {
    shop: Shop,
    listed: Vec<Value>,
    spare_token: String,
    revoked_token: String,
}

impl Used {
    fn by_the_release() -> Self {
        let shop = Shop::open(OLD, OLD);
        shop.deploy("two");
        let site = &shop.site;
        let spare_token = site.token(&["--label", "site=oslo"]);
        let revoked_token = site.token(&[]);
        site.ctl(&["token", "revoke", &revoked_token[..8]]).ok();
        for id in ["spare", "stolen"] {
            site.identity(id);
        }
        shop.ctl("device revoke stolen");
        site.ctl(&["operator", "add", "eve", "--out", &site.dir.join("eve")]).ok();
        let listed = LISTINGS.iter().map(|words| shop.json(words)).collect();
        Self { shop, listed, spare_token, revoked_token }
    }

    fn assert_whole(&self) {
        let Self { shop, .. } = self;
        let site = &shop.site;
        let labels = &shop.wait_online(OLD)["labels"];
        assert_eq!([&labels["site"], &labels["ring"]], ["paris", "lab"]);
        for (words, old) in LISTINGS.iter().zip(&self.listed) {
            assert_kept(words, old, &shop.json(words), Compare::Values);
        }

        assert!(site.login(&site.dir.join("spare/nats.creds")).is_some());
        assert!(site.login(&site.dir.join("stolen/nats.creds")).is_none());
        let refused = agent(NEW, &site.joining("late", &self.revoked_token));
        assert_has(&refused.wait_condition("enroll-failed").1, "revoked");

        // The history has the first version's spec, and the secrets still have their values.
        shop.ctl("rollout undo shop --wait");
        shop.wait_serving("one");
    }
}

#[test]
fn a_fleet_that_the_release_made_is_whole_under_the_new_tools() {
    let mut used = Used::by_the_release();
    let tokens = used.shop.json(TOKENS);
    used.shop.switch_tools(NEW);
    assert_kept(TOKENS, &tokens, &used.shop.json(TOKENS), Compare::Values);
    used.assert_whole();

    let Used { shop, spare_token, .. } = &used;
    let site = &shop.site;
    let _joined = agent(NEW, &site.joining("joined", spare_token));
    site.wait_device("joined", "its label", |device| device["labels"]["site"] == "oslo");
    let _added = site.add("added", QUICK, &[]);
    assert_has(&shop.ctl("ping added"), "signed by admin");

    site.ctl(&["context", "import", &site.dir.join("eve"), "--name", "eve"]).ok();
    assert_has(&shop.ctl("ping ID --context eve"), "signed by eve");
}

#[test]
fn a_backup_that_the_release_made_restores_whole_on_an_empty_server() {
    let mut used = Used::by_the_release();
    let shop = &mut used.shop;
    let backup = shop.site.dir.join("backup");
    shop.site.ctl(&["backup", &backup]).ok();
    // A backup doesn't know how often a token was used since, so the release restores none as valid.
    let mut tokens = shop.json(TOKENS);
    for token in tokens.as_array_mut().unwrap() {
        token["status"] = "revoked".into();
    }

    shop.till.end(Signal::TERM);
    shop.podman.run(&["rm", "--all", "--force", "--time", "0"]);
    std::fs::remove_dir_all(shop.till.dir.join(&format!("state/default.{}", shop.id))).unwrap();
    shop.site.stop(Signal::TERM);
    shop.site.stop_nats(0);
    std::fs::remove_dir_all(shop.site.key("nats-data")).unwrap();
    shop.site.start_nats(0);

    shop.site.fleetctl = NEW.fleetctl;
    assert_eq!(shop.json("get deployments -o json"), Value::Array(Vec::new()));
    shop.site.ctl(&["restore", &backup]).ok();
    assert_kept(TOKENS, &tokens, &shop.json(TOKENS), Compare::Values);
    shop.site.start_hub();
    shop.till.restart();
    shop.wait_serving("two");
    shop.ctl("wait deployment/shop");
    used.assert_whole();
}
