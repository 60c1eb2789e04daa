//! A service's volumes.

use super::networks::outer_name;
use super::{Project, given, load, only_values};
use crate::config::document::{Field, Table};
use crate::control::manifest::advanced;
use crate::control::manifest::carry::Tree;
use crate::control::manifest::fields::{self, flag, string};
use crate::control::manifest::folders::{Bind, KEEPERS, Kind};
use crate::protocol::names::{ContainerName, is_word};
use crate::protocol::spec::advanced::PROPAGATIONS;
use crate::protocol::spec::{Container, Mount, Size, Source, template};
use crate::sys::digest;
use crate::sys::text::quote;
use std::path::{Path, PathBuf};

const MAX_MOUNTS: usize = 1000;

/// One item of `volumes`, in either form.
#[derive(Default)]
struct Wish<'a> {
    source: &'a str,
    target: &'a str,
    is_bind: bool,
    /// Compose would create its path.
    creates: bool,
    options: Vec<String>,
}

/// What the top-level `section` says of `name`.
pub(super) fn declared<'a>(
    project: &Project<'a, '_>,
    section: &str,
    name: &str,
    user: &Field<'_>,
) -> Option<Table<'a>> {
    let found = project.root.section(section).get(name).map(|field| field.map());
    found
        .or_else(|| user.fail(format_args!("{} is not among the top-level {section}", quote(name))))
}

/// A config's or secret's name, and its target if given.
pub(super) fn reference<'a>(field: &Field<'a>) -> Option<(&'a str, Option<&'a str>)> {
    if !field.is_table() {
        return Some((field.text()?, None));
    }
    let table = field.map();
    let target = table.get("target").and_then(|field| field.text());
    Some((table.require("source", "name it")?.text()?, target))
}

/// The service's own, and then those of `volumes_from`.
pub(super) fn read<'a>(
    project: &mut Project<'a, '_>,
    name: &ContainerName,
    one: &mut Container,
    table: &Table<'a>,
) {
    for item in table.get("volumes").iter().flat_map(Field::list) {
        wish(one, &item).and_then(|wish| mount(project, name, one, &item, wish));
    }
    for item in table.get("volumes_from").iter().flat_map(Field::list) {
        borrow(project, name, one, &item);
    }
}

fn borrow(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    one: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let text = field.text()?;
    let is_read_only = text.ends_with(":ro");
    let other = text.trim_end_matches(":ro").trim_end_matches(":rw");
    let other = if other.contains(':') { other.into() } else { format!("service:{other}") };
    project.owner(one, field, &other)?;
    let key = project.sibling(&other)?;
    let theirs = project.root.section("services").section(key);
    let items = theirs.get("volumes").map(|field| field.list()).unwrap_or_default();
    let wishes =
        items.iter().filter_map(|item| Some((item, wish(&mut Container::default(), item)?)));
    let wishes = Vec::from_iter(wishes);
    if wishes.is_empty()
        || theirs.get("volumes_from").is_some()
        || wishes.iter().any(|(_, wish)| wish.source.is_empty())
    {
        return field.fail(format_args!("give each volume of {key} a name under its own volumes"));
    }
    project.note(
        field,
        format!("it gets the volumes that {key} lists, and none that only its image has"),
    );
    for (item, mut wish) in wishes {
        let target = fields::target(item, wish.target)?;
        wish.options.extend(is_read_only.then(|| "ro".into()));
        if one.volumes.iter().all(|own| own.target != target) {
            mount(project, name, one, item, wish);
        }
    }
    Some(())
}

/// A tmpfs is dealt with here.
fn wish<'a>(one: &mut Container, field: &Field<'a>) -> Option<Wish<'a>> {
    let Some(short) = field.scalar() else { return long_form(one, field) };
    let (source, target, options) = match template::split(short, ':')[..] {
        [target] => ("", target, ""),
        [source, target] if !source.is_empty() => (source, target, ""),
        [source, target, options] if !source.is_empty() => (source, target, options),
        _ => return field.fail("write a volume like data:/var/lib/app"),
    };
    let options = options.split(',').filter(|one| !one.is_empty()).map(Into::into).collect();
    Some(Wish {
        source,
        target,
        is_bind: source.starts_with(['.', '/', '~']),
        creates: true,
        options,
    })
}

fn long_form<'a>(one: &mut Container, field: &Field<'a>) -> Option<Wish<'a>> {
    let table = field.map();
    only_values(&table, "type", &["volume", "bind", "tmpfs"]);
    let (bind, volume) = (table.section("bind"), table.section("volume"));
    let text = |table: &Table<'a>, key| given(table, key).and_then(|field| field.text());
    let is_on = |table: &Table<'_>, key| table.get(key).is_some_and(|field| flag(&field));
    let target = table.require("target", "name the path in the container")?.text()?;
    let mut options = Vec::from_iter(is_on(&table, "read_only").then(|| "ro".to_owned()));
    let kind = text(&table, "type");
    if kind == Some("tmpfs") {
        let tmpfs = table.section("tmpfs");
        let size = given(&tmpfs, "size").and_then(|field| field.parse());
        options.extend(size.map(|Size(bytes)| format!("size={bytes}")));
        let mode = given(&tmpfs, "mode").and_then(|field| mode(&field));
        options.extend(mode.map(|bits| format!("mode={:o}", bits & 0o7777)));
        let separator = if options.is_empty() { "" } else { ":" };
        one.tmpfs.push(format!(
            "{}{separator}{}",
            fields::target(field, target)?,
            options.join(",")
        ));
        return None;
    }
    only_values(&bind, "recursive", &["enabled", "disabled"]);
    options.extend(
        ["selinux", "propagation"].iter().filter_map(|key| text(&bind, key)).map(String::from),
    );
    options.extend((text(&bind, "recursive") == Some("disabled")).then(|| "bind".into()));
    options.extend(is_on(&volume, "nocopy").then(|| "nocopy".into()));
    let part = text(&volume, "subpath").map(|part| load::normal(Path::new(part)));
    options.extend(part.map(|part| format!("subpath={}", part.display())));
    let source = text(&table, "source").unwrap_or_default();
    let is_bind =
        source.starts_with(['.', '/', '~']) || (kind == Some("bind") && !source.is_empty());
    let creates = bind.get("create_host_path").is_none_or(|field| flag(&field));
    Some(Wish { source, target, is_bind, creates, options })
}

/// To YAML, a number is octal only if it starts with 0.
fn mode(field: &Field<'_>) -> Option<u32> {
    let text = field.text()?.trim();
    let bits = u32::from_str_radix(
        text.trim_start_matches("0o"),
        if text.starts_with('0') { 8 } else { 10 },
    );
    bits.ok().or_else(|| field.fail("write a mode like 01777"))
}

fn mount(
    project: &mut Project<'_, '_>,
    name: &ContainerName,
    one: &mut Container,
    field: &Field<'_>,
    mut wish: Wish<'_>,
) -> Option<()> {
    project.mounts += 1;
    if project.mounts > MAX_MOUNTS {
        return field.fail(format_args!("a project has at most {MAX_MOUNTS} mounts"));
    } else if project.is_first_release() {
        wish.is_bind = wish.source.starts_with(['.', '/', '~']);
    }
    let (mut plain, mut further) = (Vec::new(), Vec::new());
    for option in &wish.options {
        match option.as_str() {
            "ro" | "rw" | "z" | "Z" => plain.push(option.as_str()),
            // These only tune Docker Desktop's file sharing, or are the default.
            "cached" | "delegated" | "consistent" | "rprivate" => {}
            "nocopy" if wish.is_bind => {}
            "nocopy" | "bind" => further.push(option.clone()),
            _ if PROPAGATIONS.contains(&&**option) || option.starts_with("subpath=") => {
                further.push(option.clone())
            }
            _ => project
                .note(field, format!("the option {} is ignored, as in Compose", quote(option))),
        }
    }
    let (mut source, mut settings) = (wish.source.to_owned(), Vec::new());
    if !wish.is_bind && !source.is_empty() {
        let volume = named(project, field, wish.source)?;
        (source, settings, wish.creates) = (volume.source, volume.settings, false);
        plain.extend(volume.option);
    }
    let is_relative = wish.is_bind && !source.starts_with('/');
    let mount =
        field.check(Mount::new(if is_relative { "" } else { &source }, wish.target, plain))?;
    // A manifest drops such a space, so a later patch would move the volume.
    if mount.to_string().ends_with(char::is_whitespace) {
        return field
            .fail(format_args!("{} ends in a space; is a variable unset?", quote(wish.target)));
    }
    if let Source::Host(path) = &mount.source {
        note_host_path(project, field, path);
        if wish.creates && !path.starts_with("/dev/") && !path.ends_with(".sock") {
            project.folders.created.push((name.clone(), mount.target.clone()));
        }
    } else {
        let is_for_host =
            |option: &mut String| !option.starts_with("subpath=") && option != "nocopy";
        for option in further.extract_if(.., is_for_host) {
            project.note(
                field,
                format!("the option {option} is ignored; it is for a path on the device"),
            );
        }
    }
    if is_relative {
        let bind = relative(project, name, field, &source, mount.clone())?;
        note_strangers(project, field, &bind);
        project.folders.binds.push(bind);
    }
    for (key, all) in [("mount_options", further), ("volume_options", settings)] {
        all.into_iter().for_each(|item| {
            advanced::push_under(&mut one.advanced, key, mount.target.as_str(), item)
        });
    }
    one.volumes.push(mount);
    Some(())
}

/// A link, or a `..` that passes the project's own folder, makes one folder look like two.
fn note_strangers(project: &mut Project<'_, '_>, field: &Field<'_>, bind: &Bind) {
    let is_stranger = |other: &&Bind| {
        let is_related = other.real.starts_with(&bind.real) || bind.real.starts_with(&other.real);
        is_related && !other.overlaps(bind) && !(other.mount.read_only && bind.mount.read_only)
    };
    if let Some(other) = project.folders.binds.iter().find(is_stranger) {
        let words =
            format!("on a device, {} and {} don't share their files", bind.typed, other.typed);
        project.note(field, words);
    }
}

fn note_host_path(project: &mut Project<'_, '_>, field: &Field<'_>, path: &str) {
    let here = project.folder.join(".").canonicalize().ok().filter(|here| here.parent().is_some());
    if path.ends_with("/docker.sock") {
        project.note(
            field,
            format!("devices run podman; if one lacks {path}, mount /run/podman/podman.sock"),
        );
    } else if here.is_some_and(|here| Path::new(path).starts_with(here)) {
        project
            .note(field, format!("{path} is a path on each device; to send it, start it with ./"));
    }
}

/// A top-level volume, as a manifest names it.
struct Named {
    source: String,
    option: Option<&'static str>,
    /// For podman to mount it with.
    settings: Vec<String>,
}

fn named(project: &Project<'_, '_>, field: &Field<'_>, key: &str) -> Option<Named> {
    let declaration = declared(project, "volumes", key, field)?;
    let (outer, is_external) = outer_name(&declaration);
    let name = outer.as_ref().and_then(string).unwrap_or(key.into());
    if is_external {
        return Some(Named { source: name, option: Some("existing"), settings: Vec::new() });
    }
    only_values(&declaration, "driver", &["local"]);
    let settings = declaration
        .get("driver_opts")
        .map(|field| fields::settings(&field, &['=']))
        .unwrap_or_default();
    let is_bind =
        settings.get("o").is_some_and(|all| all.split(',').any(|one| one.ends_with("bind")));
    if let Some(path) = settings.get("device").filter(|path| is_bind && path.starts_with('/')) {
        let is_read_only = settings["o"].split(',').any(|one| one == "ro");
        return Some(Named {
            source: path.clone(),
            option: is_read_only.then_some("ro"),
            settings: Vec::new(),
        });
    } else if is_bind {
        return declaration
            .get("driver_opts")?
            .fail("give device as a whole path, or mount ./PATH in the service");
    }
    let settings = Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}")));
    // podman can't alter a volume, so one with other settings has another name.
    let source = match settings.is_empty() && is_word(&name, "-_") {
        true => name,
        false => {
            let mark = digest::short(format!("{name} {settings:?}").as_bytes(), 8);
            format!("{}-{mark}", super::word(&name, 54))
        }
    };
    Some(Named { source, option: outer.map(|_| "shared"), settings })
}

fn relative(
    project: &mut Project<'_, '_>,
    container: &ContainerName,
    field: &Field<'_>,
    typed: &str,
    mount: Mount,
) -> Option<Bind> {
    if project.is_sealed {
        return field
            .fail("no file can be read here; use a named volume, or `configs` with `content`");
    }
    let (mut kind, mut tree) = (Kind::Missing, Tree::default());
    // This machine's home is no part of the project, and may hold keys.
    let home = typed.strip_prefix('~').map(|rest| rest.trim_start_matches('/'));
    let normal = load::normal(Path::new(home.unwrap_or(typed)));
    let ups = normal.iter().take_while(|part| *part == "..").count();
    let start = if home.is_some() { "home".into() } else { ups.to_string() };
    let path = Path::new(&start).iter().chain(normal.iter().skip(ups)).collect();
    let source: PathBuf = project.folder.join(typed).components().collect();
    if home.is_none() && source.symlink_metadata().is_ok() {
        let is_keeper =
            |entry: std::fs::DirEntry| KEEPERS.iter().any(|name| entry.file_name() == *name);
        kind = match std::fs::read_dir(&source).map(|entries| entries.flatten().all(is_keeper)) {
            Ok(true) => Kind::Empty,
            _ if source.is_dir() => Kind::Folder,
            _ => Kind::File,
        };
        if kind != Kind::Empty || mount.read_only {
            tree = field.check(project.draft.carrier.tree(&source, &mount.target))?;
        }
    }
    let here = project.folder.join(".").canonicalize().unwrap_or_default();
    let real = match home {
        Some(_) => PathBuf::clone(&path),
        None => source.canonicalize().unwrap_or_else(|_| load::normal(&here.join(typed))),
    };
    let (container, place) = (container.clone(), field.node.place.clone());
    Some(Bind { container, mount, typed: typed.into(), path, real, kind, tree, place })
}

/// podman can give a tmpfs only to the container's own user, so for another it is open to all.
pub(super) fn tmpfs(
    project: &mut Project<'_, '_>,
    one: &Container,
    field: &Field<'_>,
) -> Option<String> {
    let given = fields::tmpfs(field)?;
    if project.is_first_release() || fields::foreign_owners(one, &given).next().is_none() {
        return Some(given);
    }
    let (path, options) = given.split_once(':')?;
    let is_kept =
        |option: &&str| !["uid=", "gid=", "mode="].iter().any(|key| option.starts_with(key));
    let options = Vec::from_iter(options.split(',').filter(is_kept).chain(["mode=1777"]));
    project
        .note(field, format!("podman can't set the owner of {path}, so any user may write there"));
    Some(format!("{path}:{}", options.join(",")))
}
