//! The Gregorian calendar in UTC, and times as text.

use std::time::UNIX_EPOCH;

use super::{Span, Time};

/// The days from 1 January 1970 to the first of a month. Months count from that January.
pub fn first_day(month: i64) -> i64 {
    // A year that begins in March has its leap day last.
    let since_march_of_year_zero = month + 1970 * 12 - 2;
    let (year, month) = (since_march_of_year_zero / 12, since_march_of_year_zero % 12);
    365 * year + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 - 719_468
}

/// The month that a day is in.
pub fn month_of(day: i64) -> i64 {
    // 400 years have 4,800 months and 146,097 days, and no month strays as far as a week from that pace.
    let month = (day + 7) * 4_800 / 146_097;
    month - i64::from(first_day(month) > day)
}

/// humantime reads only UTC, so an offset is applied here.
pub fn rfc3339(text: &str) -> Option<Time> {
    let text = text.to_ascii_uppercase();
    let (local, offset) = text.split_at_checked(text.rfind(['Z', '+', '-']).filter(|at| *at > 10)?)?;
    let local = humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?;
    let local = Time(u64::try_from(local.as_micros()).ok()?);
    if offset == "Z" {
        return Some(local);
    }
    let (hours, minutes) = offset.strip_prefix(['+', '-'])?.split_once(':')?;
    let part = |text: &str, most| text.parse::<u8>().ok().filter(|it| text.len() == 2 && *it <= most).map(u64::from);
    let shift = Span::secs(60 * (60 * part(hours, 23)? + part(minutes, 59)?));
    Some(if offset.starts_with('+') { local - shift } else { local + shift })
}
