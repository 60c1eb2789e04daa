//! A cron expression, and the times that it names. Pure: times are minutes since 1970.

use crate::protocol::names::checked_name;
use crate::sys::text::quote;

const DAY: i64 = 24 * 60;
/// No zone's clock changes by more than this at once.
const SHIFT: i64 = 3 * 60;
/// Eight years can lie between two leap days.
const SEARCH_DAYS: i64 = 9 * 366;
const WORDS: [(&str, &str); 7] = [
    ("@hourly", "0 * * * *"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("@monthly", "0 0 1 * *"),
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
];
/// Each field's name, its least and greatest value, and the names of its values from the least on.
const FIELDS: [(&str, u32, u32, &str); 5] = [
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 0, 7, "sun mon tue wed thu fri sat"),
];

checked_name!(
    /// When a container runs, as cron's five fields.
    Schedule,
    |given: &str| match Times::parse(given)?.first_after(0) {
        Some(_) => Ok(()),
        None => Err(format!("{} names a day that never comes", quote(given))),
    }
);

struct Times {
    /// A bit for each value of each field.
    sets: [u64; 5],
    /// As in cron, either suffices if neither the day nor the weekday starts with `*`.
    is_either_day: bool,
}

fn parse_item(item: &str, (_, least, most, names): (&str, u32, u32, &str)) -> Option<u64> {
    let value = |word: &str| {
        let named = names.split_whitespace().position(|name| name.eq_ignore_ascii_case(word));
        named
            .map(|at| at as u32 + least)
            .or(word.parse().ok())
            .filter(|it| (least..=most).contains(it))
    };
    let (range, step) = match item.split_once('/') {
        Some((range, step)) => {
            (range, Some(step.parse().ok().filter(|it| (1..=most).contains(it))?))
        }
        None => (item, None),
    };
    let (from, to) = match range.split_once('-') {
        _ if range == "*" => (least, most),
        // Sunday is both 0 and 7.
        Some((from, to)) if most == 7 && value(to) == Some(0) && value(from) > Some(0) => {
            (value(from)?, 7)
        }
        Some((from, to)) => (value(from)?, value(to)?),
        None => (value(range)?, if step.is_some() { most } else { value(range)? }),
    };
    let set = (from..=to).step_by(step.unwrap_or(1) as usize).fold(0, |set, at| set | 1 << at);
    (set != 0).then_some(set)
}

impl Times {
    fn parse(given: &str) -> Result<Self, String> {
        let spelt = WORDS.iter().find(|(word, _)| *word == given).map_or(given, |(_, spelt)| spelt);
        let fields = Vec::from_iter(spelt.split_whitespace());
        if fields.len() != FIELDS.len() || given.len() > 256 {
            return Err(format!(
                "{} is not a schedule; give the minute, hour, day, month and weekday, as in \"30 3 * * mon-fri\"",
                quote(given)
            ));
        }
        let mut sets = [0; 5];
        for (at, field @ (name, least, most, names)) in FIELDS.into_iter().enumerate() {
            for item in fields[at].split(',') {
                sets[at] |= parse_item(item, field).ok_or_else(|| {
                    format!(
                        "the {name} can't be {}; use {least} to {most}{}, a rising range, * or */N",
                        quote(item),
                        names
                            .get(4..7)
                            .map(|name| format!(", a name such as {name}"))
                            .unwrap_or_default()
                    )
                })?;
            }
        }
        sets[4] |= sets[4] >> 7;
        Ok(Self { sets, is_either_day: !fields[2].starts_with('*') && !fields[4].starts_with('*') })
    }

    fn has(&self, field: usize, value: i64) -> bool {
        self.sets[field] >> value & 1 == 1
    }

    fn has_day(&self, day: i64) -> bool {
        tz::UtcDateTime::from_timespec(day * DAY * 60, 0).is_ok_and(|date| {
            let by_date = self.has(2, date.month_day().into());
            let by_week = self.has(4, date.week_day().into());
            self.has(3, date.month().into())
                && if self.is_either_day { by_date || by_week } else { by_date && by_week }
        })
    }

    fn has_time(&self, minute: i64) -> bool {
        self.has(0, minute.rem_euclid(60)) && self.has(1, minute.rem_euclid(DAY) / 60)
    }

    /// By a clock that never changes.
    fn first_after(&self, minute: i64) -> Option<i64> {
        let days = (minute / DAY..minute / DAY + SEARCH_DAYS).filter(|day| self.has_day(*day));
        days.flat_map(|day| day * DAY..(day + 1) * DAY)
            .find(|at| *at > minute && self.has_time(*at))
    }
}

impl Schedule {
    /// The first run after `now`. `local` gives what the device's clock shows at a time.
    ///
    /// A time that summer time skips comes right after the change, and one that it repeats comes
    /// once. A schedule for every hour just goes on.
    pub(crate) fn next(&self, now: i64, local: &dyn Fn(i64) -> i64) -> Option<i64> {
        let times = Times::parse(&self.0).ok()?;
        let is_named = |at: &i64| times.has_time(local(*at)) && times.has_day(local(*at) / DAY);
        if times.sets[1].count_ones() == 24
            && let Some(soon) = (now + 1..=now + 60).find(is_named)
        {
            return Some(soon);
        }
        let due = times.first_after((now - SHIFT..=now).map(local).max()?)?;
        let roughly = due - (local(now) - now);
        ((roughly - SHIFT).max(now + 1)..=roughly + SHIFT).find(|at| local(*at) >= due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, UNIX_EPOCH};

    /// The next runs in Paris. All times are in UTC.
    fn runs(schedule: &str, from: &str, count: usize) -> String {
        let zone = tz::TimeZone::from_posix_tz("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let local =
            |at: i64| at + i64::from(zone.find_local_time_type(at * 60).unwrap().ut_offset()) / 60;
        let schedule: Schedule = schedule.parse().unwrap();
        let from = humantime::parse_rfc3339(&format!("{from}:00Z")).unwrap();
        let from = from.duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 / 60;
        let all = std::iter::successors(Some(from), |now| schedule.next(*now, &local));
        let show = |at| {
            crate::sys::clock::rfc3339(UNIX_EPOCH + Duration::from_mins(at as u64))[..16].to_owned()
        };
        all.skip(1).take(count).map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_fields_mean_what_they_do_in_cron() {
        // A Friday.
        let from = "2027-01-01T12:00";
        assert_eq!(
            runs("*/25 * * * *", from, 3),
            "2027-01-01T12:25 2027-01-01T12:50 2027-01-01T13:00"
        );
        assert_eq!(runs("30 3 * * MON-fri", from, 2), "2027-01-04T02:30 2027-01-05T02:30");
        assert_eq!(
            runs("0 9 * * sat-sun", from, 3),
            "2027-01-02T08:00 2027-01-03T08:00 2027-01-09T08:00"
        );
        assert_eq!(runs("0 9 5 * 7", from, 2), "2027-01-03T08:00 2027-01-05T08:00");
        assert_eq!(runs("0 9 */2 * sun", from, 2), "2027-01-03T08:00 2027-01-17T08:00");
        assert_eq!(runs("0 12 29 feb *", from, 2), "2028-02-29T11:00 2032-02-29T11:00");
        assert_eq!(runs("@monthly", "2027-03-02T00:00", 1), "2027-03-31T22:00");
    }

    #[test]
    fn summer_time_neither_skips_a_run_nor_doubles_one() {
        assert_eq!(runs("30 2 * * *", "2027-03-27T12:00", 2), "2027-03-28T01:00 2027-03-29T00:30");
        assert_eq!(runs("30 2 * * *", "2027-10-30T12:00", 2), "2027-10-31T00:30 2027-11-01T01:30");
        assert_eq!(
            runs("30 * * * *", "2027-10-31T00:00", 3),
            "2027-10-31T00:30 2027-10-31T01:30 2027-10-31T02:30"
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (given, words) in [
            ("* * * *", "give the minute"),
            ("0 0 0 * * *", "give the minute"),
            ("60 * * * *", "the minute can't be \"60\""),
            ("* 5-2 * * *", "the hour"),
            ("*/0 * * * *", "the minute"),
            ("* * * * 1,", "the weekday"),
            ("0 0 30 2 *", "never comes"),
        ] {
            assert!(given.parse::<Schedule>().unwrap_err().contains(words), "{given}");
        }
    }
}
