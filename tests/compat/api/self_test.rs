//! The check itself, on a small library that is changed in one way at a time.

use super::broken_claims;
use super::client::Client;
use std::fs;

const LIBRARY: &str = "
    pub mod shop {
        pub const LIMIT: u32 = 3;
        pub type Price = u64;
        #[derive(Clone)]
        pub struct Item { pub name: String, pub count: u8 }
        pub struct Till { drawer: u16 }
        pub enum Payment { Cash, Card { digits: i16 } }
        pub trait Printer { fn print(&self, line: &str); fn cut(&self) {} }
        impl Till {
            pub const fn open() -> bool { true }
            pub fn ring(&self, amount: i32) {}
            pub fn owner(&self, hint: &str) -> &str { todo!() }
            pub async fn close(&self) { let held = 0; async {}.await; drop(held) }
            pub async fn count(&self) { let local = std::rc::Rc::new(0); async {}.await; drop(local) }
        }
        impl std::str::FromStr for Till {
            type Err = char;
            fn from_str(_: &str) -> Result<Self, Self::Err> { todo!() }
        }
    }
    pub use shop::Item as Article;
";

/// The text to replace, its replacement, and the claim that must then break.
const BREAKS: &[(&str, &str, &str)] = &[
    ("pub use shop::Item as Article;", "", "Article exists"),
    ("pub use shop::Item as Article;", "pub struct Article;", "Article.name has its type"),
    ("pub const LIMIT: u32 = 3;", "", "shop::LIMIT exists"),
    ("LIMIT: u32", "LIMIT: u64", "shop::LIMIT has its type"),
    ("Price = u64", "Price = u32", "shop::Price is the same type"),
    ("pub fn ring", "fn ring", "::ring has its signature"),
    ("amount: i32", "amount: i64", "::ring has its signature"),
    ("-> &str", "-> &String", "::owner has its signature"),
    ("(&self, hint: &str) -> &str", "<'a>(&self, hint: &'a str) -> &'a str", "::owner has its"),
    ("const fn open", "fn open", "::open has its signature"),
    ("held = 0", "held = std::rc::Rc::new(0)", "::close's result is Send"),
    ("drawer: u16", "drawer: std::rc::Rc<u16>", "shop::Till implements std::marker::Send"),
    ("#[derive(Clone)]", "", "shop::Item implements std::clone::Clone"),
    ("Err = char", "Err = ()", "shop::Till implements std::str::FromStr"),
    ("pub count: u8", "", "shop::Item.count has its type"),
    ("count: u8", "count: u16", "shop::Item.count has its type"),
    ("count: u8", "count: u8, pub colour: u8", "shop::Item has no unlisted field"),
    ("count: u8", "count: u8, hidden: u8", "shop::Item has no unlisted field"),
    ("Cash,", "", "shop::Payment::Cash has"),
    ("Cash,", "Cash, Voucher,", "shop::Payment has no unlisted variant"),
    ("pub enum", "#[non_exhaustive] pub enum", "shop::Payment has no unlisted variant"),
    ("digits: i16", "digits: i16, pin: u8", "shop::Payment::Card has no unlisted field"),
    ("fn cut(&self) {}", "", "::cut has its signature"),
    ("fn cut(&self) {}", "fn cut(&self);", "shop::Printer can be implemented as before"),
    ("fn cut", "fn feed(&self); fn cut", "shop::Printer can be implemented as before"),
    ("trait Printer", "trait Printer: Send", "shop::Printer can be implemented as before"),
    ("fn cut", "fn feed<T>(&self) {} fn cut", "shop::Printer works as dyn"),
];

/// [`LIBRARY`] as released, and a later version of it.
struct Sample(tempfile::TempDir);

impl Sample {
    fn new() -> Self {
        let sample = Self(tempfile::tempdir().unwrap());
        sample.write_package("released", "0.1.0", LIBRARY);
        sample
    }

    fn folder(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    fn write_package(&self, name: &str, version: &str, source: &str) {
        let folder = self.folder(name);
        let manifest = format!(
            "package = {{ name = 'fleet-agent', version = '{version}', edition = '2024' }}"
        );
        fs::create_dir_all(format!("{folder}/src")).unwrap();
        fs::write(format!("{folder}/Cargo.toml"), manifest).unwrap();
        fs::write(format!("{folder}/Cargo.lock"), "version = 4").unwrap();
        fs::write(format!("{folder}/src/lib.rs"), source).unwrap();
    }

    fn broken_by(&self, source: &str, added: &[&str]) -> String {
        self.write_package("current", "0.2.0", source);
        let [client, build, released, current] =
            ["client", "", "released", "current"].map(|name| self.folder(name));
        broken_claims(&Client::new(&client, &build, &released, &current, true), added).join("\n")
    }
}

#[test]
fn each_kind_of_break_is_noticed() {
    let sample = Sample::new();
    for (old, new, claim) in BREAKS {
        let broken = sample.broken_by(&LIBRARY.replace(old, new), &[]);
        assert!(broken.contains(claim), "{old:?} as {new:?} must break {claim:?}:\n{broken}");
    }
}

#[test]
fn an_item_may_move_and_be_renamed_if_its_old_path_stays() {
    let moved = LIBRARY.replace("shop", "store").replace("Till", "Register")
        + "pub mod shop { pub use crate::store::{Register as Till, *}; }";
    assert_eq!(Sample::new().broken_by(&moved, &[]), "");
}

#[test]
fn listed_fields_and_variants_may_be_added_and_must_then_exist() {
    let sample = Sample::new();
    let grown = LIBRARY.replace("Cash,", "Cash, Voucher,").replace("i16", "i16, pin: u8");
    let added = ["shop::Payment::Voucher", "shop::Payment::Card.pin"];
    assert_eq!(sample.broken_by(&grown, &added), "");
    assert!(sample.broken_by(LIBRARY, &added).contains("Voucher"));
}
