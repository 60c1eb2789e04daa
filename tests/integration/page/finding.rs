//! Getting to a device, and to what happened to it.

use super::{at_both_widths, open, tab_to};
use crate::harness::*;
use serde_json::json;

#[test]
fn the_focus_the_scroll_and_the_search_do_what_a_reader_expects() {
    Namespace::new().enter(|| {
        let nats = Nats::start();
        nats.devices();
        let mut wire = Wire::connect(&nats);
        for number in 10..70 {
            let (site, arch) = if number < 13 { ("paris", "arm64") } else { ("oslo", "amd64") };
            wire.beat(&format!("d{number}"), json!({ "labels": { "site": site, "arch": arch } }));
        }
        let hub = WebHub::start(&nats, &[]);
        let browser = open(&hub, "");
        let rows =
            |count| wait_until(&format!("{count} rows"), || browser.count("tbody tr") == count);
        rows(50);
        tab_to(&browser, "d12");
        wire.beat("d60", json!({ "conditions": [{ "code": "undervoltage" }] }));
        browser.wait_text("1 of 60");
        browser.press(ENTER);
        browser.wait_text("Inventory");
        assert_eq!(browser.eval("location.hash"), "#/device/d12");

        browser.eval("history.back()");
        rows(50);
        assert_eq!(browser.eval("document.activeElement.innerText"), "d12");
        browser.click(".more");
        at_both_widths(&browser, || {
            rows(60);
            browser.eval("scrollTo(0, 99999)");
            let before = browser.eval("scrollY");
            browser.click("td a[href$=d69]");
            browser.wait_text("Inventory");
            browser.eval("history.back()");
            rows(60);
            assert!(before.as_f64() > Some(500.0) && browser.eval("scrollY") == before);
        });

        for (typed, found) in [("site=par", 3), ("amd64", 56), ("site=paris", 3), ("site=rome", 0)]
        {
            browser.eval("document.querySelector('input').select()");
            browser.press(typed);
            rows(found);
        }
    });
}

#[test]
fn all_stored_events_can_be_filtered_and_paged_and_a_devices_outage_is_two_clicks_away() {
    Namespace::new().enter(|| {
        let nats = Nats::start();
        let mut agent = Agent::start(&config("till", &nats.url(), ""));
        nats.wait_status("till", "online");
        let mut wire = Wire::connect(&nats);
        let mut tell = |device: &str, level, deployment, message: String| {
            let event = json!({ "level": level, "reason": "test", "deployment": deployment, "message": message });
            wire.publish(&format!("fleet.default.up.event.{device}"), event.to_string());
        };
        tell("till", "warning", "shop", "the oldest warning".into());
        (0..150).for_each(|number| tell("till", "info", "other", format!("chatter {number}.")));
        (0..900).for_each(|number| tell(&format!("d{}", number % 9), "info", "other", "noise".into()));
        let hub = WebHub::start(&nats, &[]);
        let browser = open(&hub, "");
        browser.wait_text("Nothing is wrong");
        agent.end(Signal::KILL);
        browser.wait_text("needs attention");
        agent.restart();
        browser.wait_text("Nothing is wrong");

        browser.click("td a");
        at_both_widths(&browser, || {
            for text in ["device-offline", "it is back after", "The latest 20 events"] {
                browser.wait_text(text);
            }
        });
        browser.click(".pages a");
        browser.wait_text("device till ×");
        assert!(browser.count("tbody tr") == 100 && !browser.text().contains("noise"));
        browser.click("a[data-key=older]");
        at_both_widths(&browser, || browser.wait_text("the oldest warning"));

        browser.click("nav a[href='#/events']");
        browser.wait_text("100 of 1,0");
        tab_to(&browser, "only warnings");
        browser.press(ENTER);
        browser.wait_text("the oldest warning");
        browser.press(&format!("/{TAB}shop{ENTER}"));
        browser.wait_text("deployment shop ×");
        wait_until("that one event", || browser.count("tbody tr") == 1);
        browser.press(&format!("!{ENTER}"));
        wait_until("a complaint", || browser.count(".hint") == 1);
        assert_eq!(browser.complaints(), [] as [serde_json::Value; 0]);
    });
}
