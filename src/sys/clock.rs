//! The wall clock. Windows and schedules go by it once it is vouched for, and timers never do.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

const BUILD_TIME: u64 = match u64::from_str_radix(env!("FLEET_BUILD_TIME"), 10) {
    Ok(seconds) => seconds,
    Err(_) => panic!("build.rs sets FLEET_BUILD_TIME to a number"),
};

/// The last second that RFC 3339 can express.
const YEAR_9999: Duration = Duration::from_secs(253_402_300_799);

/// A time that has surely passed.
pub fn built_at() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(BUILD_TIME)
}

/// Whether `now` is surely wrong. The day's margin forgives a build machine that ran fast.
pub fn is_behind(now: SystemTime) -> bool {
    now + Duration::from_secs(86_400) < built_at()
}

/// Time since 1970, and zero for anything earlier.
pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn unix_millis(time: SystemTime) -> u64 {
    since_epoch(time).as_millis() as u64
}

/// `2026-01-31T08:00:00Z`. Clamped, since `humantime` panics outside 1970 to 9999.
pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(printable(time)).to_string()
}

/// As [`rfc3339`], with milliseconds.
pub fn rfc3339_millis(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(printable(time)).to_string()
}

/// Splits `2026-01-31T08:00:00.5+01:00 text` into its Unix milliseconds and its text.
pub(crate) fn dated(line: &[u8]) -> Option<(u64, &[u8])> {
    let (stamp, text) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    let stamp = str::from_utf8(stamp).ok()?;
    let (local, zone) = stamp.split_at(stamp.rfind(['Z', '+', '-'])?);
    let local = since_epoch(humantime::parse_rfc3339_weak(local).ok()?).as_millis() as i64;
    let minutes = zone.replace(':', "").parse::<i64>().map_or(0, |it| it / 100 * 60 + it % 100);
    Some(((local - minutes * 60_000).try_into().ok()?, &text[1..]))
}

fn printable(time: SystemTime) -> SystemTime {
    UNIX_EPOCH + since_epoch(time).min(YEAR_9999)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absurd_clocks_still_print() {
        assert_eq!(rfc3339(UNIX_EPOCH - Duration::from_secs(5)), "1970-01-01T00:00:00Z");
        assert_eq!(rfc3339(UNIX_EPOCH + YEAR_9999 * 2), "9999-12-31T23:59:59Z");
    }
}
