//! A project's files as one tree: variables filled in, and overrides, `extends` and `include` merged.
//! Relative paths in it start in the project's folder, and each value keeps its file and line.

use super::merge::{self, Keys, child, children, merge, scalar, take};
use super::variables::Variables;
use super::{fates, yaml};
use crate::config::document::{Field, Node, Place, Problem, Problems, Reader, Value, read_source};
use crate::protocol::spec::template;
use crate::sys::text::quote;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

const MAX_FILES: usize = 200;
const MAX_EXTENDS: usize = 32;
/// Roughly in bytes, of all that is read and copied. A few small files can stand for a vast one.
const MAX_WEIGHT: usize = 32 << 20;

#[derive(Clone, Default)]
pub(super) struct Loader {
    /// The files that are being included, outermost first.
    including: Vec<PathBuf>,
    files: usize,
    /// Those that were opened, by their real paths.
    pub opened: Vec<PathBuf>,
    is_sealed: bool,
    weight: usize,
    /// Where Compose would rewrite a number or a boolean.
    pub retyped: Vec<Place>,
}

/// One YAML document.
struct Layer {
    root: Node,
    cleared: Vec<Keys>,
}

fn weight(node: &Node) -> usize {
    64 + match &node.value {
        Value::Null => 0,
        Value::Scalar(text) => text.len(),
        Value::List(items) => items.iter().map(weight).sum(),
        Value::Table(entries) => entries.iter().map(|(key, node)| key.len() + weight(node)).sum(),
    }
}

/// Without `.`, and with `..` only at its start.
pub(super) fn normal(path: &Path) -> PathBuf {
    let mut all = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        match part == Component::ParentDir && all.file_name().is_some() {
            true => drop(all.pop()),
            false => all.push(part),
        }
    }
    all
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

/// The relative path from one folder to another.
fn way(from: &Path, to: &Path) -> PathBuf {
    let whole = |path: &Path| normal(&std::path::absolute(path.join(".")).unwrap_or_default());
    let (from, to) = (whole(from), whole(to));
    let common = from.iter().zip(&to).take_while(|(ours, theirs)| ours == theirs).count();
    from.iter().skip(common).map(|_| "..".as_ref()).chain(to.iter().skip(common)).collect()
}

pub(super) fn is_remote(path: &str) -> bool {
    path.contains("://") || path.starts_with("git@")
}

fn shift(path: &str, way: &Path) -> String {
    if path.is_empty() || path.starts_with(['/', '~']) || is_remote(path) {
        return path.into();
    }
    let shifted = normal(&way.join(path));
    format!("{}{}", if shifted.starts_with("..") { "" } else { "./" }, shifted.display())
}

/// Shifts a path, or each of a list, which may stand under `key` in a table.
fn shift_at(node: &mut Node, key: &str, way: &Path) {
    match &mut node.value {
        Value::Scalar(path) => *path = shift(path, way),
        Value::List(items) => items.iter_mut().for_each(|item| shift_at(item, key, way)),
        _ => node.child_mut(key).into_iter().for_each(|node| shift_at(node, key, way)),
    }
}

/// Makes a service's relative paths start in the folder from which `way` leads to its own.
fn rebase(service: &mut Node, way: &Path) {
    for (key, inner) in [("env_file", "path"), ("label_file", ""), ("build", "context")] {
        service.child_mut(key).into_iter().for_each(|node| shift_at(node, inner, way));
    }
    for volume in service.child_mut("volumes").into_iter().flat_map(children) {
        if child(volume, "type").and_then(scalar) == Some("bind") {
            shift_at(volume, "source", way);
        } else if let Value::Scalar(short) = &mut volume.value
            && short.starts_with('.')
        {
            let (source, rest) = short.split_at(template::split(short, ':')[0].len());
            *short = shift(source, way) + rest;
        }
    }
}

/// What an included service takes from its own project's folder and variables.
fn settle(service: &mut Node, variables: &Variables) {
    if let Some(Node { value: Value::Table(build), place }) = service.child_mut("build")
        && build.iter().all(|(key, _)| key != "context")
    {
        let here = Node { value: Value::Scalar(".".into()), place: place.clone() };
        build.push(("context".into(), here));
    }
    if let Some(environment) = service.child_mut("environment") {
        let mut items = merge::as_list(environment.clone());
        for item in &mut items {
            if let Some((name, value)) =
                scalar(item).and_then(|name| variables.values.get_key_value(name))
            {
                item.value = Value::Scalar(format!("{name}={value}"));
            }
        }
        environment.value = Value::List(items);
    }
}

/// Reads `node`, which stands at `place` in the specification, by itself.
fn read<T>(
    node: &Node,
    place: &str,
    folder: &Path,
    read: impl FnOnce(&Field<'_>) -> Option<T>,
) -> Result<T, Problems> {
    let reader = Reader::new(folder);
    let key = place.rsplit('.').next().unwrap_or_default();
    let root = Node { value: Value::Table(vec![(key.into(), node.clone())]), ..node.clone() };
    let value = reader.root(&root).map().get(key).and_then(|field| {
        fates::check(&field, place, &|_| false, &mut Vec::new());
        read(&field)
    });
    reader.finish(value)
}

fn local_path(field: &Field<'_>) -> Option<PathBuf> {
    match field.text()? {
        url if is_remote(url) => {
            field.fail("only files on this machine are read; fetch it, and give its path")
        }
        _ => field.path(),
    }
}

impl Loader {
    pub(super) fn new(is_sealed: bool) -> Self {
        Self { is_sealed, ..Self::default() }
    }

    fn spend(&mut self, node: &Node, blame: &Place) -> Result<(), Problem> {
        self.weight += weight(node);
        let too_large = "the project is too large with all that it extends and includes";
        if self.weight > MAX_WEIGHT { Err(blame.problem(too_large)) } else { Ok(()) }
    }

    /// A file's text. `user` is the place that names it.
    pub(super) fn open(&mut self, file: &Path, user: &Place) -> Result<String, Problem> {
        self.files += 1;
        if self.is_sealed {
            return Err(user.problem("no other file can be read here; put it all in this one"));
        } else if self.files > MAX_FILES {
            return Err(user.problem(format!("a project reads at most {MAX_FILES} files")));
        }
        self.opened.extend(file.canonicalize());
        read_source(file).map_err(|cause| match user.line {
            0 => cause,
            _ => user.problem(cause.to_string()),
        })
    }

    fn layers(
        &mut self,
        file: &Path,
        source: &str,
        variables: &mut Variables,
    ) -> Result<Vec<Layer>, Problems> {
        let (mut layers, mut problems) = (Vec::new(), Vec::new());
        for mut root in yaml::parse(file, source, &mut self.retyped)? {
            let mut cleared = Vec::new();
            merge::take_tags(&mut root, &mut Keys::new(), &mut cleared);
            variables.fill_all(&mut root, &mut problems);
            self.spend(&root, &root.place)?;
            layers.push(Layer { root, cleared });
        }
        if problems.is_empty() { Ok(layers) } else { Err(Problems(problems)) }
    }

    /// Each of `files`, with its text, over the one before.
    pub(super) fn project(
        &mut self,
        files: &[(PathBuf, String)],
        folder: &Path,
        variables: &mut Variables,
    ) -> Result<Node, Problems> {
        let first = files.first().map_or(Path::new(""), |(file, _)| file);
        let mut whole = Node { value: Value::Null, place: Place::whole(first) };
        for (file, source) in files {
            self.including.push(file.canonicalize().unwrap_or_else(|_| file.clone()));
            for mut layer in self.layers(file, source, variables)? {
                self.include(&mut layer, folder, variables)?;
                self.extend_all(&mut layer, folder, variables)?;
                layer.cleared.iter().for_each(|keys| merge::clear(&mut whole, keys));
                merge(&mut whole, layer.root, &[]);
            }
            self.including.pop();
        }
        let services = whole.child_mut("services").into_iter().flat_map(children);
        services.for_each(merge::drop_repeated_mounts);
        Ok(whole)
    }

    /// Lays the file over the projects that it includes.
    fn include(
        &mut self,
        layer: &mut Layer,
        folder: &Path,
        outer: &mut Variables,
    ) -> Result<(), Problems> {
        let Some(list) = take(&mut layer.root, "include") else { return Ok(()) };
        let items =
            if let Value::Table(_) = list.value { vec![list] } else { merge::as_list(list) };
        for item in items {
            let (paths, own_folder, env_files) = read(&item, "include", folder, |field| {
                let all = |field: Field<'_>| field.list().iter().map(local_path).collect();
                if !field.is_table() {
                    return Some((vec![local_path(field)?], None, None));
                }
                let table = field.map();
                let paths: Option<Vec<_>> = all(table.require("path", "name the file")?);
                let own_folder = table.get("project_directory").and_then(|field| field.path());
                Some((paths?, own_folder, table.get("env_file").and_then(all)))
            })?;
            let mut files = Vec::new();
            for path in paths {
                let source = self.open(&path, &item.place)?;
                if path.canonicalize().is_ok_and(|path| self.including.contains(&path)) {
                    let words = format!("include: {} would include itself", path.display());
                    return Err(item.place.problem(words).into());
                }
                files.push((path, source));
            }
            let Some((first, _)) = files.first() else { continue };
            let own_folder = own_folder.unwrap_or_else(|| folder_of(first).into());
            let mut variables =
                Variables::load(outer.dialect, &own_folder, env_files, &outer.values)?;
            let mut other = self.project(&files, &own_folder, &mut variables)?;
            let way = way(folder, &own_folder);
            for service in other.child_mut("services").into_iter().flat_map(children) {
                settle(service, &variables);
                rebase(service, &way);
            }
            for section in ["configs", "secrets"] {
                let declared = other.child_mut(section).into_iter().flat_map(children);
                declared.for_each(|one| shift_at(one, "file", &way));
            }
            outer.blanks.append(&mut variables.blanks);
            if let Value::Table(entries) = &mut other.value {
                entries.retain(|(key, _)| key != "name" && !key.starts_with("x-"));
            }
            layer.cleared.iter().for_each(|keys| merge::clear(&mut other, keys));
            std::mem::swap(&mut other.value, &mut layer.root.value);
            merge(&mut layer.root, other, &[]);
        }
        Ok(())
    }

    fn extend_all(
        &mut self,
        layer: &mut Layer,
        folder: &Path,
        variables: &mut Variables,
    ) -> Result<(), Problems> {
        let Some(Node { value: Value::Table(services), .. }) = child(&layer.root, "services")
        else {
            return Ok(());
        };
        let mut extended = BTreeMap::new();
        for (name, service) in services.iter().filter(|(_, one)| child(one, "extends").is_some()) {
            extended.insert(name.clone(), self.extend(layer, name, service, folder, variables, 0)?);
        }
        if let Some(Node { value: Value::Table(services), .. }) = layer.root.child_mut("services") {
            for (name, service) in services {
                extended.remove(name).into_iter().for_each(|whole| *service = whole);
            }
        }
        Ok(())
    }

    /// The service `name` of `layer`, laid over the one that it extends.
    fn extend(
        &mut self,
        layer: &Layer,
        name: &str,
        service: &Node,
        folder: &Path,
        variables: &mut Variables,
        depth: usize,
    ) -> Result<Node, Problems> {
        self.spend(service, &service.place)?;
        let mut own = service.clone();
        let Some(reference) = take(&mut own, "extends") else { return Ok(own) };
        if depth == MAX_EXTENDS {
            let words = format!("extends: this leads back to itself, or over {MAX_EXTENDS} deep");
            return Err(reference.place.problem(words).into());
        }
        let (other, file) = read(&reference, "services.*.extends", folder, |field| {
            if !field.is_table() {
                return Some((field.text()?.to_owned(), None));
            }
            let other = field.map().require("service", "name the one to extend")?.text()?;
            Some((other.to_owned(), field.map().get("file").and_then(|file| local_path(&file))))
        })?;
        let mut opened = Vec::new();
        if let Some(file) = &file {
            let source = self.open(file, &reference.place)?;
            opened = self.layers(file, &source, variables)?;
        }
        let its_folder = file.as_deref().map_or(folder, folder_of);
        let mut homes = opened.iter().chain(file.is_none().then_some(layer));
        let found =
            homes.find_map(|home| Some((home, child(child(&home.root, "services")?, &other)?)));
        let (home, base) = found.ok_or_else(|| {
            reference.place.problem(format!("extends: there is no service {}", quote(&other)))
        })?;
        let mut base = self.extend(home, &other, base, its_folder, variables, depth + 1)?;
        if file.is_some() {
            rebase(&mut base, &way(folder, its_folder));
        }
        for keys in layer
            .cleared
            .iter()
            .filter(|keys| keys.starts_with(&["services", name].map(String::from)))
        {
            merge::clear(&mut base, &keys[2..]);
        }
        base.place = own.place.clone();
        merge(&mut base, own, &["services", name]);
        Ok(base)
    }
}
