//! The new programs take each subcommand, flag and choice that the old ones took.
//!
//! Only the old help is read, so the new one may be laid out in any way. Every line that is tried
//! ends in `--help`, and so does nothing.

use crate::harness::*;
use crate::{NEW, OLD, RELEASED_SOURCE};
use std::collections::BTreeSet;

/// What a program makes of some arguments.
#[derive(Debug, PartialEq)]
enum Verdict {
    Taken,
    NeedsValue,
    Refused,
}

fn ask(program: &str, words: &str) -> Outcome {
    // The harness's `run` would sleep through most of these thousands of short runs.
    let mut limited = command("timeout", &["30", program]);
    // Twice, since `--password` takes even `--help` for its value.
    let output = limited.args(words.split_whitespace()).args(["--help"; 2]).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    Outcome { code: output.status.code(), out, err }
}

fn verdict(program: &str, words: &str) -> Verdict {
    match ask(program, words) {
        Outcome { code: Some(0), .. } => Verdict::Taken,
        Outcome { err, .. } if err.contains("a value is required") => Verdict::NeedsValue,
        _ => Verdict::Refused,
    }
}

/// The first word of each line under "Commands:".
fn subcommands(help: &str) -> Vec<&str> {
    let section = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = section.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").collect()
}

/// Each flag alone, and with each value that the help lists for it.
fn flags(help: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut last = "";
    for line in help.lines().map(str::trim) {
        let words = line.split([',', ' ']).filter(|word| !word.is_empty());
        for flag in words.take_while(|word| word.starts_with('-') && word.len() > 1) {
            last = flag.trim_end_matches("...");
            found.push(last.to_owned());
        }
        let in_line =
            line.split_once("[possible values: ").and_then(|(_, rest)| rest.split_once(']'));
        let on_its_own = line.strip_prefix("- ").and_then(|rest| rest.split(':').next());
        if let Some(values) = in_line.map(|(values, _)| values).or(on_its_own) {
            found.extend(values.split(", ").map(|value| format!("{last} {value}")));
        }
    }
    found
}

/// Help leaves aliases out, so these are the quoted words on the source's lines that declare any.
fn aliases(attribute: &str) -> BTreeSet<String> {
    let pattern = format!(r"#\[{attribute}\(.*(alias|hide)");
    let lines = run(command("grep", &["-rhE", &pattern, "src"]).current_dir(RELEASED_SOURCE)).ok();
    let quoted = lines.lines().flat_map(|line| line.split('"').skip(1).step_by(2));
    quoted.filter(|word| !word.contains(' ')).map(String::from).collect()
}

/// Every line to try on a program, from its help.
fn lines(program: &str) -> BTreeSet<String> {
    let hidden_commands = aliases("command");
    let hidden_flags = aliases("arg");
    let mut lines = BTreeSet::new();
    let mut paths = vec![String::new()];
    while let Some(path) = paths.pop() {
        let help = ask(program, &path).ok();
        // Every subcommand has the same connection flags. Two try them all, and the rest try one.
        let (own, shared) = help.split_once("\nConnection:").unwrap_or((&help, ""));
        let most = if ["", " get devices"].contains(&path.as_str()) { usize::MAX } else { 1 };
        let (shared, later) = shared.split_once("\n\n").unwrap_or((shared, ""));
        let mut words = flags(&format!("{own}\n{later}"));
        words.extend(flags(shared).into_iter().take(most));
        words.extend(hidden_flags.iter().map(|name| format!("--{name}")));
        let subcommands = subcommands(&help);
        if !subcommands.is_empty() {
            words.extend(hidden_commands.iter().cloned());
        }
        paths.extend(subcommands.iter().map(|name| format!("{path} {name}")));
        lines.extend(words.iter().map(|word| format!("{path} {word}")));
        lines.insert(path);
    }
    lines
}

/// The lines that `old` takes, and `new` doesn't take alike.
fn lost(lines: &BTreeSet<String>, old: &str, new: &str) -> Vec<String> {
    let is_lost = |line: &&String| {
        let before = verdict(old, line);
        before != Verdict::Refused && verdict(new, line) != before
    };
    // Should a line be carried out after all, it finds no server.
    Namespace::new().enter(|| lines.iter().filter(is_lost).cloned().collect())
}

#[test]
fn fleetctl_takes_all_that_it_took() {
    let lines = lines(OLD.fleetctl);
    for line in
        [" rollout history --revision", " get devices --output wide", " get po", " apply --waves"]
    {
        assert!(lines.contains(line), "{line} was not found");
    }
    assert_eq!(lost(&lines, OLD.fleetctl, NEW.fleetctl), [""; 0]);
}

#[test]
fn the_agent_takes_all_that_it_took() {
    assert_eq!(lost(&lines(OLD.agent), OLD.agent, NEW.agent), [""; 0]);
}

#[test]
fn a_program_that_lacks_a_subcommand_a_flag_or_an_alias_is_found_out() {
    let lost = lost(&lines(OLD.agent), OLD.agent, NEW.fleetctl);
    for line in [" doctor", " --config", " -c", " --log-format json", " --input"] {
        assert!(lost.iter().any(|one| one == line), "{line} is not among {lost:?}");
    }
}
