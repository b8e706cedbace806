//! Reads a point in time. Every flag and field that takes one comes here, so a text means the same in all of them.

use jiff::{
    civil::{self, DateTime},
    fmt::{strtime, temporal::Pieces},
    tz::Offset,
};

use crate::model::Millis;

/// A CEL test for the spellings that begin with the date in digits. [`parse_time`] reads all that pass it, so the API
/// server never stores a time that the operator cannot read. The pattern checks the clock, and `timestamp` the date.
pub(super) const TIME_RULE: &str = concat!(
    "self.matches('^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.,][0-9]{1,9})?)?",
    r"( UTC| GMT|([Zz]|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)(\\[[A-Za-z0-9_/:+-]+\\])?",
    "| [+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?( ([A-Za-z]+|[+-][0-9]{2,4})( m=[+-][0-9.]+)?)?)?$')",
    " && timestamp(self.substring(0, 10) + 'T00:00:00Z') >= timestamp('1970-01-01T00:00:00Z')"
);

/// What `date` prints in the C and English locales, `date -R`, and Java's `Date`.
const WORDED_FORMATS: [&str; 6] = [
    "%a %b %d %H:%M:%S %z %Y",
    "%a %b %d %I:%M:%S %p %z %Y",
    "%a %d %b %H:%M:%S %z %Y",
    "%a %d %b %Y %H:%M:%S %z",
    "%a %d %b %Y %I:%M:%S %p %z",
    "%a, %d %b %Y %H:%M:%S %z",
];

#[derive(Debug, thiserror::Error)]
pub enum TimeError {
    #[error("the zone has a name but no offset, and names such as CST have several meanings")]
    ZoneName,
    #[error("a bare number could be seconds, milliseconds or a date")]
    BareNumber,
    #[error("the time of day is missing")]
    DateAlone,
    #[error("{0}")]
    Invalid(#[from] jiff::Error),
    #[error("it is not written as year-month-day, time of day and offset")]
    UnknownForm,
}

/// A time with an offset is that instant, and one without a zone is UTC. A time before 1970 gives 0, which is before
/// every message too.
pub fn parse_time(text: &str) -> Result<Millis, TimeError> {
    let text = text.trim();
    let (local, offset) = match text.as_bytes() {
        [] => Err(TimeError::UnknownForm),
        _ if text.parse::<f64>().is_ok() => Err(TimeError::BareNumber),
        [b'0'..=b'9', _, _, _, b'-', ..] => parse_numeric(text),
        _ => parse_worded(text),
    }?;
    // A `Timestamp` would not hold the last day of the year 9999, which people write for "no end".
    let since_epoch = local.duration_since(civil::date(1970, 1, 1).into()) - offset.duration_since(Offset::UTC);
    Ok(since_epoch.as_millis().try_into().unwrap_or(0))
}

/// ISO 8601, with what Java and Go add to it. Beside an offset, the name of a zone says nothing more about the instant.
fn parse_numeric(text: &str) -> Result<(DateTime, Offset), TimeError> {
    let before_java_zone = text.strip_suffix(']').and_then(|text| Some(text.rsplit_once('[')?.0));
    let text = before_java_zone.unwrap_or(text);
    let text = text.split_once(" m=").map_or(text, |(before_go_monotonic_clock, _)| before_go_monotonic_clock);
    let mut words = text.split_whitespace();
    let mut iso = words.next().unwrap_or_default().to_owned();
    if !iso.contains(['T', 't']) {
        iso.extend(words.next().into_iter().flat_map(|clock| ["T", clock]));
    }
    match words.collect::<Vec<_>>()[..] {
        [] => {}
        ["UTC" | "GMT" | "Z"] => iso.push('Z'),
        [offset] if is_offset(offset) => iso.push_str(offset),
        [offset, name] if is_offset(offset) && (is_offset(name) || name.chars().all(char::is_alphabetic)) => {
            iso.push_str(offset);
        }
        [name] if is_zone_name(name) => return Err(TimeError::ZoneName),
        _ => return Err(TimeError::UnknownForm),
    }
    let pieces = Pieces::parse(&iso)?;
    let local = pieces.date().to_datetime(pieces.time().ok_or(TimeError::DateAlone)?);
    match pieces.to_numeric_offset() {
        None if before_java_zone.is_some() || pieces.time_zone_annotation().is_some() => Err(TimeError::ZoneName),
        offset => Ok((local, offset.unwrap_or(Offset::UTC))),
    }
}

/// The library's RFC 2822 parser is not used, because it takes CST for Chicago, where `date` may have meant China.
fn parse_worded(text: &str) -> Result<(DateTime, Offset), TimeError> {
    let words = text.split_whitespace().map(|word| match word {
        "UTC" | "GMT" => Ok("+0000".into()),
        _ if is_offset(word) => Ok(format!("{word:0<5}")),
        _ if is_zone_name(word) => Err(TimeError::ZoneName),
        _ => Ok(word.into()),
    });
    let text = words.collect::<Result<Vec<_>, _>>()?.join(" ");
    let parsed = WORDED_FORMATS.iter().find_map(|format| strtime::parse(format, &text).ok());
    let parsed = parsed.ok_or(TimeError::UnknownForm)?;
    Ok((parsed.to_datetime()?, parsed.offset().ok_or(TimeError::UnknownForm)?))
}

fn is_offset(word: &str) -> bool {
    word.len() >= "+08".len() && word.starts_with(['+', '-'])
}

/// An abbreviation such as `CST`, or a name such as `Asia/Shanghai`.
fn is_zone_name(word: &str) -> bool {
    let is_abbreviation = word.len() >= 3 && word.bytes().all(|byte| byte.is_ascii_uppercase());
    is_abbreviation || (word.starts_with(char::is_uppercase) && word.contains('/'))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// 2027-01-04T02:00:00Z.
    pub const INSTANT: Millis = 1_799_028_000_000;
    /// Spellings of [`INSTANT`].
    pub const NUMERIC: [&str; 22] = [
        "2027-01-04T02:00:00Z",
        "2027-01-04t02:00:00z",
        "2027-01-04T02:00:00",
        "2027-01-04 02:00",
        "2027-01-04 02:00:00 UTC",
        "2027-01-04T10:00:00.000+08:00",
        "2027-01-04T10:00:00+0800",
        "2027-01-04 10:00:00+08",
        "2027-01-04T10:00+08:00",
        "2027-01-04T07:45:00+05:45",
        "2027-01-03T18:00:00-08:00",
        "2027-01-04 10:00:00.000000+08:00",
        "2027-01-04T10:00:00,000000000+08:00",
        "2027-01-04T10:00+08:00[Asia/Shanghai]",
        "2027-01-04T10:00+08:00[GMT+08:00]",
        "2027-01-04T02:00Z[UTC]",
        "2027-01-03T23:00:00.000000001-03:00[America/Argentina/Buenos_Aires]",
        "2027-01-04 10:00:00 +0800",
        "2027-01-04 10:00:00 +0800 CST",
        "2027-01-04 10:00:00 +0800 +08",
        "2027-01-04 02:00:00 +0000 UTC",
        "2027-01-04 10:00:00.000000001 +0800 CST m=+0.000012345",
    ];

    #[test]
    fn a_time_is_the_same_instant_however_it_is_printed() {
        let worded = [
            "Mon Jan  4 02:00:00 UTC 2027",
            "Mon Jan 04 02:00:00 GMT 2027",
            "Mon Jan  4 10:00:00 +08 2027",
            "Sun Jan  3 11:00:00 PM -03 2027",
            "Mon  4 Jan 02:00:00 GMT 2027",
            "Mon 04 Jan 2027 02:00:00 UTC",
            "Mon 04 Jan 2027 02:00:00 AM UTC",
            "Mon, 04 Jan 2027 10:00:00 +0800",
            "Mon, 04 Jan 2027 02:00:00 GMT\r",
        ];
        for text in NUMERIC.into_iter().chain(worded) {
            assert_eq!(parse_time(text).map_err(|error| error.to_string()), Ok(INSTANT), "{text}");
        }
        assert_eq!(parse_time("2027-01-04T10:00:00.1239+08:00").unwrap(), INSTANT + 123);
    }

    #[test]
    fn the_ends_of_the_calendar_can_be_named() {
        assert_eq!(parse_time("1970-01-01T00:00:00+08:00").unwrap(), 0);
        assert_eq!(parse_time("9999-12-31T23:59:59Z").unwrap(), 253_402_300_799_000);
    }

    #[test]
    fn an_unclear_time_is_refused_with_its_cause() {
        for (text, cause) in [
            ("Mon Jan  4 10:00:00 CST 2027", "no offset"),
            ("Mon, 04 Jan 2027 10:00:00 CST", "no offset"),
            ("2027-01-04 10:00:00 CST", "no offset"),
            ("2027-01-04 10:00:00 Asia/Shanghai", "no offset"),
            ("2027-01-04T10:00[Asia/Shanghai]", "no offset"),
            ("1799028000", "bare number"),
            ("2027-01-04", "time of day is missing"),
            ("2027-02-30T10:00:00Z", "day"),
            ("Tue Jan  4 02:00:00 UTC 2027", "weekday"),
            ("2027-01-04T10:00:00.000+8", "offset"),
            ("2027-01-04T10:00:00 08:00", "year-month-day"),
            ("2027-01-04 10:00:00 PM", "year-month-day"),
            ("2027-01-04 10:00:00 UTC+8", "year-month-day"),
            ("01/04/2027 10:00", "year-month-day"),
            ("", "year-month-day"),
        ] {
            let error = parse_time(text).expect_err(text).to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
