//! Reads a manifest's `[host]`.

use super::Draft;
use super::fields::{self, each, flag, string};
use crate::config::document::Field;
use crate::protocol::spec::host::{Confirm, HostFile, Unit};
use crate::protocol::spec::{ContainerPath, Host, template};
use std::collections::BTreeMap;

const UNIT_KINDS: [&str; 9] =
    ["service", "socket", "timer", "path", "mount", "automount", "swap", "target", "slice"];

pub(super) fn read<'a>(draft: &mut Draft<'a>, whole: &Field<'a>) {
    let table = whole.table(Host::KEYS);
    let script = |key| table.get(key).and_then(|field| script(&field));
    // In order, since the spec's hash must not depend on how the file is arranged.
    let mut files = BTreeMap::new();
    for (path, field) in table.section("files").entries() {
        let Some(path) = fields::target(&field, path) else { continue };
        let Some(file) = file(draft, &path, &field) else { continue };
        draft.notes.extend(doubt(&file).map(|words| field.node.place.problem(words)));
        if files.insert(path.to_string(), file).is_some() {
            field.fail::<()>("this path is given twice");
        }
    }
    let host = Host {
        files: files.into_iter().collect(),
        units: table.get("units").iter().flat_map(units).collect(),
        env: table.get("env").iter().flat_map(|field| fields::settings(field, &['='])).collect(),
        run: script("run"),
        check: script("check"),
        undo: script("undo"),
        reboot: table.get("reboot").is_some_and(|field| flag(&field)),
        confirm: table
            .get("confirm")
            .and_then(|field| {
                field.choice(&[("connection", Confirm::Connection), ("check", Confirm::Check)])
            })
            .unwrap_or_default(),
        confirm_within: table.get("confirm_within").and_then(|field| field.parse()),
    };
    draft.host_origin =
        Some(host.flaw().and_then(|(key, _)| table.get(key)).unwrap_or(whole.clone()));
    draft.spec.host = Some(host.into());
}

/// Why a file may not do what its author expects.
fn doubt(file: &HostFile) -> Option<&'static str> {
    let text = file.text.as_deref()?;
    if text.contains("\r\n") {
        return Some("it has Windows line ends, which many programs on a device misread");
    }
    let has_placeholder = text.split("${").skip(1).any(template::is_placeholder);
    (has_placeholder && !file.template)
        .then_some("its placeholders are filled in only with template = true")
}

/// Text for `sh`, or a list of arguments.
fn script(field: &Field<'_>) -> Option<String> {
    let script = match field.scalar() {
        Some(_) => string(field)?,
        None => {
            let words: Vec<_> = each(field, Field::text);
            if words.first().is_some_and(|program| program.contains(' ')) {
                return field.fail("a list is one program and its arguments; write several commands as lines of one text");
            }
            field.check(shlex::try_join(words))?
        }
    };
    match script.trim().is_empty() || script.contains('\0') {
        true => field.fail("give a command"),
        false => Some(script),
    }
}

/// `"/path" = "source"`, or a table.
fn file(draft: &mut Draft<'_>, path: &ContainerPath, field: &Field<'_>) -> Option<HostFile> {
    let mut carry = |source: &Field<'_>| {
        if source.text()?.contains('\n') {
            return source
                .fail("this names a file to send; for its content, write { text = \"…\" }");
        } else if source.path()?.is_dir() {
            return source.fail("this is a folder; name each of its files");
        }
        source.check(draft.carrier.tree(&source.path()?, path))?.files.remove(path)
    };
    if !field.is_table() {
        let carried = carry(field)?;
        let mode = carried.executable.then(|| "0755".into());
        return Some(HostFile {
            text: carried.text,
            base64: carried.base64,
            mode,
            ..HostFile::default()
        });
    }
    let table = field.table(&[&["source", "content"], HostFile::KEYS].concat());
    let text = |key| table.get(key).and_then(|field| string(&field));
    let mut file = HostFile {
        text: text("text").or(text("content")),
        base64: table.get("base64").and_then(|field| field.check(string(&field)?.try_into())),
        secret: table.get("secret").and_then(|field| field.parse()),
        link: text("link"),
        template: table.get("template").is_some_and(|field| flag(&field)),
        mode: text("mode").map(|mode| format!("{:0>4}", mode.trim_start_matches("0o"))),
        owner: text("owner"),
    };
    let mut kinds =
        ["source", "text", "content", "base64"].into_iter().filter_map(|key| table.get(key));
    if let Some(second) = kinds.nth(1) {
        return second.fail("the content is given twice; keep one");
    } else if let Some(source) = table.get("source") {
        let carried = carry(&source)?;
        (file.text, file.base64) = (carried.text, carried.base64);
        file.mode = file.mode.or(carried.executable.then(|| "0755".into()));
    }
    Some(file)
}

/// A list of names, or a table. As for `systemctl`, a name without a kind is a service's.
fn units(field: &Field<'_>) -> BTreeMap<String, Unit> {
    let given = fields::named_or_listed::<String, _>(field, |_, settings| {
        let Some(settings) = settings else { return Some(Unit::default()) };
        if let Some((kind, _)) = settings.map().entries().find(|(key, _)| UNIT_KINDS.contains(key))
        {
            return settings.fail(format_args!("put the whole name in quotes, with its .{kind}"));
        }
        let table = settings.table(Unit::KEYS);
        let path = |item: &Field<'_>| Some(fields::target(item, item.text()?)?.to_string());
        Some(Unit {
            enabled: table.get("enabled").and_then(|field| field.boolean()).filter(|on| !on),
            running: table.get("running").and_then(|field| field.boolean()),
            files: table.get("files").map(|field| each(&field, path)).unwrap_or_default(),
        })
    });
    let whole_name = |name: String| match name.rsplit_once('.') {
        Some((_, kind)) if UNIT_KINDS.contains(&kind) => name,
        _ => name + ".service",
    };
    given.into_iter().map(|(name, unit)| (whole_name(name), unit)).collect()
}
