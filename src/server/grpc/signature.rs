//! RocketMQ 5's access-key signature: an HMAC of the date header, and of nothing else.

use std::time::{Duration, SystemTime};

use hmac::{Hmac, KeyInit, Mac};

/// Most clients write their local time and call it UTC, so a date says little more than the day.
const SKEW_LIMIT: Duration = Duration::from_secs(15 * 3600);

pub struct Signature<'a> {
    pub access_key: &'a str,
    hex: &'a str,
}

impl<'a> Signature<'a> {
    /// Reads `MQv2-HMAC-SHA1 Credential=KEY, SignedHeaders=x-mq-date-time, Signature=HEX`.
    pub fn parse(authorization: &'a str) -> Option<Self> {
        let parts = authorization.strip_prefix("MQv2-HMAC-SHA1 ")?;
        let part = |name| parts.split(',').find_map(|part| part.trim().strip_prefix(name));
        // Go follows the key with a region and a service.
        Some(Self { access_key: part("Credential=")?.split('/').next()?, hex: part("Signature=")? })
    }

    pub fn is_of(&self, date: &str, secret_key: &str) -> bool {
        let mac = Hmac::<sha1::Sha1>::new_from_slice(secret_key.as_bytes()).expect("HMAC takes a key of any length");
        hex::decode(self.hex).is_ok_and(|signature| mac.chain_update(date).verify_slice(&signature).is_ok())
    }
}

/// Takes `yyyyMMddTHHmmssZ` and RFC 3339, and looks no closer than the hour.
pub fn is_recent(date: &str, now: SystemTime) -> bool {
    let digits: String = date.chars().filter(char::is_ascii_digit).take(10).collect();
    if digits.len() < 10 {
        return false;
    }
    let hour = format!("{}-{}-{}T{}:00:00Z", &digits[..4], &digits[4..6], &digits[6..8], &digits[8..]);
    let skew = |then| now.duration_since(then).unwrap_or_else(|ahead| ahead.duration());
    humantime::parse_rfc3339(&hour).is_ok_and(|then| skew(then) <= SKEW_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_recent_in_any_time_zone_but_not_a_day_later() {
        let now = humantime::parse_rfc3339("2027-01-02T12:59:00Z").unwrap();
        for date in ["20270102T005900Z", "20270103T025900Z", "2027-01-02T12:59:00.5+00:00"] {
            assert!(is_recent(date, now), "{date}");
        }
        for date in ["20270101T125900Z", "20270103T125900Z", "20271302T125900Z", "today", ""] {
            assert!(!is_recent(date, now), "{date}");
        }
    }
}
