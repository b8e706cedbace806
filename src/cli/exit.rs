//! How a failed command ends: its error with all causes, and a code that a script can act on.

use std::{io, process::ExitCode};

use super::printable;
use crate::{
    client::SendError,
    model::{Refusal, RefusalKind},
    wire::CallError,
};

pub const HELP: &str = "Exit codes:
  0  done
  1  failed
  2  wrong usage
  3  the broker is unreachable, busy or full; trying again may help
  4  no such topic or group
  5  credentials are missing, wrong or lack the right";

const FAILED: u8 = 1;
const TRY_AGAIN: u8 = 3;
const NOT_FOUND: u8 = 4;
const DENIED: u8 = 5;

pub fn report(error: &anyhow::Error) -> ExitCode {
    // The reader of our output, such as `head`, has seen enough.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    for line in format!("error: {error:#}").lines() {
        // Standard error has no buffer, so this would otherwise leave a character at a time.
        let line = printable(line).to_string();
        eprintln!("{line}");
    }
    error.chain().find_map(code).unwrap_or(FAILED).into()
}

fn code(cause: &(dyn std::error::Error + 'static)) -> Option<u8> {
    let send = cause.downcast_ref::<SendError>().or_else(|| cause.downcast_ref::<Box<SendError>>().map(Box::as_ref));
    let refusal = match (cause.downcast_ref(), send) {
        (Some(CallError::Unreachable(_)), _) | (_, Some(SendError::InDoubt(_))) => return Some(TRY_AGAIN),
        (Some(CallError::Refused(refusal)), _) | (_, Some(SendError::Refused(refusal))) => refusal,
        _ => cause.downcast_ref::<Refusal>()?,
    };
    Some(match refusal.kind {
        RefusalKind::Busy | RefusalKind::Full => TRY_AGAIN,
        RefusalKind::NoTopic | RefusalKind::NoGroup => NOT_FOUND,
        RefusalKind::Unauthenticated | RefusalKind::Forbidden => DENIED,
        _ => FAILED,
    })
}
