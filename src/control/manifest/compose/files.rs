//! A service's configs and secrets.

use super::networks::outer_name;
use super::storage::{declared, reference};
use super::{Project, given, name};
use crate::config::document::Field;
use crate::control::manifest::fields::{self, string};
use crate::protocol::names::SecretName;
use crate::protocol::spec::{Container, File};
use std::path::Path;

pub(super) fn config(
    project: &mut Project<'_, '_>,
    container: &mut Container,
    field: &Field<'_>,
) -> Option<()> {
    let (name, target) = reference(field)?;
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
    let mode = field.is_table().then(|| given(&field.map(), "mode"))??;
    let text = mode.text()?;
    let bits = u32::from_str_radix(text.trim_start_matches("0o"), 8).or_else(|_| text.parse()).ok();
    let bits = bits.or_else(|| mode.fail("write a mode like 0444"))?;
    if bits & 0o004 == 0 {
        project.note(&mode, "any user in the container can read the file, whatever its mode");
    }
    container.files.get_mut(&target)?.executable = bits & 0o100 != 0;
    Some(())
}

/// A secret's value never goes into a spec, so the fleet's secret of that name stands in for it.
pub(super) fn secret(
    project: &mut Project<'_, '_>,
    field: &Field<'_>,
) -> Option<(String, SecretName)> {
    let (key, target) = reference(field)?;
    let declaration = declared(project, "secrets", key, field)?;
    let outer = outer_name(&declaration).0.map_or(Some(key), |name| name.text())?;
    let name: SecretName = name(field, outer.trim())?;
    let mut note = |at, flags: String| {
        let command = format!("fleetctl secret set {name}{flags}");
        project
            .note(at, format!("not read; devices get the fleet's secret, which `{command}` sets"));
    };
    let (file, variable) = (declaration.get("file"), declaration.get("environment"));
    match (&file, &variable) {
        (Some(file), _) => note(file, format!(" --from-file {}", file.path()?.display())),
        (_, Some(variable)) => note(variable, String::new()),
        _ => {}
    }
    let path = Path::new("/run/secrets").join(target.unwrap_or(key));
    Some((fields::target(field, &path.to_string_lossy())?.to_string(), name))
}
