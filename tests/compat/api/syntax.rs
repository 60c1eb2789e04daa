//! Writes rustdoc's types, bounds and generics as Rust. A shape that it doesn't know is a panic.

use super::docs::{Docs, list, text, variant};
use serde_json::Value;

/// Stands for a type that has no public path, so that no user can write it either.
pub const UNNAMEABLE: &str = "Unnameable";

#[derive(Clone, Copy)]
pub struct Syntax<'a> {
    pub docs: &'a Docs,
    /// What to write for `Self`.
    pub this: &'a str,
    /// What to write for a lifetime that was left out.
    pub elided: &'a str,
    /// Goes before the bounds of each type parameter and `impl Trait`.
    pub more_bounds: &'a str,
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

impl<'a> Syntax<'a> {
    pub fn new(docs: &'a Docs) -> Self {
        Self { docs, this: "Self", elided: "'_", more_bounds: "" }
    }

    pub fn ty(self, ty: &Value) -> String {
        if ty.is_null() {
            return "()".into();
        }
        match variant(ty) {
            ("resolved_path", path) => self.path(path, &[]),
            ("generic", name) if name == "Self" => self.this.into(),
            ("generic" | "primitive", name) => text(name).into(),
            ("tuple", parts) => {
                format!("({})", join(list(parts).iter().map(|part| self.ty(part) + ","), " "))
            }
            ("slice", element) => format!("[{}]", self.ty(element)),
            ("array", array) => format!("[{}; {}]", self.ty(&array["type"]), text(&array["len"])),
            ("borrowed_ref", reference) => {
                let lifetime = self.lifetime(&reference["lifetime"]);
                let access = if reference["is_mutable"] == true { "mut " } else { "" };
                format!("&{lifetime} {access}{}", self.ty(&reference["type"]))
            }
            ("impl_trait", bounds) => format!("(impl {}{})", self.more_bounds, self.bounds(bounds)),
            ("dyn_trait", object) => {
                let traits = list(&object["traits"]).iter().map(|one| self.trait_bound(one));
                let lifetime = object["lifetime"].as_str().map(String::from);
                format!("(dyn {})", join(traits.chain(lifetime), " + "))
            }
            ("qualified_path", path) => {
                let owner = self.ty(&path["self_type"]);
                format!("<{owner} as {}>::{}", self.path(&path["trait"], &[]), text(&path["name"]))
            }
            _ => panic!("unknown type: {ty}"),
        }
    }

    fn lifetime(self, lifetime: &Value) -> String {
        lifetime.as_str().filter(|name| *name != "'_").unwrap_or(self.elided).into()
    }

    /// A type or a trait with its arguments, and `more` after those.
    pub fn path(self, path: &Value, more: &[String]) -> String {
        let name = self.docs.path_of(&path["id"]).unwrap_or(UNNAMEABLE.into());
        if let Some(call) = path["args"].get("parenthesized") {
            // A closure's lifetimes are its own.
            let inner = Self { elided: "'_", ..self };
            let inputs = join(list(&call["inputs"]).iter().map(|input| inner.ty(input)), ", ");
            return format!("{name}({inputs}) -> {}", inner.ty(&call["output"]));
        }
        let angled = &path["args"]["angle_bracketed"];
        let arguments = list(&angled["args"]).iter().map(|argument| match variant(argument) {
            ("lifetime", lifetime) => self.lifetime(lifetime),
            ("type", ty) => self.ty(ty),
            _ => panic!("unknown argument: {argument}"),
        });
        let constraints = list(&angled["constraints"]).iter().map(|constraint| {
            let name = text(&constraint["name"]);
            match variant(&constraint["binding"]) {
                ("equality", term) => format!("{name} = {}", self.ty(&term["type"])),
                (_, bounds) => format!("{name}: {}", self.bounds(bounds)),
            }
        });
        match join(arguments.chain(constraints).chain(more.iter().cloned()), ", ") {
            all if all.is_empty() => name,
            all => format!("{name}<{all}>"),
        }
    }

    fn trait_bound(self, bound: &Value) -> String {
        let maybe = if bound["modifier"] == "maybe" { "?" } else { "" };
        let path = self.path(&bound["trait"], &[]);
        match names(list(&bound["generic_params"])) {
            lifetimes if lifetimes.is_empty() => format!("{maybe}{path}"),
            lifetimes => format!("for<{lifetimes}> {path}"),
        }
    }

    pub fn bounds(self, bounds: &Value) -> String {
        let written = list(bounds).iter().map(|bound| match variant(bound) {
            ("trait_bound", bound) => self.trait_bound(bound),
            ("outlives", lifetime) => text(lifetime).into(),
            ("use", captured) => {
                let names = list(captured).iter().map(|one| text(variant(one).1).into());
                format!("use<{}>", join(names, ", "))
            }
            _ => panic!("unknown bound: {bound}"),
        });
        join(written, " + ")
    }

    /// What goes between `<` and `>` to declare all these generics, with a comma after each.
    pub fn declare(self, generics: &[&Value]) -> String {
        let mut all = Vec::from_iter(generics.iter().flat_map(|generics| parameters(generics)));
        all.sort_by_key(|parameter| !is_lifetime(parameter));
        let declared = all.into_iter().map(|parameter| {
            let name = text(&parameter["name"]);
            match variant(&parameter["kind"]) {
                ("lifetime", kind) => {
                    let longer = list(&kind["outlives"]).iter().map(|name| text(name).into());
                    format!("{name}: {}, ", join(longer, " + "))
                }
                // Not rustdoc's: a parameter that a claim adds, with its bound as text.
                ("verbatim", bound) => format!("{name}: {}{}, ", self.more_bounds, text(bound)),
                ("const", kind) => format!("const {name}: {}, ", self.ty(&kind["type"])),
                (_, kind) => {
                    format!("{name}: {}{}, ", self.more_bounds, self.bounds(&kind["bounds"]))
                }
            }
        });
        declared.collect()
    }

    pub fn where_clause(self, generics: &[&Value]) -> String {
        let all = generics.iter().flat_map(|generics| list(&generics["where_predicates"]));
        let predicates = all.map(|predicate| match variant(predicate) {
            ("bound_predicate", it) => {
                format!("{}: {}, ", self.ty(&it["type"]), self.bounds(&it["bounds"]))
            }
            _ => panic!("unknown predicate: {predicate}"),
        });
        format!("where {}", String::from_iter(predicates))
    }
}

/// Those that were written as parameters, and not as `impl Trait`.
pub fn parameters(generics: &Value) -> impl Iterator<Item = &Value> {
    list(&generics["params"]).iter().filter(|one| one["kind"]["type"]["is_synthetic"] != true)
}

pub fn is_lifetime(parameter: &Value) -> bool {
    variant(&parameter["kind"]).0 == "lifetime"
}

pub fn names<'a>(parameters: impl IntoIterator<Item = &'a Value>) -> String {
    join(parameters.into_iter().map(|parameter| text(&parameter["name"]).into()), ", ")
}
