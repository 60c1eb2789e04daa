//! Turns each public item into lines of Rust that compile only while users can still do with it what
//! they could. A value is put in a tuple before its type is compared, which rules out coercion.

use super::docs::{Docs, list, text, variant};
use super::syntax::{Syntax, UNNAMEABLE, is_lifetime, join, names, parameters};
use serde_json::{Value, json};

/// rustdoc lists these, but a stable program can't ask for them, or has no reason to.
const UNUSABLE_TRAITS: &[&str] = &["Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"];

#[derive(Debug)]
pub struct Claim {
    pub name: String,
    pub code: String,
    /// rustdoc doesn't say whether this is true of the release, so the compiler must.
    pub is_guess: bool,
}

pub fn about(docs: &Docs, added: &[&str]) -> Vec<Claim> {
    let mut claims = Claims { docs, added, all: Vec::new() };
    for (path, id) in &docs.paths {
        claims.item(path, id);
    }
    for block in docs.impls() {
        claims.impl_block(block);
    }
    claims.all
}

struct Claims<'a> {
    docs: &'a Docs,
    added: &'a [&'a str],
    all: Vec<Claim>,
}

/// The `impl` block or trait that a function belongs to.
struct Owner<'a> {
    this: &'a str,
    generics: &'a Value,
}

impl Claims<'_> {
    fn claim(&mut self, name: String, code: String) {
        self.push(Claim { name, code, is_guess: false });
    }

    fn push(&mut self, claim: Claim) {
        if !claim.code.contains(UNNAMEABLE) {
            self.all.push(Claim { name: claim.name.replace("api::", ""), ..claim });
        }
    }

    /// A function that has these generics, and may call a lifetime that was left out `'this`.
    fn claim_fn(&mut self, name: String, generics: &Value, signature: &str, body: &str) {
        let syntax = Syntax::new(self.docs);
        let declared = syntax.declare(&[generics]);
        let clause = syntax.where_clause(&[generics]);
        self.claim(name, format!("fn f<'this, {declared}>{signature} {clause} {{ {body} }}"));
    }

    fn item(&mut self, path: &str, id: &Value) {
        self.claim(format!("{path} exists"), format!("use {path};"));
        let item = self.docs.item(id);
        let (kind, inner) = variant(&item["inner"]);
        let generics = &inner["generics"];
        let arguments = names(parameters(generics));
        // By its first path, so that an item's several paths must stay one type.
        let this = format!("{}<{arguments}>", self.docs.path_of(id).unwrap());
        let owner = Owner { this: &this, generics };
        match kind {
            "module" => {}
            "constant" => self.constant(path, inner, &Owner { this: "", generics: &Value::Null }),
            "function" => self.function(path, inner, &Owner { this: "", generics: &Value::Null }),
            "struct" => self.fields(path, item, &owner),
            "enum" => self.variants(path, item, &owner),
            "trait" => self.trait_definition(path, inner),
            "type_alias" => {
                let meaning = Syntax::new(self.docs).ty(&inner["type"]);
                let signature = format!("(it: (Box<{path}<{arguments}>>,)) -> (Box<{meaning}>,)");
                self.claim_fn(format!("{path} is the same type"), generics, &signature, "it");
            }
            _ => panic!("unknown kind of item: {path} is a {kind}"),
        }
    }

    fn constant(&mut self, path: &str, constant: &Value, owner: &Owner) {
        let syntax = Syntax { this: owner.this, elided: "'static", ..Syntax::new(self.docs) };
        let signature = format!("() -> ({},)", syntax.ty(&constant["type"]));
        let body = format!("let it = (const {{ {path} }},); it");
        self.claim_fn(format!("{path} has its type"), owner.generics, &signature, &body);
    }

    /// A function with the old signature passes its arguments on, and returns the result.
    fn function(&mut self, path: &str, function: &Value, owner: &Owner) {
        let syntax = Syntax { this: owner.this, ..Syntax::new(self.docs) };
        let generics = [owner.generics, &function["generics"]];
        let inputs = list(&function["sig"]["inputs"]);
        // A free function has no `self`, so the lifetime that a method's result borrows needs a name.
        let borrows_self =
            inputs.first().is_some_and(|it| it[0] == "self" && it[1].get("borrowed_ref").is_some());
        let borrowed = if borrows_self { "'this" } else { "'_" };
        let head = |syntax: Syntax| {
            let inputs = inputs.iter().enumerate().map(|(index, input)| {
                let elided = if index == 0 { borrowed } else { "'_" };
                format!("a{index}: {}", Syntax { elided, ..syntax }.ty(&input[1]))
            });
            format!("fn f<'this, {}>({})", syntax.declare(&generics), join(inputs, ", "))
        };
        let clause = syntax.where_clause(&generics);
        let types = names(parameters(&function["generics"]).filter(|one| !is_lifetime(one)));
        let arguments = join((0..inputs.len()).map(|index| format!("a{index}")), ", ");
        let call = format!("{path}::<{types}>({arguments})");

        let output = &function["sig"]["output"];
        let result = Syntax { elided: borrowed, ..syntax }.ty(output);
        let is_async = function["header"]["is_async"] == true;
        let (qualifier, wait) = match is_async {
            true => ("async", ".await"),
            false if function["header"]["is_const"] == true => ("const", ""),
            false => ("", ""),
        };
        let rest = match result.contains(UNNAMEABLE) {
            true => format!("{clause} {{ {call}{wait}; }}"),
            false => format!("-> ({result},) {clause} {{ let it = ({call}{wait},); it }}"),
        };
        let code = format!("{qualifier} {} {rest}", head(syntax));
        self.claim(format!("{path} has its signature"), code);

        if is_async || output.get("impl_trait").is_some() {
            let head = head(Syntax { more_bounds: "Send + Sync + ", ..syntax });
            let code = format!("{head} {clause} {{ fn send(_: impl Send) {{}} send({call}) }}");
            self.push(Claim { name: format!("{path}'s result is Send"), code, is_guess: true });
        }
    }

    /// What the list of additions has directly under `prefix`.
    fn additions(&self, prefix: &str) -> Vec<String> {
        let prefix = prefix.strip_prefix("api::").unwrap();
        let names = self.added.iter().filter_map(|line| line.strip_prefix(prefix));
        names.filter(|name| !name.contains('.')).map(String::from).collect()
    }

    /// Of a struct or a variant.
    fn fields(&mut self, path: &str, item: &Value, owner: &Owner) {
        let syntax = Syntax { this: owner.this, ..Syntax::new(self.docs) };
        let (shape, content) = variant(&variant(&item["inner"]).1["kind"]);
        let fields = Vec::from_iter(self.docs.items(content.get("fields").unwrap_or(content)));
        let input = format!("(it: &'this {})", owner.this);
        let mut known = Vec::new();
        for field in fields.iter().filter(|field| !field.is_null()) {
            let name = text(&field["name"]);
            let ty = syntax.ty(&field["inner"]["struct_field"]);
            let bind = format!("let {path} {{ {name}: field, .. }} = it else {{ panic!() }};");
            let (signature, body) = match ty.contains(UNNAMEABLE) {
                true => (input.clone(), bind),
                false => (format!("{input} -> (&'this {ty},)"), bind + " let it = (field,); it"),
            };
            self.claim_fn(format!("{path}.{name} has its type"), owner.generics, &signature, &body);
            known.push(name.to_owned());
        }
        if known.len() < fields.len() || content["has_stripped_fields"] == true || is_open(item) {
            return;
        }
        known.extend(self.additions(&format!("{path}.")));
        let pattern = match shape {
            "tuple" => format!("{path}({})", "_, ".repeat(known.len())),
            _ if content.is_null() => path.into(),
            _ => format!("{path} {{ {} }}", join(known.into_iter().map(|it| it + ": _"), ", ")),
        };
        let body = format!("let {pattern} = it else {{ panic!() }};");
        self.claim_fn(format!("{path} has no unlisted field"), owner.generics, &input, &body);
    }

    fn variants(&mut self, path: &str, item: &Value, owner: &Owner) {
        let mut known = self.additions(&format!("{path}::"));
        for one in self.docs.items(&item["inner"]["enum"]["variants"]) {
            let name = text(&one["name"]);
            self.fields(&format!("{path}::{name}"), one, owner);
            known.push(name.into());
        }
        if !is_open(item) {
            let arms = known.iter().map(|name| format!("{path}::{name} {{ .. }} => {{}}"));
            let body = format!("match it {{ {} }}", join(arms, " "));
            let input = format!("(it: {})", owner.this);
            self.claim_fn(format!("{path} has no unlisted variant"), owner.generics, &input, &body);
        }
    }

    /// The functions and constants of an `impl` block or a trait.
    fn members(&mut self, prefix: &str, ids: &Value, owner: &Owner) {
        for member in self.docs.items(ids) {
            let path = format!("{prefix}::{}", text(&member["name"]));
            match variant(&member["inner"]) {
                ("function", function) => self.function(&path, function, owner),
                ("assoc_const", constant) => self.constant(&path, constant, owner),
                (kind, _) => panic!("unknown kind of member: {path} is a {kind}"),
            }
        }
    }

    fn impl_block(&mut self, block: &Value) {
        let syntax = Syntax { elided: "'this", ..Syntax::new(self.docs) };
        let this = syntax.ty(&block["for"]);
        let syntax = Syntax { this: &this, ..syntax };
        let generics = &block["generics"];
        let Some(name) = block["trait"]["path"].as_str() else {
            return self.members(
                &format!("<{this}>"),
                &block["items"],
                &Owner { this: &this, generics },
            );
        };
        if block["is_negative"] == true || UNUSABLE_TRAITS.contains(&name) {
            return;
        }
        let types = self.docs.items(&block["items"]).filter_map(|item| {
            let ty = &item["inner"].get("assoc_type")?["type"];
            Some(format!("{} = {}", text(&item["name"]), syntax.ty(ty)))
        });
        let bound = syntax.path(&block["trait"], &Vec::from_iter(types));
        let signature = format!("(it: {this}) -> impl {bound}");
        self.claim_fn(format!("{this} implements {bound}"), generics, &signature, "it");
    }

    fn trait_definition(&mut self, path: &str, definition: &Value) {
        let syntax = Syntax::new(self.docs);
        let bound = format!("{path}<{}>", names(parameters(&definition["generics"])));
        // The trait's generics, and one more for a type that implements it.
        let mut generics = definition["generics"].clone();
        let implementor = json!({ "name": "This", "kind": { "verbatim": bound } });
        generics["params"].as_array_mut().unwrap().push(implementor);
        let owner = Owner { this: "This", generics: &generics };
        self.members(&format!("<This as {bound}>"), &definition["items"], &owner);

        let supertraits = syntax.bounds(&definition["bounds"]);
        let signature = format!("(it: This) -> impl Sized + {supertraits}");
        self.claim_fn(format!("{path} has its supertraits"), &generics, &signature, "it");
        if definition["is_dyn_compatible"] == true {
            let signature = format!("(_: &dyn {bound})");
            self.claim_fn(format!("{path} works as dyn"), &generics, &signature, "");
        }

        let mut impls = self.docs.items(&definition["implementations"]);
        if impls.any(|block| block["inner"]["impl"]["for"].get("generic").is_some()) {
            // A blanket `impl` leaves users none to write.
            return;
        }
        let required = self.docs.items(&definition["items"]);
        let required = String::from_iter(required.filter_map(|it| stub(syntax, &bound, it)));
        // `Mine` has no auto trait that the old supertraits don't give it.
        let code = format!(
            "struct Mine<This>(*mut This); impl<{}> {bound} for Mine<This> \
             where This: 'static, Self: {supertraits} {{ {required} }}",
            syntax.declare(&[&generics])
        );
        self.claim(format!("{path} can be implemented as before"), code);
    }
}

fn is_open(item: &Value) -> bool {
    list(&item["attrs"]).iter().any(|attribute| attribute == "non_exhaustive")
}

/// What an `impl` must have for a member of the trait `bound`. None if the trait has a default.
fn stub(syntax: Syntax, bound: &str, member: &Value) -> Option<String> {
    let name = text(&member["name"]);
    let (kind, inner) = variant(&member["inner"]);
    if inner["has_body"] == true || !inner["value"].is_null() {
        return None;
    }
    if kind == "assoc_const" {
        return Some(format!("const {name}: {} = panic!();", syntax.ty(&inner["type"])));
    }
    let inputs = list(&inner["sig"]["inputs"]);
    let declared = inputs.iter().map(|it| format!("{}: {}", text(&it[0]), syntax.ty(&it[1])));
    let output = &inner["sig"]["output"];
    // An `impl Trait` needs some type behind it, and another implementor has one.
    let body = match output.get("impl_trait") {
        Some(_) => {
            let arguments = inputs.iter().map(|it| text(&it[0]).replace("self", "panic!()"));
            format!("<This as {bound}>::{name}({})", join(arguments, ", "))
        }
        None => "panic!()".into(),
    };
    Some(format!(
        "fn {name}<{}>({}) -> {} {} {{ {body} }}",
        syntax.declare(&[&inner["generics"]]),
        join(declared, ", "),
        syntax.ty(output),
        syntax.where_clause(&[&inner["generics"]])
    ))
}
