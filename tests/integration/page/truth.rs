//! Is anything wrong, where, and since when?

use super::{at_both_widths, open, tab_to};
use crate::harness::*;
use serde_json::json;

#[test]
fn stopped_and_dead_agents_are_never_shown_as_fine() {
    Namespace::new().enter(|| {
        let mut nats = Nats::start();
        let start = |number| Agent::start(&config(&format!("d{number}"), &nats.url(), ""));
        let mut agents = Vec::from_iter((0..6).map(start));
        let mut hub = WebHub::start(&nats, &[]);
        let browser = open(&hub, "");
        browser.wait_text("Nothing is wrong with 6 devices");

        hub.process.end(Signal::KILL);
        agents[..4].iter_mut().for_each(|agent| drop(agent.end(Signal::KILL)));
        browser.wait_text("6 devices’ states are unknown");
        assert_eq!(browser.count(".fine"), 0);
        (0..4).for_each(|number| drop(nats.wait_status(&format!("d{number}"), "offline")));
        let hub = WebHub::on(hub.port, &nats, &[]);
        hub.wait_json("/api/devices", |_| true);
        assert_has(&hub.get("/metrics").1, r#"devices{status="offline"} 4"#);
        browser.wait_text("Live");
        assert_has(&browser.text(), "4 of 6 devices need attention");
        assert_has(&browser.text(), "the first for ");

        nats.stop();
        browser.wait_text("2 devices’ states are unknown");
        assert_has(&hub.get("/metrics").1, r#"devices{status="unknown"} 6"#);
        nats.resume();
        browser.wait_text("2 fine");

        agents[4..].iter_mut().for_each(|agent| drop(agent.end(Signal::TERM)));
        at_both_widths(&browser, || browser.wait_text("6 of 6 devices need attention"));
        tab_to(&browser, "d5");
        browser.press(ENTER);
        at_both_widths(&browser, || {
            for text in [
                "its agent was stopped",
                "All figures are from",
                "Inventory as of",
                "device-offline",
            ] {
                browser.wait_text(text);
            }
        });
        assert_eq!(browser.count(".plots.old"), 1);
        assert!(!browser.text().contains("Uptime"));
    });
}

#[test]
fn the_headline_counts_a_rollout_that_is_halted_or_undriven_and_the_card_tells_its_story() {
    Namespace::new().enter(|| {
        let rig = Rig::start();
        let long = "board-0123456789abcdef0123456789";
        let [device, _other] = [(long, "[labels]\nring = 'lab'"), ("b", "")].map(|(id, more)| rig.device(id, more));
        let name = "a-point-of-sale-with-a-very-long-name";
        let release = |commands| manifest(name, &(script("web", commands) + "network = 'none'"));
        let version = || rig.nats.plan()["deployments"][name]["spec"].as_str().unwrap()[..8].to_owned();
        rig.deploy(&release("exec sleep 999"));
        let good = version();
        let hub = WebHub::start(&rig.nats, &[]);
        let browser = open(&hub, "");

        rig.apply(&release("exec sleep 998"), &["--stage"]).ok();
        browser.wait_text("staged");
        rig.ctl(&["rollout", "undo", name]).ok();
        wait_until("the card to go", || browser.count(".deployment") == 0);
        browser.wait_text("Nothing is wrong with 2 devices");

        let crash = release("echo the till has run out of cheese; exit 3");
        rig.apply(&crash, &["--waves", "ring=lab", "--timeout", "0s"]).fails(1, "no driver");
        let bad = version();
        browser.wait_text("1 rollout has no driver");
        browser.wait_text("rolled-back");
        browser.click(&format!("td a[href$='{}']", device.id));
        browser.wait_text("Inventory");
        at_both_widths(&browser, || {
            let widths = "[...document.querySelectorAll('td > .message')].filter((one) => one.innerText.includes('cheese')).map((one) => one.parentElement.offsetWidth)";
            assert!(browser.eval(&format!("{widths}.length > 1 && Math.min(...{widths}) > 150")) == true);
        });

        rig.ctl(&["rollout", "resume", name]).fails(1, "halted");
        browser.click(".brand");
        wait_until("the headline", || browser.eval("document.querySelector('h1').innerText") == "1 rollout has halted");
        assert_eq!(browser.count("h1 .failing"), 1);
        at_both_widths(&browser, || {
            for text in [&format!("Version {bad}"), "in wave 1/2", "out of cheese", &format!("sent back to {good}")] {
                browser.wait_text(text);
            }
        });
        rig.deploy(&release("exec sleep 999"));
        browser.wait_text("Nothing is wrong with 2 devices");
    });
}

#[test]
fn cards_count_every_problem_with_the_worst_first_and_their_filter_stays_visible() {
    Namespace::new().enter(|| {
        let nats = Nats::start();
        nats.devices();
        let mut wire = Wire::connect(&nats);
        let having = |codes: &[&str]| json!({ "conditions": Vec::from_iter(codes.iter().map(|code| json!({ "code": code }))) });
        for letter in 'a'..='n' {
            for copy in 0..2 {
                wire.beat(&format!("{letter}{copy}"), having(&[&format!("kind-{letter}"), "undervoltage"]));
            }
        }
        wire.beat("worst", having(&["tunnel-rejected", "undervoltage"]));
        let hub = WebHub::start(&nats, &[]);
        let browser = open(&hub, "");
        let card = |index| browser.eval(&format!("document.querySelectorAll('.problem')[{index}].innerText")).to_string();
        at_both_widths(&browser, || {
            browser.wait_text("4 more kinds");
            assert_has(&card(0), "tunnel-rejected\\n1 device\\nworst\\nfor over ");
            assert_has(&card(1), "undervoltage\\n29 devices");
        });

        tab_to(&browser, "tunnel-rejected");
        browser.press(ENTER);
        wait_until("only that device", || browser.count("tbody tr") == 1);
        wire.beat("worst", json!({}));
        at_both_widths(&browser, || browser.wait_text("No device matches"));
        tab_to(&browser, "only tunnel-rejected ×");
        browser.press(ENTER);
        wait_until("every device", || browser.count("tbody tr") == 29);
        browser.click(".problem[href*=kinds]");
        wait_until("every kind", || browser.count(".problem") == 15);
    });
}

#[test]
fn a_page_whose_scripts_do_not_load_says_so() {
    Namespace::new().enter(|| {
        let nats = Nats::start();
        let (hub, browser) = (WebHub::start(&nats, &[]), Browser::start());
        let block = |urls| browser.devtools("Network.setBlockedURLs", json!({ "urls": urls }));
        browser.devtools("Network.enable", json!({}));
        block(json!(["*/grid.js"]));
        browser.open(&format!("http://127.0.0.1:{}/", hub.port));
        browser.wait_text("scripts have not loaded");
        block(json!([]));
        browser.click("#stuck a");
        browser.wait_text("No device has reported yet");
        assert_eq!(browser.count("#stuck"), 0);
    });
}

#[test]
fn a_download_shows_its_bytes_on_the_deployment_and_on_the_device() {
    Namespace::new().enter(|| {
        let (nats, dir) = (Nats::start(), Dir::new());
        nats.ctl(&["apply", "-f", &dir.write("app.toml", manifest("app", &script("web", "true")))]).ok();
        let workload = json!({ "name": "app", "gen": nats.plan()["generation"], "state": "pulling", "verdict": "pending" });
        let downloads = json!({ "app": { "done": 12 << 20, "total": 60 << 20 } });
        Wire::connect(&nats).beat("a", json!({ "workloads": [workload], "held": 0, "downloads": downloads }));
        let hub = WebHub::start(&nats, &[]);
        let browser = open(&hub, "#/deployments");
        browser.wait_text("1 pulling (12 MiB downloaded, 48 MiB to go)");
        browser.eval("location.hash = '#/device/a'");
        wait_until("the device's page", || !browser.text().contains("1 pulling"));
        browser.wait_text("12 MiB downloaded, 48 MiB to go");
    });
}
