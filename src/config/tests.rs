use super::*;
use crate::net::nats::{Credentials, SecretSource};
use crate::sys::kernel::tests::tree;
use crate::sys::secret::Secrets;
use proptest::prelude::*;

const HARMONY: &str = include_str!("../../tests/fixtures/harmony.toml");
const MINIMAL: &str = "agent.device_id = \"d\"\nnats.urls = \"nats://h\"\n";

fn load_all(files: &[(&str, &str)]) -> Result<Config, String> {
    let dir = tree(files);
    let loaded = Source::new(&dir.path().join("config.toml")).load();
    loaded
        .map_err(|problems| problems.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

fn load(text: &str) -> Result<Config, String> {
    load_all(&[("config.toml", text)])
}

#[test]
fn harmonys_file_means_what_it_says() {
    let config = load(HARMONY).unwrap();
    assert_eq!(config.device_id.as_str(), "vm-device-00");
    assert!(!config.runtime_enabled);
    assert_eq!(config.heartbeat_interval, Duration::from_secs(30));
    let password = SecretSource::Inline("dev".to_owned().into());
    assert_eq!(config.nats.credentials, Credentials::Password { user: "device".into(), password });
    assert_eq!(Vec::from_iter(config.all_labels().into_keys()), ["arch", "device-id", "e2e", "os"]);
    assert!(load(MINIMAL).unwrap().runtime_enabled);
}

#[test]
fn the_documented_example_is_valid_and_survives_being_written_out() {
    let page = include_str!("../../docs/configuration.md");
    let config = load(page.split("```toml").nth(1).unwrap().split("```").next().unwrap()).unwrap();
    assert_eq!(load(&config.render(Secrets::Included)).unwrap(), config);
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = load(HARMONY).unwrap();
    for variant in [
        format!("\u{feff}{}", HARMONY.replace('\n', "\r\n")),
        HARMONY.replace('\n', "\r"),
        HARMONY.replace('\n', "\n\u{a0}\u{a0}"),
        HARMONY.replace("[\"nats://127.0.0.1:4222\"]", "\"127.0.0.1:4222 \""),
        HARMONY.replace("= false", "= \"false\"\nheartbeat_interval = 30"),
        HARMONY.replace("= false", "= false\nheartbeat_interval = \"30\""),
        HARMONY.replace("\"true\"", "true"),
    ] {
        assert_eq!(load(&variant).as_ref(), Ok(&clean), "{variant}");
    }
}

#[test]
fn labels_keep_their_dots_and_their_spelling() {
    let labels = "[labels]\nexample.com = \"x\"\n\"a.io/b\" = 1.10\nhex = 0x1F\nn = 1_000\nday = 2026-01-02\narch = \"aarch64\"";
    let labels = load(&format!("{MINIMAL}{labels}")).unwrap().all_labels();
    let values =
        ["example.com", "a.io/b", "hex", "n", "day", "arch"].map(|key| labels[key].as_str());
    assert_eq!(values, ["x", "1.10", "0x1F", "1_000", "2026-01-02", "aarch64"]);
}

#[test]
fn each_mistake_has_its_line_cause_and_fix() {
    for (lines, expected) in [
        ("[labels]\na.io/b = \"x\"", "a key with / needs quotes: \"a.io/b\" = …"),
        ("[labels]\nsite = paris", "put text in quotes"),
        ("[labels]\nsite = “paris”", "curly quotes"),
        ("[labels]\n```", "remove the ``` lines"),
        ("[credentials]\nnats_user = \"\"\nnats_pass = \"x\"", "nats_user: the value is empty"),
        ("[credentials]\ntoken = \"\"", "token: the value is empty"),
        ("[labels]\nsite: \"paris\"", "with = rather than :"),
        ("[labels]\nsite = \"new york\"", "labels.site: \"new york\" is not a valid label value"),
        ("[labels]\nsite = [\"a\"]", "expected one value, found a list"),
        ("[labels]\ndevice-id = \"other\"", "not this device's id"),
        ("labels.app = \"a\"\nlabels.app.tier = \"b\"", "put quotes around a key with dots"),
        ("labels.a.b = \"a\"\nlabels.\"a.b\" = \"b\"", "labels.a.b is set twice"),
        ("\nagent.heartbeat_intervall = 1", "did you mean \"heartbeat_interval\"?"),
        ("\n[lables]", "did you mean \"labels\"?"),
        ("\nfleet = \"a\"", "it belongs under [agent]"),
        ("\nagent.heartbeat_interval = 0", "use 100ms to 1day"),
        ("\nagent.heartbeat_interval = \"soon\"", "write it like \"30s\""),
        ("\nagent.allow = [\"host_paths\"]", "did you mean \"host-paths\"?"),
        ("\nagent.fleet = \"a.b\"", "not a valid fleet name"),
        ("\nagent.runtime_enabled = \"maybe\"", "neither true nor false"),
        ("\nhealth.listen = \"nowhere\"", "\":7777\" for all interfaces"),
        (
            "\ncredentials.type = \"kerberos\"",
            "the choices are toml-shared, token, nkey, creds, none, zitadel-jwt, oidc",
        ),
        ("\ncredentials.nats_user = \"u\"", "nats_pass is missing; set it, or nats_pass_file"),
        ("credentials.token = \"t\"\ncredentials.token_file = \"f\"", "keep one"),
        ("credentials.token = \"t\"\ncredentials.creds_file = \"f\"", "keep one kind"),
        ("\ncredentials.nkey = \"SUnonsense\"", "no valid user seed"),
        ("\nnats.tls.key = \"k\"", "a key needs its certificate"),
    ] {
        let error = load(&format!("{MINIMAL}{lines}\n")).unwrap_err();
        assert!(
            error.starts_with("config.toml:4: ") && error.contains(expected),
            "{lines}: {error}"
        );
    }
}

#[test]
fn all_mistakes_are_reported_at_once() {
    let error =
        load("[agent]\ndevice_id = \"a b\"\nfleet = \"\"\n[nats]\nurl = \"x\"").unwrap_err();
    let lines: Vec<&str> = error.lines().map(|line| &line[..13]).collect();
    assert_eq!(lines, ["config.toml:2", "config.toml:3", "config.toml:4", "config.toml:5"]);
}

#[test]
fn fragments_apply_in_name_order() {
    let config = load_all(&[
        ("config.toml", &format!("{HARMONY}example.com = \"main\"\n")),
        ("config.d/20-b.toml", "[labels]\n\"example.com\" = \"b\"\nexample = \"plain\"\n[credentials]\ntype = \"token\"\ntoken_file = \"t\""),
        ("config.d/10-a.toml", "[labels]\nexample.com = \"a\"\n[agent]\nfleet = \"shops\""),
        ("config.d/30-c.toml.bak", "broken"),
        ("config.d/.#lock.toml", "broken"),
    ])
    .unwrap();
    let values = ["e2e", "example", "example.com"].map(|key| config.labels[key].as_str());
    assert_eq!(values, ["true", "plain", "b"]);
    assert_eq!((config.fleet.as_str(), config.device_id.as_str()), ("shops", "vm-device-00"));
    let token = config.nats.credentials.file().unwrap();
    assert!(token.is_absolute() && !token.ends_with("config.d/t"), "{token:?}");
}

#[test]
fn a_mistake_in_a_fragment_names_the_fragment() {
    let files = [("config.toml", HARMONY), ("config.d/x.toml", "[agent]\nfleet = \"*\"")];
    assert!(load_all(&files).unwrap_err().starts_with("config.d/x.toml:2: agent.fleet"));
}

#[test]
fn secrets_appear_in_no_error_listing_or_debug() {
    for lines in [
        "[credentials]\nnats_user = \"u\"\nnats_pass = \"hunter2\"",
        "[credentials]\nnats_user = \"u\"\nnats_pass = hunter2",
        "[credentials]\nnats_user = \"u\"\nnats_pass = \"hunter2",
        "[credentials]\nnats_user = \"u\"\nnats_pass = [\"hunter2\"]",
        "[credentials]\nnats_password = \"hunter2\"",
        "[credentials]\nnkey = \"hunter2\"",
        "[credentials]\ntoken = \"hunter2\"",
        "credentials = \"hunter2\"",
    ]
    .map(|lines| format!("{MINIMAL}{lines}"))
    .into_iter()
    .chain(
        ["u:hunter2@h", "hunter2@h", "u:hunter2@"]
            .map(|u| MINIMAL.replace("//h", &format!("//{u}"))),
    ) {
        let shown =
            load(&lines).map_or_else(|e| e, |config| format!("{config:?}{}", config.effective()));
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let labels: String = (0..30_000).map(|n| format!("k{n} = 1\n")).collect();
    assert!(
        load(&format!("{MINIMAL}[labels]\n{labels}")).unwrap_err().contains("more than 64 labels")
    );
    assert!(load(&"#".repeat(2 << 20)).unwrap_err().contains("limit of 1024 KiB"));
    assert!(load(&format!("a = {}", "[".repeat(100_000))).unwrap_err().contains("not valid TOML"));
    assert!(
        load(&format!("{}a = 1", "a.".repeat(100_000))).unwrap_err().contains("not valid TOML")
    );
}

proptest! {
    #[test]
    fn any_password_survives_being_written_and_read(password in "[ -~\n\r\té]{1,20}") {
        let mut config = load(HARMONY).unwrap();
        let password = SecretSource::Inline(password.into());
        config.nats.credentials = Credentials::Password { user: "u".into(), password };
        prop_assert_eq!(load(&config.render(Secrets::Included)), Ok(config));
    }

    #[test]
    fn a_damaged_file_loads_or_says_why_not(at in 0..HARMONY.len(), cut in 0..9usize, junk in ".{0,3}") {
        let damaged = format!("{}{junk}{}", &HARMONY[..at], HARMONY.get(at + cut..).unwrap_or(""));
        if let Err(error) = load(&damaged) {
            prop_assert!(error.starts_with("config.toml"), "{}", error);
        }
    }
}
