//! The hours in which a device may replace running containers: `02:00-04:00`, `Mon-Fri 22:00-06:00`, `Sun`.

use crate::sys::local_time::MINUTES_A_DAY;
use crate::sys::text::quote;
use std::fmt;
use std::str::FromStr;

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const FORM: &str = "write it like \"02:00-04:00\", \"Mon-Fri 22:00-06:00\" or \"Sat,Sun\"";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Window {
    /// Those on which it opens, from Monday.
    days: [bool; 7],
    opens: u32,
    minutes: u32,
    written: String,
}

impl Window {
    /// `minute` counts from the start of Monday.
    pub fn contains(&self, minute: u32) -> bool {
        const WEEK: u32 = 7 * MINUTES_A_DAY;
        (0..).zip(self.days).any(|(day, open)| {
            open && (minute + WEEK - day * MINUTES_A_DAY - self.opens) % WEEK < self.minutes
        })
    }
}

fn days(list: &str) -> Option<[bool; 7]> {
    let day = |name: &str| DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    let mut days = [list.is_empty(); 7];
    for item in list.split_terminator(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|later| days[(first + later) % 7] = true);
    }
    Some(days)
}

fn time(given: &str) -> Option<u32> {
    let (hour, minute) = given.split_once(':').filter(|(_, minute)| minute.len() == 2)?;
    let (hour, minute) = (
        u32::from(hour.parse::<u8>().ok()?),
        minute.parse().ok().filter(|minute: &u32| *minute < 60)?,
    );
    Some(hour * 60 + minute).filter(|time| *time <= MINUTES_A_DAY)
}

impl FromStr for Window {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        // Word processors make a dash of a hyphen.
        let plain: String = given.replace(['–', '—'], "-").split_whitespace().collect();
        let plain = plain.to_ascii_lowercase();
        let (list, hours) =
            plain.split_at(plain.find(|c: char| c.is_ascii_digit()).unwrap_or(plain.len()));
        let hours = match hours {
            "" if !list.is_empty() => Some((0, MINUTES_A_DAY)),
            _ => hours.split_once('-').and_then(|(opens, closes)| time(opens).zip(time(closes))),
        };
        let Some((days, (opens, closes))) = days(list).zip(hours) else {
            return Err(format!("{} is not a window; {FORM}", quote(given)));
        };
        let (opens, written) = (opens % MINUTES_A_DAY, given.trim().into());
        match closes.checked_sub(opens).unwrap_or_else(|| closes + MINUTES_A_DAY - opens) {
            0 => Err(format!("{} closes as it opens; a whole day is 00:00-24:00", quote(given))),
            minutes => Ok(Self { days, opens, minutes, written }),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The hours of the week that start inside it.
    fn hours(given: &str) -> Vec<u32> {
        let window: Window = given.parse().unwrap();
        (0..7 * 24).filter(|hour| window.contains(hour * 60)).collect()
    }

    #[test]
    fn a_window_belongs_to_the_day_on_which_it_opens() {
        assert_eq!(hours("2:00-03:00"), [2, 26, 50, 74, 98, 122, 146]);
        assert_eq!(hours("Sunday 23:00 – 02:00"), [0, 1, 167]);
        assert_eq!(hours("SAT-mon, Wed 01:00-01:30"), [1, 49, 121, 145]);
        assert_eq!(hours("Tues"), Vec::from_iter(24..48));
        assert_eq!(hours("00:00-24:00").len(), 168);
        for bad in [
            "",
            "2-4",
            "02:00",
            "02:00-02:00",
            "02:60-04:00",
            "02:00-25:00",
            "Mo 02:00-04:00",
            "night",
            ",",
            "2:00am-4:00am",
        ] {
            assert!(bad.parse::<Window>().is_err(), "{bad:?}");
        }
    }

    proptest! {
        #[test]
        fn any_window_that_is_accepted_opens_some_time(given in "(Mon|sun|é|[-, ]){0,3}([0-9]{1,2}:[0-9]{2}-?){0,2}") {
            if let Ok(window) = given.parse::<Window>() {
                prop_assert!((0..7 * MINUTES_A_DAY).any(|minute| window.contains(minute)));
            }
        }
    }
}
