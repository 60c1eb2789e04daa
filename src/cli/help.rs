//! The top page of `--help`, with the commands grouped by task. clap has headings only for flags.

use clap::Subcommand;
use std::fmt::Write;

const GROUPS: [(&str, &[&str]); 8] = [
    ("Get started", &["dev", "init", "install", "context"]),
    (
        "Deploy",
        &[
            "apply",
            "diff",
            "rollout",
            "scale",
            "autoscale",
            "set",
            "patch",
            "secret",
            "delete",
            "export",
        ],
    ),
    (
        "Look and debug",
        &["get", "describe", "logs", "exec", "cp", "top", "ping", "ssh", "port-forward", "connect"],
    ),
    ("Manage devices", &["label", "var", "drain", "pause", "uncordon", "reboot", "upgrade"]),
    ("Manage access", &["device", "token", "oidc", "operator", "key", "whoami", "audit"]),
    ("Run the fleet", &["serve", "controller", "backup", "restore", "gc", "render"]),
    ("Automate", &["wait", "observe", "act"]),
    ("Other", &["completions"]),
];

pub(super) fn template<T: Subcommand>() -> String {
    let all = T::augment_subcommands(clap::Command::new(""));
    let heading = all.get_styles().get_header();
    let literal = all.get_styles().get_literal();
    let width = all.get_subcommands().map(|one| one.get_name().len()).max().unwrap_or(0);
    let mut page = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (title, names) in GROUPS {
        let _ = writeln!(page, "\n{heading}{title}:{heading:#}");
        for command in names.iter().filter_map(|name| all.find_subcommand(name)) {
            let name = command.get_name();
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(page, "  {literal}{name:width$}{literal:#}  {about}");
        }
    }
    format!(
        "{page}\n{heading}Options:{heading:#}\n{{options}}\n\n`fleetctl help COMMAND` describes one command.\n"
    )
}
