//! Kubernetes' label selectors, plus `*` for every device.

use super::labels::{self, Labels};
use crate::sys::gather::Gather;
use crate::sys::text::quote;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::iter::{Peekable, once};
use std::str::FromStr;

const MAX_SELECTOR_BYTES: usize = 4096;

/// Requirements that must all hold. With none, it selects everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector(Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    key: String,
    test: Test,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Test {
    Exists,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

impl Requirement {
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.unmet(labels).is_none()
    }

    /// Whether it has every requirement of `outer`, and so can select no device that `outer` doesn't.
    pub(crate) fn is_within(&self, outer: &Self) -> bool {
        outer.0.iter().all(|requirement| self.0.contains(requirement))
    }

    #[cfg(feature = "operator")]
    pub(crate) fn asks_only_of(&self, key: &str) -> bool {
        self.0.iter().all(|requirement| requirement.key == key)
    }

    /// With the requirements of `outer` that it lacks.
    #[cfg(feature = "operator")]
    pub(crate) fn within(&self, outer: &Self) -> Self {
        let lacking = outer.0.iter().filter(|requirement| !self.0.contains(requirement));
        Self(self.0.iter().chain(lacking).cloned().collect())
    }

    /// The labels of devices that have only what it asks for: a few, if it leaves a choice.
    #[cfg(feature = "operator")]
    pub(crate) fn examples(&self) -> Vec<Labels> {
        const MOST: usize = 1000;
        self.0.iter().fold(vec![Labels::new()], |examples, Requirement { key, test }| {
            let values = match test {
                Test::Absent | Test::NotIn(_) => return examples,
                Test::In(values) => values.iter().cloned().collect(),
                Test::Exists => vec![String::new()],
                Test::Above(bound) => vec![bound.saturating_add(1).to_string()],
                Test::Below(bound) => vec![bound.saturating_sub(1).to_string()],
            };
            let with = |labels: &Labels, value: &String| {
                labels.clone().into_iter().chain([(key.clone(), value.clone())]).collect()
            };
            let all = examples
                .iter()
                .flat_map(|labels| values.iter().map(move |value| with(labels, value)));
            all.take(MOST).collect()
        })
    }

    /// The first requirement that `labels` fail.
    pub fn unmet(&self, labels: &Labels) -> Option<&Requirement> {
        self.0.iter().find(|requirement| {
            let value = labels.get(&requirement.key);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            !match &requirement.test {
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => value.is_some_and(|value| values.contains(value)),
                Test::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    /// An empty selector is an error, so that an unset shell variable can't select a whole fleet.
    fn from_str(given: &str) -> Result<Self, String> {
        if given.len() > MAX_SELECTOR_BYTES {
            return Err(format!("a selector has at most {MAX_SELECTOR_BYTES} bytes"));
        }
        match given.trim() {
            "*" => Ok(Self::default()),
            "" => Err("the selector is empty; \"*\" selects every device".into()),
            text => Parser(tokens(text).peekable())
                .selector()
                .map_err(|cause| format!("bad selector {}: {cause}", quote(given))),
        }
    }
}

const SYMBOLS: &str = "!=<>(),";

fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let length = match rest.chars().next()? {
            _ if rest.starts_with("!=") || rest.starts_with("==") => 2,
            first if SYMBOLS.contains(first) => 1,
            _ => {
                rest.find(|c: char| c.is_whitespace() || SYMBOLS.contains(c)).unwrap_or(rest.len())
            }
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some(token)
    })
}

struct Parser<I: Iterator>(Peekable<I>);

impl<'a, I: Iterator<Item = &'a str>> Parser<I> {
    fn selector(mut self) -> Result<Selector, String> {
        let mut requirements = vec![self.requirement()?];
        while self.0.peek().is_some() {
            self.expect(",", "a comma between requirements")?;
            requirements.push(self.requirement()?);
        }
        Ok(Selector(requirements))
    }

    fn requirement(&mut self) -> Result<Requirement, String> {
        let negated = self.0.next_if_eq(&"!").is_some();
        let key = self.word().ok_or_else(|| self.unexpected("a label key"))?;
        labels::check_key(key)?;
        let test = match self.0.next_if(|token| !negated && *token != ",") {
            None if negated => Test::Absent,
            None => Test::Exists,
            Some("=" | "==") => Test::In(once(self.value()?).gather()),
            Some("!=") => Test::NotIn(once(self.value()?).gather()),
            Some("in") => Test::In(self.values()?),
            Some("notin") => Test::NotIn(self.values()?),
            Some(">") => Test::Above(self.number()?),
            Some("<") => Test::Below(self.number()?),
            Some(other) => {
                return Err(format!("expected =, !=, in, notin, < or >, found {}", quote(other)));
            }
        };
        Ok(Requirement { key: key.to_owned(), test })
    }

    fn word(&mut self) -> Option<&'a str> {
        self.0.next_if(|token| !token.starts_with(|c| SYMBOLS.contains(c)))
    }

    fn value(&mut self) -> Result<String, String> {
        let value = self.word().unwrap_or_default();
        labels::check_value(value).map(|()| value.to_owned())
    }

    fn values(&mut self) -> Result<BTreeSet<String>, String> {
        self.expect("(", "a list such as (a,b)")?;
        let mut values: BTreeSet<_> = once(self.value()?).gather();
        while self.0.next_if_eq(&",").is_some() {
            values.insert(self.value()?);
        }
        self.expect(")", "a comma or )").map(|()| values)
    }

    fn number(&mut self) -> Result<i64, String> {
        self.value()?.parse().map_err(|_| "< and > need a whole number".to_owned())
    }

    fn expect(&mut self, token: &str, wanted: &str) -> Result<(), String> {
        self.0.next_if(|next| *next == token).map(drop).ok_or_else(|| self.unexpected(wanted))
    }

    fn unexpected(&mut self, wanted: &str) -> String {
        let found = self.0.peek().map_or("the end".to_owned(), |token| quote(token));
        format!("expected {wanted}, found {found}")
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let list = |values: &BTreeSet<String>| Vec::from_iter(values.iter().cloned()).join(",");
        match &self.test {
            Test::Exists => write!(f, "{key}"),
            Test::Absent => write!(f, "!{key}"),
            Test::In(values) if values.len() == 1 => write!(f, "{key}={}", list(values)),
            Test::In(values) => write!(f, "{key} in ({})", list(values)),
            Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", list(values)),
            Test::NotIn(values) => write!(f, "{key} notin ({})", list(values)),
            Test::Above(bound) => write!(f, "{key}>{bound}"),
            Test::Below(bound) => write!(f, "{key}<{bound}"),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.0.split_first() else { return f.write_str("*") };
        first.fmt(f)?;
        others.iter().try_for_each(|requirement| write!(f, ",{requirement}"))
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(given: String) -> Result<Self, String> {
        given.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn selects(selector: &str) -> bool {
        let labels = [("site", "paris"), ("example.com/rack", "7"), ("spare", ""), ("in", "in")];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        selector.parse::<Selector>().unwrap().matches(&labels)
    }

    #[test]
    fn every_operator_means_what_it_does_in_kubernetes() {
        for yes in [
            "*",
            "site",
            "!tier",
            "site=paris",
            "site == paris",
            "site!=rome",
            "tier!=edge",
            "site in (rome, paris)",
            "site notin(rome)",
            "tier notin (a,b)",
            "spare=",
            "spare in (,a)",
            "example.com/rack>6,example.com/rack<8",
            "in in (in)",
            " site , !tier ",
        ] {
            assert!(selects(yes), "{yes}");
        }
        for no in [
            "tier",
            "!site",
            "site=rome",
            "site=",
            "tier=",
            "site!=paris",
            "tier in (a)",
            "site notin (paris)",
            "site>1",
            "example.com/rack>7",
            "site=paris,tier",
        ] {
            assert!(!selects(no), "{no}");
        }
    }

    #[test]
    fn mistakes_say_what_was_expected() {
        for (bad, expected) in [
            ("", "\"*\" selects every device"),
            ("a=b,", "expected a label key, found the end"),
            ("a=b c=d", "expected a comma between requirements, found \"c\""),
            ("a in b", "expected a list such as (a,b)"),
            ("a in (b", "expected a comma or )"),
            ("!a=b", "expected a comma"),
            ("a like b", "expected =, !=, in, notin"),
            ("a>x", "whole number"),
            ("a=é", "not a valid label value"),
            (&"a,".repeat(3000), "at most 4096 bytes"),
        ] {
            let error = bad.parse::<Selector>().unwrap_err();
            assert!(error.contains(expected), "{bad}: {error}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_prints_as_itself(given in "(a|b|1| in | notin |[!=<>(), é]){0,9}") {
            if let Ok(selector) = given.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse::<Selector>(), Ok(selector));
            }
        }
    }
}
