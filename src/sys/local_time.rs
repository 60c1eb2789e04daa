//! The time of day where the device stands, and whether anything vouches for it.

use super::clock;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::SystemTime;
use tz::TimeZone;

pub const MINUTES_A_DAY: u32 = 24 * 60;

/// As in libc, it is `TZ`, or else `/etc/localtime`, or else UTC.
pub(crate) fn zone() -> Result<TimeZone, String> {
    Ok(match std::env::var("TZ").ok().filter(|name| !name.is_empty()) {
        Some(name) => {
            TimeZone::from_posix_tz(&name).map_err(|_| "TZ names no time zone that is installed")?
        }
        None if !Path::new("/etc/localtime").exists() => TimeZone::utc(),
        None => TimeZone::local().map_err(|_| "/etc/localtime can't be read as a time zone")?,
    })
}

/// What a clock in `zone` shows at a minute since 1970, as such a minute too.
pub(crate) fn local_minute(zone: &TimeZone, minute: i64) -> i64 {
    minute
        + zone
            .find_local_time_type(minute * 60)
            .map_or(0, |local| i64::from(local.ut_offset()) / 60)
}

/// Minutes since Monday began, and the zone's short name.
pub fn minute_of_week(now: SystemTime) -> Result<(u32, String), String> {
    minute_in(&zone()?, now).ok_or("the time zone doesn't cover this date".into())
}

fn minute_in(zone: &TimeZone, now: SystemTime) -> Option<(u32, String)> {
    let seconds = i64::try_from(clock::since_epoch(now).as_secs()).ok()?;
    let local = zone.find_local_time_type(seconds).ok()?;
    // 1970 began on a Thursday.
    let day = i64::from(MINUTES_A_DAY);
    let minute =
        ((seconds + i64::from(local.ut_offset())).div_euclid(60) + 3 * day).rem_euclid(7 * day);
    let name = Some(local.time_zone_designation()).filter(|name| !name.is_empty());
    Some((minute as u32, name.unwrap_or("UTC").into()))
}

/// The unit's sandbox forbids asking the kernel, so systemd does that. It may block.
pub fn is_synchronised() -> bool {
    let ask = || {
        let mut timedatectl = Command::new("timedatectl");
        timedatectl
            .args(["show", "--value", "--property=NTPSynchronized"])
            .stdin(Stdio::null())
            .output()
    };
    Path::new("/run/systemd/timesync/synchronized").exists()
        || ask().is_ok_and(|answer| answer.stdout == b"yes\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_time_follows_the_zone_and_its_summer_time() {
        let paris = TimeZone::from_posix_tz("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let at = |utc| minute_in(&paris, humantime::parse_rfc3339(utc).unwrap()).unwrap();
        assert_eq!(at("2027-01-03T23:30:00Z"), (30, "CET".into()));
        assert_eq!(at("2040-07-03T10:00:00Z"), (MINUTES_A_DAY + 12 * 60, "CEST".into()));
    }
}
