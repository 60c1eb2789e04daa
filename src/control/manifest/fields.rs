//! The values that manifests and Compose files write alike.

use crate::config::document::{Field, Table, Value};
use crate::protocol::rollout::{self, Policy};
use crate::protocol::spec::{Container, ContainerPath, KeepLogs, Limit, Restart, UpdateLock};
use crate::sys::text::quote;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

pub(super) const RESTARTS: [(&str, Restart); 5] = [
    ("always", Restart::Always),
    ("unless-stopped", Restart::Always),
    ("on-failure", Restart::OnFailure),
    ("never", Restart::Never),
    ("no", Restart::Never),
];

pub(super) const POLICY_KEYS: &[&str] = &["waves", "max_failures", "deadline"];

pub(super) fn policy(field: &Field<'_>) -> Policy {
    let table = field.table(POLICY_KEYS);
    let waves =
        table.require("waves", "add some, such as [\"1\", \"10%\", \"100%\"]").and_then(|field| {
            let given: Vec<_> = field.list().iter().map(Field::parse).collect();
            field.check(rollout::complete(given.into_iter().collect::<Option<_>>()?))
        });
    Policy {
        waves: waves.unwrap_or_default(),
        max_failures: table.get("max_failures").and_then(|field| field.number()).unwrap_or(0),
        deadline: table.get("deadline").and_then(|field| field.parse()),
    }
}

pub(super) fn string(field: &Field<'_>) -> Option<String> {
    field.text().map(Into::into)
}

pub(super) fn flag(field: &Field<'_>) -> bool {
    field.boolean().unwrap_or_default()
}

pub(super) fn each<'a, T, C: FromIterator<T>>(
    field: &Field<'a>,
    read: impl FnMut(&Field<'a>) -> Option<T>,
) -> C {
    field.list().iter().filter_map(read).collect()
}

/// A table whose keys are names.
pub(super) fn named<'a, K, T>(
    field: &Field<'a>,
    mut read: impl FnMut(&K, &Field<'a>) -> Option<T>,
) -> BTreeMap<K, T>
where
    K: FromStr<Err: Display> + Ord,
{
    let entries =
        field.map().entries().collect::<Vec<_>>().into_iter().filter_map(|(key, value)| {
            let name = value.check(key.parse())?;
            read(&name, &value).map(|item| (name, item))
        });
    entries.collect()
}

/// A table of names, or a list of them, whose items have no settings.
pub(super) fn named_or_listed<'a, K, T>(
    field: &Field<'a>,
    mut read: impl FnMut(&K, Option<&Field<'a>>) -> Option<T>,
) -> BTreeMap<K, T>
where
    K: FromStr<Err: Display> + Ord,
{
    match field.is_table() {
        true => named(field, |name, value| read(name, Some(value))),
        false => each(field, |item| {
            item.parse().and_then(|name| read(&name, None).map(|value| (name, value)))
        }),
    }
}

/// A table, or a list of `KEY=VALUE`. A key without a value has `None`.
pub(super) fn pairs<'a>(
    field: &Field<'a>,
    separators: &[char],
) -> Vec<(String, Option<String>, Field<'a>)> {
    if !field.is_table() {
        return each(field, |item| {
            let text = item.text()?;
            let (key, value) = text
                .split_once(separators)
                .map_or((text, None), |(key, value)| (key, Some(value.into())));
            Some((key.into(), value, item.clone()))
        });
    }
    let mut all = Vec::new();
    for (key, value) in field.map().entries() {
        match &value.node.value {
            // TOML makes a table of an unquoted key with dots.
            Value::Table(_) => all.extend(
                pairs(&value, separators)
                    .into_iter()
                    .map(|(rest, text, at)| (format!("{key}.{rest}"), text, at)),
            ),
            Value::Null => all.push((key.into(), None, value)),
            _ => all.extend(string(&value).map(|text| (key.into(), Some(text), value))),
        }
    }
    all
}

/// [`pairs`] that all have values.
pub(super) fn settings(field: &Field<'_>, separators: &[char]) -> BTreeMap<String, String> {
    let pairs = pairs(field, separators).into_iter();
    pairs
        .filter_map(|(key, value, at)| {
            Some((
                key.clone(),
                value.or_else(|| at.fail(format_args!("{} has no value", quote(&key))))?,
            ))
        })
        .collect()
}

/// Host names with their addresses.
pub(super) fn hosts(field: &Field<'_>) -> BTreeMap<String, String> {
    let hosts = settings(field, &['=', ':']).into_iter();
    hosts.map(|(name, address)| (name, address.trim_matches(['[', ']']).into())).collect()
}

/// A list of arguments, or one text to split as a shell would.
pub(super) fn arguments(field: &Field<'_>) -> Vec<String> {
    match field.scalar() {
        // A # inside a command is no comment.
        Some(line) => match shlex::split(&line.replace('#', "\u{e000}")) {
            Some(words) => words.iter().map(|word| word.replace('\u{e000}', "#")).collect(),
            None => field.fail("a quote is not closed").unwrap_or_default(),
        },
        None => each(field, string),
    }
}

pub(crate) fn shell(line: &str) -> Vec<String> {
    ["/bin/sh", "-c", line].map(String::from).into()
}

pub(super) fn target(field: &Field<'_>, path: &str) -> Option<ContainerPath> {
    field.check(ContainerPath::tidy(path))
}

/// `PATH[:OPTIONS]`.
pub(super) fn tmpfs(field: &Field<'_>) -> Option<String> {
    let given = field.text()?;
    let (path, options) = given.split_at(given.find(':').unwrap_or(given.len()));
    Some(format!("{}{options}", target(field, path)?))
}

/// The `uid` and `gid` options of a tmpfs that aren't root's or the container's user's.
pub(super) fn foreign_owners<'a>(
    one: &'a Container,
    tmpfs: &'a str,
) -> impl Iterator<Item = &'a str> {
    let user = one.user.as_deref().unwrap_or("0");
    let (uid, gid) = user.split_once(':').unwrap_or((user, user));
    let options = tmpfs.split_once(':').into_iter().flat_map(|(_, all)| all.split(','));
    options.filter(move |option| match option.split_once('=') {
        Some(("uid", id)) => id != "0" && id != uid,
        Some(("gid", id)) => id != "0" && id != gid,
        _ => false,
    })
}

pub(super) fn ulimits(field: &Field<'_>) -> BTreeMap<String, Limit> {
    named(field, |_, value| {
        if !value.is_table() {
            return value.parse();
        }
        let table = value.table(&["soft", "hard"]);
        let [soft, hard] = ["soft", "hard"].map(|key| table.require(key, "give both")?.text());
        value.check(format!("{}:{}", soft?, hard?).parse())
    })
}

/// A signal's number on Linux, from that or its name.
pub(super) fn signal(field: &Field<'_>) -> Option<u8> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
        CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    const RTMIN: u8 = 34;
    let given = field.text()?.trim().to_uppercase();
    let name = given.trim_start_matches("SIG");
    let named = match name.strip_prefix("RTMIN") {
        Some("") => Some(RTMIN),
        Some(offset) => offset.parse().ok().and_then(|offset| RTMIN.checked_add(offset)),
        None => NAMES.split(' ').zip(1..).find(|(own, _)| *own == name).map(|(_, number)| number),
    };
    named
        .or(given.parse().ok())
        .or_else(|| field.fail("give a signal such as \"SIGINT\", or its number"))
}

/// Whether images come through the fleet.
pub(super) fn delivery(table: &Table<'_>) -> bool {
    let choices = [("registry", false), ("fleet", true)];
    table.get("delivery").and_then(|field| field.choice(&choices)).unwrap_or_default()
}

/// `true`, `false`, or a table with these keys.
fn switched<'a>(field: &Field<'a>, keys: &[&str]) -> Option<Option<Table<'a>>> {
    match field.scalar() {
        _ if field.is_table() => Some(Some(field.table(keys))),
        Some(value) if value.starts_with(|c: char| c.is_ascii_digit()) => {
            field.fail(format_args!("write true, or {{ {} = … }}", keys[0]))
        }
        _ => field.boolean()?.then_some(None),
    }
}

pub(super) fn keep_logs(table: &Table<'_>) -> Option<KeepLogs> {
    let settings = switched(&table.get("keep_logs")?, KeepLogs::KEYS)?;
    let rate = settings.and_then(|table| table.get("rate"));
    Some(KeepLogs {
        rate: rate.and_then(|field| field.check(field.text()?.trim_end_matches("/s").parse())),
    })
}

/// Reads `schedule` and `update_lock`.
pub(super) fn timing(table: &Table<'_>, container: &mut Container) {
    container.schedule = table.get("schedule").and_then(|field| field.parse());
    container.update_lock = table
        .get("update_lock")
        .and_then(|field| switched(&field, UpdateLock::KEYS))
        .map(|settings| UpdateLock {
            max_wait: settings.and_then(|table| table.get("max_wait")?.parse()),
        });
}
