//! How far a change has got. The operator opens gates, and each device works out whether one lets it in.

pub use super::released::rollout::*;

use super::is_default;
use super::labels::Labels;
use super::names::DeviceId;
use super::selector::Selector;
use super::spec::Span;
use crate::sys::digest;
use crate::sys::text::quote;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

pub const MAX_WAVES: usize = 16;

/// The devices that a step adds. A count or share is of all that are online, not of those left.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Wave {
    Selector(Selector),
    Count(u32),
    /// In hundredths of a percent.
    Share(u32),
}

impl Wave {
    pub const WHOLE: u32 = 10_000;
    pub const ALL: Self = Self::Share(Self::WHOLE);
}

/// `12.5` as 1250.
fn hundredths(percent: &str) -> Option<u32> {
    let (whole, part) = percent.split_once('.').unwrap_or((percent, ""));
    let digits = format!("{whole}{part:0<2}");
    (part.len() <= 2 && digits.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| digits.parse().ok())?
}

impl FromStr for Wave {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let given = given.trim();
        if let Some(percent) = given.strip_suffix('%') {
            let share =
                hundredths(percent.trim_end()).filter(|share| (1..=Self::WHOLE).contains(share));
            return share
                .map(Self::Share)
                .ok_or_else(|| format!("{} is not a share from 0.01% to 100%", quote(given)));
        } else if given == "*" {
            return Ok(Self::ALL);
        } else if given.is_empty()
            || given.contains(|c: char| !c.is_ascii_digit() && !"+-.".contains(c))
        {
            return given.parse().map(Self::Selector);
        }
        let count = given.parse().ok().filter(|count| *count > 0);
        count.map(Self::Count).ok_or_else(|| {
            format!("{} is not a number of devices; a share is written like \"10%\"", quote(given))
        })
    }
}

impl fmt::Display for Wave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Selector(selector) => selector.fmt(f),
            Self::Count(count) => count.fmt(f),
            Self::Share(share) => {
                let number = format!("{}.{:02}", share / 100, share % 100);
                write!(f, "{}%", number.trim_end_matches('0').trim_end_matches('.'))
            }
        }
    }
}

impl TryFrom<String> for Wave {
    type Error = String;

    fn try_from(given: String) -> Result<Self, String> {
        given.parse()
    }
}

impl From<Wave> for String {
    fn from(wave: Wave) -> Self {
        wave.to_string()
    }
}

/// How changes are to be rolled out. With no waves, every device takes one at once.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The last is [`Wave::ALL`].
    pub waves: Vec<Wave>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_failures: u32,
    /// How long a device may take, not counting its wait for an update window.
    #[serde(skip_serializing_if = "is_default")]
    pub deadline: Option<Span>,
}

/// Checks that each wave can add something, and ends them with the one that takes every device.
pub fn complete(mut waves: Vec<Wave>) -> Result<Vec<Wave>, String> {
    if waves.is_empty() {
        return Err("there is no wave; give some, such as \"1\", \"10%\" and \"100%\"".into());
    } else if waves.len() > MAX_WAVES {
        return Err(format!("a rollout has at most {MAX_WAVES} waves"));
    }
    for (index, wave) in waves.iter().enumerate() {
        let covers = |earlier: &&Wave| match (earlier, wave) {
            (Wave::Count(more), Wave::Count(less)) | (Wave::Share(more), Wave::Share(less)) => {
                more >= less
            }
            _ => **earlier == Wave::ALL || *earlier == wave,
        };
        if let Some(earlier) = waves[..index].iter().find(covers) {
            return Err(format!(
                "the wave {wave} adds nothing after {earlier}; counts and shares are totals, so they must rise"
            ));
        }
    }
    if waves.last() != Some(&Wave::ALL) {
        waves.push(Wave::ALL);
    }
    Ok(waves)
}

/// A wave that has begun. With neither `selector` nor `through`, it lets every device in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    /// From 0. A wave has further gates if all of its first devices failed.
    pub wave: usize,
    /// Of the write that opened it. A device that reports an earlier one has not seen it.
    pub generation: u64,
    /// In Unix milliseconds by the server's clock.
    pub opened: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub selector: Option<Selector>,
    /// The highest [`rank`] that passes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub through: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Devices fetch the change, and no wave has begun.
    Staged,
    Running,
    Paused,
    Halted,
    Done,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Staged => "staged",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Halted => "halted",
            Self::Done => "done",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RolloutProgress {
    /// The generation at which it began. A driver changes only the rollout whose id it has.
    pub id: u64,
    pub state: State,
    pub policy: Policy,
    pub gates: Vec<Gate>,
}

/// A device's place in the queue for `subject`. Each deployment thus has canaries of its own, and
/// always the same. Agents of every version must agree on it.
pub fn rank(subject: &str, device: &DeviceId) -> u32 {
    u32::from_str_radix(&digest::short(format!("{subject}\n{device}").as_bytes(), 8), 16)
        .unwrap_or(0)
}

impl RolloutProgress {
    /// The first gate that lets the device in.
    pub fn gate(&self, subject: &str, device: &DeviceId, labels: &Labels) -> Option<&Gate> {
        let mut own = None;
        self.gates.iter().find(|gate| {
            gate.selector.as_ref().is_none_or(|selector| selector.matches(labels))
                && gate
                    .through
                    .is_none_or(|last| *own.get_or_insert_with(|| rank(subject, device)) <= last)
        })
    }

    /// Whether some devices may have the change while it is not settled that all will.
    pub fn is_under_way(&self) -> bool {
        matches!(self.state, State::Running | State::Paused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn waves(given: &[&str]) -> Result<String, String> {
        let waves = given.iter().map(|wave| wave.parse()).collect::<Result<_, _>>()?;
        Ok(complete(waves)?.iter().map(Wave::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn waves_rise_and_end_with_every_device() {
        assert_eq!(waves(&["ring=lab", "2", ".5 %", "10.0%"]).unwrap(), "ring=lab 2 0.5% 10% 100%");
        assert_eq!(waves(&["*"]).unwrap(), "100%");
        for bad in [
            &["0"][..],
            &["0.1"],
            &["-1"],
            &["0%"],
            &["101%"],
            &["%"],
            &[""],
            &[],
            &["5", "5"],
            &["20%", "10%"],
            &["100%", "a=b"],
        ] {
            assert!(waves(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_rank_never_changes_between_versions_of_the_agent() {
        // printf 'web\ntill-07' | sha256sum
        assert_eq!(rank("web", &"till-07".parse().unwrap()), 0xe45e_0141);
    }

    proptest! {
        #[test]
        fn a_wave_reads_back_as_written(given in "[0-9a.%=*, ]{0,8}") {
            if let Ok(wave) = given.parse::<Wave>() {
                prop_assert_eq!(wave.to_string().parse(), Ok(wave));
            }
        }
    }
}
