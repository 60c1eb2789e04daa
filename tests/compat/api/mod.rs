//! A program written against the release's Rust items still compiles.
//!
//! The release's rustdoc JSON becomes a program with one line for each claim about a public item.
//! The compiler then judges that program against the work tree, so an item may move or be renamed
//! as long as its old path still does the same.

mod claims;
mod client;
mod docs;
mod self_test;
mod syntax;
mod unnameable;

use crate::{RELEASED_SOURCE, TARGET};
use claims::Claim;
use client::{Client, Library};
use std::collections::BTreeSet;

const WORK_TREE: &str = env!("CARGO_MANIFEST_DIR");

/// The claims about the release that the current library breaks, each with the compiler's words.
/// `added` lists the fields and variants that exhaustive types may have gained.
fn broken_claims(client: &Client, added: &[&str]) -> Vec<String> {
    let docs = client.document_release();
    let wrong_guesses = wrong_guesses(client, claims::about(&docs, &[]));
    let mut claims = claims::about(&docs, added);
    claims.retain(|claim| !wrong_guesses.contains(&claim.name));
    let mut rejected = client.rejected(Library::Current, &claims);
    rejected.dedup_by(|(one, _), (other, _)| one.name == other.name);
    rejected.iter().map(|(claim, error)| format!("{}: {error}", claim.name)).collect()
}

/// Tries the claims on the release itself, which may reject only guesses.
fn wrong_guesses(client: &Client, mut claims: Vec<Claim>) -> BTreeSet<String> {
    let mut wrong = BTreeSet::new();
    // The compiler keeps some errors back until others are gone.
    loop {
        let rejected = client.rejected(Library::Released, &claims);
        if rejected.is_empty() {
            return wrong;
        }
        let mistakes = Vec::from_iter(rejected.iter().filter(|(claim, _)| !claim.is_guess));
        assert!(mistakes.is_empty(), "the release itself rejects these: {mistakes:#?}");
        wrong.extend(rejected.iter().map(|(claim, _)| claim.name.clone()));
        claims.retain(|claim| !wrong.contains(&claim.name));
    }
}

fn client(name: &str, default_features: bool) -> Client {
    let folder = format!("{TARGET}/compat/{name}");
    Client::new(&folder, TARGET, RELEASED_SOURCE, WORK_TREE, default_features)
}

#[track_caller]
fn assert_unbroken(client: &Client) {
    let lines = include_str!("added.txt").lines();
    let added = Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#')));
    let broken = broken_claims(client, &added);
    assert!(broken.is_empty(), "{} claims no longer hold:\n\n{}", broken.len(), broken.join("\n"));
}

#[test]
fn every_public_item_of_the_release_works_as_it_did() {
    assert_unbroken(&client("operator", true));
}

#[test]
fn so_does_every_item_of_its_device_build() {
    assert_unbroken(&client("device", false));
}

#[test]
fn the_released_load_generator_compiles_unchanged() {
    client("load", true).assert_compiles(&format!("{RELEASED_SOURCE}/benches/load"));
}
