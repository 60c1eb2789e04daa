use super::*;
use serde_json::{Value, json};

/// A real Chromium, through WebDriver. It can resolve no name, so a page that needs another host fails.
pub struct Browser {
    agent: ureq::Agent,
    session: String,
    _driver: Process,
    _profile: Dir,
}

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ARROW_RIGHT: &str = "\u{e014}";

impl Browser {
    pub fn start() -> Self {
        let (port, profile) = (free_port(), Dir::new());
        let driver = Process::spawn(
            command("chromedriver", &[&format!("--port={port}")])
                .env("HOME", profile.path())
                .env("TMPDIR", profile.path()),
        );
        driver.wait_stdout("started successfully");
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(DEADLINE))
            .build()
            .into();
        let mut browser = Self {
            agent,
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
            _profile: profile,
        };
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "ALL" } });
        let made = browser.call("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser.set_screen(1280, 900, false);
        browser
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let mut response = self
            .agent
            .post(format!("{}{path}", self.session))
            .content_type("application/json")
            .send(body.to_string())
            .unwrap();
        let text = response.body_mut().with_config().limit(u64::MAX).read_to_string().unwrap();
        assert!(response.status().is_success(), "{path}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    pub fn devtools(&self, command: &str, params: Value) -> Value {
        self.call("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    pub fn set_screen(&self, width: u32, height: u32, is_dark: bool) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500 }),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": if is_dark { "dark" } else { "light" } }] }),
        );
    }

    pub fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url }));
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn count(&self, selector: &str) -> u64 {
        self.eval(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    pub fn text(&self) -> String {
        self.eval("document.body.innerText").as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_text(&self, text: &str) {
        wait_until(&format!("{text:?} on the page"), || self.text().contains(text));
    }

    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.call("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": Value::from_iter(strokes) }] }));
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.call("/element", json!({ "using": "css selector", "value": selector }));
        self.call(
            &format!(
                "/element/{}/click",
                found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
            ),
            json!({}),
        );
    }

    /// Errors and refusals of the content policy since the last call, but not failed requests.
    pub fn complaints(&self) -> Vec<Value> {
        let all = self.call("/se/log", json!({ "type": "browser" }));
        all.as_array().unwrap().iter().filter(|line| line["source"] != "network").cloned().collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let shown = self
                .agent
                .post(format!("{}/execute/sync", self.session))
                .send(r#"{"script":"return document.body.innerText.slice(0, 2000)","args":[]}"#);
            eprintln!(
                "--- page\n{:?}",
                shown.map(|mut response| response.body_mut().read_to_string())
            );
        }
        let _ = self.agent.delete(&self.session).call();
    }
}
