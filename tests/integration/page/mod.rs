//! The web page, in a real Chromium. Each test has a network of its own, since Chromium drops
//! its requests when another test changes an address of the host.

mod finding;
mod truth;

use crate::harness::*;
use serde_json::json;

fn open(hub: &WebHub, place: &str) -> Browser {
    let browser = Browser::start();
    browser.open(&format!("http://127.0.0.1:{}/{place}", hub.port));
    browser
}

/// Runs `check` at a desktop's width and at a phone's, where nothing may be wider than the screen.
fn at_both_widths(browser: &Browser, check: impl Fn()) {
    for (width, height) in [(390, 844), (1280, 900)] {
        browser.set_screen(width, height, false);
        check();
        let overflow = "[document.documentElement, ...document.querySelectorAll('.card')].some((one) => one.scrollWidth > one.clientWidth)";
        assert_eq!(browser.eval(overflow), false, "at {width} px");
    }
}

/// Presses Tab until the focus is on `text`.
#[track_caller]
fn tab_to(browser: &Browser, text: &str) {
    let is_there = format!(
        "document.activeElement.matches('a, button') && document.activeElement.innerText.startsWith({text:?})"
    );
    let mut presses = (0..300).map(|_| browser.press(TAB));
    assert!(presses.any(|()| browser.eval(&is_there) == true), "Tab never reaches {text:?}");
}

#[test]
fn it_follows_real_devices_and_a_rollout_live_and_says_when_it_has_lost_nats_or_the_hub() {
    Namespace::new().enter(|| {
        let mut rig = Rig::start();
        let (a, mut b) = (rig.device("a", "[labels]\nring = 'lab'"), rig.device("b", ""));
        let release = |commands| manifest("shop", &(script("web", commands) + "network = 'none'"));
        rig.deploy(&release("exec sleep 999"));
        let mut hub = WebHub::start(&rig.nats, &[]);
        let browser = open(&hub, "");
        browser.wait_text("Nothing is wrong with 2 devices");

        rig.apply(
            &release("echo out of cheese; exit 3"),
            &["--waves", "ring=lab", "--timeout", "0s"],
        )
        .fails(1, "no driver");
        for text in [
            "1 of 2 devices needs attention",
            "shop rolled-back",
            "Wave 1ring=lab",
            "not begun",
            "out of cheese",
            "fleetctl rollout resume shop",
        ] {
            browser.wait_text(text);
        }
        assert_eq!((browser.count(".cells .failing"), browser.count(".cells .fine")), (1, 1));
        rig.ctl(&["rollout", "resume", "shop"]).fails(1, "halted");
        browser.wait_text("rollout halted");

        browser.click(".cells a");
        for text in [&a.id, "ring=lab", "Host name", "web running", "workload-rolled-back"] {
            browser.wait_text(text);
        }
        wait_until("the plots", || browser.count(".plot .line[d*=L]") >= 2);
        browser.click("nav a[href='#/deployments']");
        browser.wait_text("2 running");
        browser.click("nav a[href='#/events']");
        browser.wait_text("agent-started");

        browser.click(".brand");
        b.end(Signal::KILL);
        wait_until("the square to change", || browser.count(".cells .offline") == 1);
        rig.ctl(&["delete", "device", &b.id]).ok();
        wait_until("its square to go", || browser.count(".cells a") == 1);
        rig.deploy(&release("exec sleep 999"));
        browser.wait_text("Nothing is wrong with 1 device");
        rig.nats.stop();
        browser.wait_text("The hub has lost NATS");
        rig.nats.resume();
        hub.process.end(Signal::KILL);
        browser.wait_text("The hub does not answer. This is the fleet as it was at");
        assert_has(&browser.text(), &a.id);
        let _hub = WebHub::on(hub.port, &rig.nats, &[]);
        wait_until("the warning to go", || browser.count("#banner[hidden]") == 1);
        assert_eq!(browser.complaints(), [] as [serde_json::Value; 0]);
    });
}

#[test]
fn what_a_device_sends_stays_text_and_the_policy_would_stop_it_if_it_did_not() {
    Namespace::new().enter(|| {
        const MARKUP: &str = "<img src=x onerror=document.title=1><script>document.title=1</script>";
        let nats = Nats::start();
        let (hub, mut wire) = (WebHub::start(&nats, &[]), Wire::connect(&nats));
        hub.wait_json("/api/devices", |_| true);
        let workloads = [
            json!({ "name": "shop", "gen": 1, "state": "degraded", "verdict": "failed", "reason": MARKUP, "spec": MARKUP }),
        ];
        let long = "W".repeat(3000);
        wire.beat("sly", json!({
            "agent_version": MARKUP, "labels": { MARKUP: MARKUP, "__proto__": "x", "long": long }, "inventory": { "hostname": MARKUP, "model": long },
            "conditions": [{ "code": MARKUP, "message": MARKUP }], "workloads": workloads,
        }));
        hub.wait_json("/api/devices/sly", |_| true);
        wire.publish(
            "fleet.default.up.event.sly",
            json!({ "level": "warning", "reason": MARKUP, "message": MARKUP }).to_string(),
        );
        let browser = open(&hub, "");
        browser.set_screen(360, 740, true);
        for (place, least) in [("#/device/sly", 5), ("#/events", 1), ("#/", 0)] {
            browser.open(&format!("http://127.0.0.1:{}/{place}", hub.port));
            wait_until(place, || {
                browser.text().matches(MARKUP).count() >= least
                    && browser.eval("location.hash") == place
                    && browser.count("main h1") == 1
            });
            assert_eq!(browser.count("main img, main script"), 0);
            assert_eq!(
                browser.eval("document.documentElement.scrollWidth"),
                360,
                "{place} is wider than a phone"
            );
        }
        assert_eq!(browser.eval("getComputedStyle(document.body).backgroundColor"), "rgb(15, 18, 23)");
        assert_eq!(browser.complaints(), [] as [serde_json::Value; 0]);
        let attempt = "(() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } })()";
        assert_eq!(browser.eval(attempt), "TypeError");
    });
}

#[test]
fn ten_thousand_devices_are_searched_by_keyboard_behind_a_token_and_the_address_can_be_shared() {
    Namespace::new().enter(|| {
        let (nats, dir, token) = (Nats::start(), Dir::new(), "0123456789/bcdef");
        nats.devices();
        let mut wire = Wire::connect(&nats);
        for number in 0..10_000 {
            let conditions =
                if number % 1000 == 3 { json!([{ "code": "undervoltage" }]) } else { json!([]) };
            wire.beat(&format!("till-{number}"), json!({ "labels": { "site": format!("s{}", number % 20), "rack": number.to_string() }, "conditions": conditions }));
        }
        let hub = WebHub::start(&nats, &["--http-token-file", &dir.write("token", token)]);
        let browser = open(&hub, "#/?by=site");
        browser.wait_text("This hub needs its token");
        browser.press(&format!("wrong{ENTER}"));
        browser.wait_text("That is not the token");
        browser.press(token);
        // As after a visit to another tab.
        browser.eval("document.dispatchEvent(new Event('visibilitychange'))");
        browser.press(ENTER);
        browser.wait_text("10 of 10,000 devices need attention");
        assert_has(&browser.text(), "all at site=s3");
        assert_eq!(
            [".cells a", ".cells", "tbody tr"].map(|selector| browser.count(selector)),
            [10_000, 20, 50]
        );

        browser.press("/site in (s3");
        browser.wait_text("bad selector");
        browser.press(",s4),rack<30");
        wait_until("the four that match", || browser.count(".cells a") == 4);
        let shared = browser.eval("location.href");
        assert!(!shared.to_string().contains(token));

        while browser.eval("document.activeElement.parentElement.className") != "cells" {
            browser.press(TAB);
        }
        // An update must not take the focus away.
        wire.beat("till-3", json!({ "labels": { "site": "s3", "rack": "3" } }));
        browser.wait_text("9 of 10,000");
        browser.press(&format!("{ARROW_RIGHT}{ENTER}"));
        browser.wait_text("Inventory");
        assert_eq!(browser.eval("location.hash"), "#/device/till-23");

        browser.open("about:blank");
        browser.open(shared.as_str().unwrap());
        wait_until("the same four", || browser.count(".cells a") == 4);
        assert_eq!(browser.eval("document.querySelector('input').value"), "site in (s3,s4),rack<30");
        assert_eq!(browser.complaints(), [] as [serde_json::Value; 0]);
    });
}
