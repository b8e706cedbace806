//! The value of a flag that takes a time.

use crate::{
    model::{Millis, unix_millis},
    resources::parse_time,
};

/// Reads a time, or how long ago it was.
pub fn parse_time_or_age(text: &str) -> Result<Millis, String> {
    if let Ok(age) = humantime::parse_duration(text) {
        return Ok(unix_millis().saturating_sub(age.as_millis().try_into().unwrap_or(Millis::MAX)));
    }
    parse_time(text).map_err(|cause| {
        format!("{cause}; give a time such as 2026-03-01T12:00:00Z or 2026-03-01T20:00:00+08:00, or an age such as 90m")
    })
}
