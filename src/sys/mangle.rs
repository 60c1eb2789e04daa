//! Properties that every parser has, tried on valid samples that were cut, spliced and repeated.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};
use std::fmt::{Debug, Display};
use std::str::FromStr;

const JUNK: &str =
    "[ -~]{0,2}|[0-9]{1,25}|[-:/.,=\"'{}\\[\\]$%&*#\n\t\0\u{1b}é😀]{1,3}|(e999|NaN|null|-1)";

fn mangled(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    let samples = Vec::from_iter(samples.iter().map(|sample| Vec::from_iter(sample.chars())));
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, JUNK, 0..3usize), 1..4);
    (select(samples), edits).prop_map(|(mut text, edits)| {
        for (at, length, junk, copies) in edits {
            let start = at.index(text.len() + 1);
            let part = start..text.len().min(start + length);
            let repeated = text[part.clone()].repeat(copies);
            text.splice(part, repeated.into_iter().chain(junk.chars()));
        }
        String::from_iter(text)
    })
}

/// `parse` takes the samples. Whatever else it gets, it doesn't panic, and what it gives `holds`.
#[track_caller]
pub fn check<T, E: Debug>(
    samples: &[&str],
    parse: impl Fn(&str) -> Result<T, E>,
    holds: impl Fn(&str, Result<T, E>) -> bool,
) {
    samples.iter().for_each(|sample| drop(parse(sample).unwrap()));
    let config = Config { cases: 1000, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&mangled(samples), |given| {
        prop_assert!(holds(&given, parse(&given)));
        Ok(())
    });
    outcome.unwrap();
}

/// Also: a megabyte is refused, and no refusal is empty or long or would garble a terminal.
#[track_caller]
pub fn check_word<T, E: Debug + Display>(
    samples: &[&str],
    parse: impl Fn(&str) -> Result<T, E>,
    holds: impl Fn(T) -> bool,
) {
    let is_plain = |error: E| {
        let words = error.to_string();
        (1..1000).contains(&words.len()) && !words.contains(char::is_control)
    };
    for huge in samples.iter().map(|sample| format!("{sample}{}", "x9".repeat(1 << 19))) {
        assert!(parse(&huge).err().is_some_and(is_plain), "{}…", &huge[..40]);
    }
    check(samples, &parse, |_, parsed| parsed.map_or_else(is_plain, &holds));
}

/// Also: what is taken reads back the same from its own text.
#[track_caller]
pub fn check_round_trip<T>(samples: &[&str])
where
    T: FromStr<Err: Debug + Display> + Display + PartialEq,
{
    check_word(samples, str::parse::<T>, |value| value.to_string().parse().ok() == Some(value));
}
