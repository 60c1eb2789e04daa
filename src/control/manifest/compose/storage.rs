//! A service's volumes, configs, secrets and devices.

use super::{Project, only, only_values};
use crate::config::document::{Field, Table};
use crate::control::manifest::fields::{self, flag, string};
use crate::protocol::names::SecretName;
use crate::protocol::spec::{Container, DeviceNode, File, Mount, Size, template};
use crate::sys::text::quote;
use std::path::Path;

pub(super) fn check_declarations(root: &Table<'_>) {
    let all = |section| root.section(section).entries().map(|(_, field)| field).collect::<Vec<_>>();
    for volume in all("volumes") {
        only_values(&only(&volume, &["name", "external", "driver"]), "driver", &["local"]);
    }
    all("configs")
        .iter()
        .for_each(|config| drop(only(config, &["file", "content", "environment"])));
    all("secrets")
        .iter()
        .for_each(|secret| drop(only(secret, &["file", "environment", "external", "name"])));
}

/// What the top-level `section` says of `name`.
fn declared<'a>(
    project: &Project<'a, '_>,
    section: &str,
    name: &str,
    user: &Field<'_>,
) -> Option<Table<'a>> {
    let found = project.root.section(section).get(name).map(|field| field.map());
    found
        .or_else(|| user.fail(format_args!("{} is not among the top-level {section}", quote(name))))
}

pub(super) fn volume(
    project: &mut Project<'_, '_>,
    container: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let (source, target, mut options) =
        match field.scalar().map(|short| template::split(short, ':')).as_deref() {
            Some([target]) => ("", *target, Vec::new()),
            Some([source, target]) if !source.is_empty() => (*source, *target, Vec::new()),
            Some([source, target, options]) if !source.is_empty() => {
                (*source, *target, options.split(',').collect())
            }
            Some(_) => return field.fail("write a volume like data:/var/lib/app"),
            None => long_volume(container, field)?,
        };
    // These only tune Docker Desktop's file sharing.
    options.retain(|option| !["cached", "delegated", "consistent"].contains(option));
    if let Some(propagation) = options.iter().find(|option| ["shared", "existing"].contains(option))
    {
        return field.fail(format_args!("the option {propagation} is not supported"));
    }
    let mut source = source.to_owned();
    if source.starts_with('~') {
        return field.fail("~ would be this machine's home; give the whole path on the device");
    } else if source.starts_with('.') {
        source = relative(project, container, field, &source, target, options.contains(&"ro"))?;
    } else if !source.is_empty() && !source.starts_with('/') {
        let declaration = declared(project, "volumes", &source, field)?;
        let external = declaration.get("external");
        let old_form = external
            .as_ref()
            .filter(|field| field.is_table())
            .and_then(|field| field.map().get("name"));
        let name = old_form.or(declaration.get("name")).and_then(|field| string(&field));
        match external.is_some_and(|field| field.is_table() || flag(&field)) {
            true => options.push("existing"),
            false => options.extend(name.is_some().then_some("shared")),
        }
        source = name.unwrap_or(source);
    }
    let mount = field.check(Mount::new(&source, target, options))?;
    // A manifest drops such a space, so a later patch would move the volume.
    if mount.to_string().ends_with(char::is_whitespace) {
        return field.fail(format_args!("{} ends in a space; is a variable unset?", quote(target)));
    }
    container.volumes.push(mount);
    Some(())
}

/// The source, target and options. A tmpfs is dealt with here.
fn long_volume<'a>(
    container: &mut Container,
    field: &Field<'a>,
) -> Option<(&'a str, &'a str, Vec<&'a str>)> {
    let table = only(
        field,
        &["type", "source", "target", "read_only", "bind", "volume", "tmpfs", "consistency"],
    );
    only_values(&table, "type", &["volume", "bind", "tmpfs"]);
    let target = table.require("target", "name the path in the container")?.text()?;
    let mut options =
        Vec::from_iter(table.get("read_only").is_some_and(|field| flag(&field)).then_some("ro"));
    let bind = table.get("bind").map(|bind| only(&bind, &["selinux", "create_host_path"]));
    options.extend(bind.and_then(|bind| bind.get("selinux")?.text()));
    table
        .get("volume")
        .iter()
        .for_each(|volume| only_values(&only(volume, &["nocopy"]), "nocopy", &["false"]));
    if table.get("type").and_then(|kind| kind.scalar()) != Some("tmpfs") {
        return Some((
            table.get("source").map_or(Some(""), |field| field.text())?,
            target,
            options,
        ));
    }
    let size = table.get("tmpfs").and_then(|tmpfs| only(&tmpfs, &["size"]).get("size")?.parse());
    let size = size.map(|Size(bytes)| format!("size={bytes}"));
    let options: Vec<&str> = options.into_iter().chain(size.as_deref()).collect();
    let separator = if options.is_empty() { "" } else { ":" };
    container.tmpfs.push(format!(
        "{}{separator}{}",
        fields::target(field, target)?,
        options.join(",")
    ));
    None
}

/// Carries what is at a relative path. If there is nothing, it is a place for data, and this
/// gives a volume's name for it.
fn relative(
    project: &mut Project<'_, '_>,
    container: &mut Container,
    field: &Field<'_>,
    source: &str,
    target: &str,
    read_only: bool,
) -> Option<String> {
    let path = project.folder.join(source).components().collect::<std::path::PathBuf>();
    let kept = |entry: &std::fs::DirEntry| {
        ![".gitkeep", ".keep", ".gitignore"].iter().any(|name| entry.file_name() == *name)
    };
    let is_empty =
        std::fs::read_dir(&path).is_ok_and(|entries| !entries.flatten().any(|entry| kept(&entry)));
    let like_a_file = Path::new(source).extension().is_some_and(|end| end != "d");
    if !read_only && (is_empty || (!path.exists() && !like_a_file)) {
        let words = source
            .split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
            .filter(|word| !word.is_empty());
        let name = ["local"].into_iter().chain(words).collect::<Vec<_>>().join("-");
        project.note(
            field,
            format!("{source} holds no files, so each device gets the volume {name} for it"),
        );
        return Some(name);
    }
    field.check(project.draft.carrier.carry(
        container,
        &path,
        &fields::target(field, target)?,
        false,
    ))?;
    if !read_only {
        project.note(
            field,
            format!(
                "{source} is sent to devices and mounted read-only; for data, use a named volume"
            ),
        );
    }
    None
}

/// A config's or secret's name, its target if given, and whether it is executable.
fn reference<'a>(field: &Field<'a>) -> Option<(&'a str, Option<&'a str>, Option<bool>)> {
    if !field.is_table() {
        return Some((field.text()?, None, None));
    }
    let table = only(field, &["source", "target", "mode"]);
    let executable = table.get("mode").and_then(|mode| {
        let bits = u32::from_str_radix(mode.text()?.trim_start_matches("0o"), 8)
            .ok()
            .filter(|bits| bits & 0o004 != 0);
        bits.map(|bits| bits & 0o100 != 0)
            .or_else(|| mode.fail("only modes that all can read are supported, such as 0444"))
    });
    Some((
        table.require("source", "name it")?.text()?,
        table.get("target").and_then(|field| field.text()),
        executable,
    ))
}

pub(super) fn config(
    project: &mut Project<'_, '_>,
    container: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let (name, target, executable) = reference(field)?;
    let target = fields::target(field, &format!("/{}", target.unwrap_or(name)))?;
    let declaration = declared(project, "configs", name, field)?;
    if let Some(file) = declaration.get("file") {
        file.check(project.draft.carrier.carry(container, &file.path()?, &target, false))?;
    } else {
        let text = match declaration.get("environment") {
            Some(variable) => project
                .variables
                .values
                .get(variable.text()?)
                .cloned()
                .or_else(|| variable.fail("that is not set"))?,
            None => string(&declaration.require("content", "give that, or a file")?)?,
        };
        container
            .files
            .insert(target.clone(), File { text: Some(text), template: true, ..File::default() });
    }
    container.files.get_mut(&target)?.executable = executable?;
    Some(())
}

/// A secret's value never goes into a spec, so the fleet's secret of that name stands in for it.
pub(super) fn secret(
    project: &mut Project<'_, '_>,
    field: &Field<'_>,
) -> Option<(String, SecretName)> {
    let (key, target, _) = reference(field)?;
    let declaration = declared(project, "secrets", key, field)?;
    let name: SecretName =
        declaration.get("name").map_or_else(|| field.check(key.parse()), |name| name.parse())?;
    if let Some(file) = declaration.get("file") {
        let command = format!("fleetctl secret set {name} --from-file {}", file.path()?.display());
        project.note(
            &file,
            format!("not read; devices get the fleet's secret, which `{command}` sets"),
        );
    } else if let Some(variable) = declaration.get("environment") {
        project.note(
            &variable,
            format!(
                "not read; devices get the fleet's secret, which `fleetctl secret set {name}` sets"
            ),
        );
    }
    let path = Path::new("/run/secrets").join(target.unwrap_or(key));
    Some((fields::target(field, &path.to_string_lossy())?.to_string(), name))
}

pub(super) fn device(field: &Field<'_>) -> Option<DeviceNode> {
    if !field.is_table() {
        return field.parse();
    }
    let table = only(field, &["source", "target", "permissions"]);
    table.require("source", "name the device")?;
    let parts = ["source", "target", "permissions"]
        .map(|key| table.get(key).and_then(|field| field.text()));
    field.check(parts.into_iter().flatten().collect::<Vec<_>>().join(":").parse())
}
