//! Which modules may import which.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

/// From the top: a module may import only those after it.
const LAYERS: [&str; 10] =
    ["cli", "controller", "hub", "control", "agent", "tunnel", "config", "protocol", "net", "sys"];

/// A module or an item, from the crate's root.
type Name = Vec<String>;

/// The paths that each file names. Tests, and the files that keep released paths, are left out.
#[derive(Default)]
struct Imports {
    by_module: BTreeMap<Name, BTreeSet<Name>>,
    re_exports: BTreeMap<Name, Name>,
    current: Name,
}

impl Imports {
    fn of_the_crate() -> Self {
        let mut imports = Self::default();
        imports.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
        imports
    }

    fn read(&mut self, folder: &Path, parent: &[String]) {
        for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let module =
                if stem == "mod" { parent.into() } else { [parent, &[stem.into()]].concat() };
            if path.is_dir() {
                self.read(&path, &module);
            } else if path.extension().unwrap() == "rs"
                && stem != "released"
                && !stem.ends_with("tests")
            {
                self.add(module, &std::fs::read_to_string(&path).unwrap());
            }
        }
    }

    fn add(&mut self, module: Name, source: &str) {
        self.by_module.entry(module.clone()).or_default();
        self.current = module;
        self.visit_file(&syn::parse_file(source).unwrap());
    }

    /// Gives the path from the root. One of another crate comes out as if it were this module's own.
    fn note(&mut self, path: impl IntoIterator<Item = String>) -> Name {
        let mut name = self.current.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(segment),
            }
        }
        self.by_module.get_mut(&self.current).unwrap().insert(name.clone());
        name
    }

    fn note_tree(&mut self, tree: &UseTree, mut path: Name, is_exported: bool) {
        let (item, known_as) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.note_tree(&step.tree, path, is_exported);
            }
            UseTree::Group(all) => {
                return all
                    .items
                    .iter()
                    .for_each(|one| self.note_tree(one, path.clone(), is_exported));
            }
            UseTree::Glob(_) => return drop(self.note(path)),
            UseTree::Name(one) => (&one.ident, &one.ident),
            UseTree::Rename(one) => (&one.ident, &one.rename),
        };
        let name = self.note(path.into_iter().chain([item.to_string()]));
        if is_exported {
            self.re_exports.insert([&self.current[..], &[known_as.to_string()]].concat(), name);
        }
    }

    /// Each module with each path that it names, followed through a re-export.
    fn all(&self) -> impl Iterator<Item = (&Name, &Name)> {
        self.by_module.iter().flat_map(move |(module, names)| {
            names.iter().map(move |name| (module, self.re_exports.get(name).unwrap_or(name)))
        })
    }

    /// The entries of one folder that import each other, directly or through others. A folder's
    /// entry imports whatever its files do.
    fn circles(&self) -> BTreeSet<String> {
        let mut edges = BTreeSet::new();
        for (module, name) in self.all() {
            let shared = module.iter().zip(name).take_while(|(a, b)| a == b).count();
            if let (Some(from), Some(to)) = (module.get(..=shared), name.get(..=shared)) {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
        // An edge on a circle starts where another ends, and ends where another starts.
        loop {
            let before = edges.clone();
            edges.retain(|(from, to)| {
                before.iter().any(|other| other.1 == *from)
                    && before.iter().any(|other| other.0 == *to)
            });
            if edges == before {
                return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
            }
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_tree(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    /// A macro's arguments are only tokens, so paths are picked out of their text.
    fn visit_macro(&mut self, call: &syn::Macro) {
        let text = call.tokens.to_string().replace(" :: ", "::");
        for word in text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)) {
            if word.starts_with("crate::") || word.starts_with("super::") {
                self.note(word.split("::").map(String::from));
            }
        }
        visit::visit_macro(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(path.segments.iter().map(|segment| segment.ident.to_string()));
        visit::visit_path(self, path);
    }
}

#[test]
fn imports_point_down_and_the_operators_side_never_imports_the_agent() {
    let layer =
        |name: &Name| LAYERS.iter().position(|layer| name.first().is_some_and(|top| top == layer));
    let agent = layer(&vec!["agent".into()]).unwrap();
    for (module, name) in Imports::of_the_crate().all() {
        if let (Some(from), Some(to)) = (layer(module), layer(name)) {
            assert!(from <= to && !(from < agent && to == agent), "{module:?} imports {name:?}");
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    assert_eq!(Imports::of_the_crate().circles(), BTreeSet::new());
}

#[test]
fn a_circle_is_found_through_folders_re_exports_and_paths_in_code() {
    let mut imports = Imports::default();
    for (module, source) in [
        ("top", "pub use c::Thing;"),
        ("top a deep", "use crate::top::{b, leaf};"),
        ("top b", "fn f() { dbg!(1, (super::Thing)) }"),
        ("top c", "fn f() { super::a::deep::f() }"),
        ("top leaf", "mod tests { use crate::top::a; }"),
    ] {
        imports.add(module.split(' ').map(String::from).collect(), source);
    }
    let found = Vec::from_iter(imports.circles());
    assert_eq!(found, ["top::a -> top::b", "top::b -> top::c", "top::c -> top::a"]);
}

#[test]
fn commands_reach_the_fleet_only_through_its_operations() {
    const BELOW: [&str; 7] = [
        "store::bucket",
        "store::command",
        "store::connection",
        "state::live",
        "deployment::change",
        "deployment::secrets",
        "rollout::driver",
    ];
    // `dev` also sets up the servers of its demo.
    let is_command =
        |module: &Name| module[0] == "cli" && module.get(1).is_none_or(|one| one != "dev");
    for (module, name) in Imports::of_the_crate().all().filter(|(module, _)| is_command(module)) {
        let name = name.join("::");
        assert!(
            !BELOW.iter().any(|one| name.starts_with(&format!("control::{one}"))),
            "{module:?} imports {name}"
        );
    }
}

/// A released path hides which module an import leads to, and so could hide a circle.
#[test]
fn nothing_imports_a_released_path_of_control() {
    let imports = Imports::of_the_crate();
    for (module, name) in imports.all().filter(|(module, _)| **module != ["control"]) {
        if let Some(entry @ [top, child]) = name.get(..2)
            && top == "control"
            && child != "released"
        {
            assert!(imports.by_module.contains_key(entry), "{module:?} imports {name:?}");
        }
    }
}
