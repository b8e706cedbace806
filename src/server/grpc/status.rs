//! How outcomes are told to gRPC clients.

use super::proto::{Code, Status};
use crate::{
    model::{Refusal, RefusalKind},
    wire::CallError,
};

pub fn ok() -> Status {
    Status { code: Code::Ok.into(), text: String::new() }
}

/// The status that goes inside a reply, and the rest of that reply, which is empty after a failure.
pub fn split<T: Default>(result: Result<T, CallError>) -> (Option<Status>, T) {
    match result {
        Ok(value) => (Some(ok()), value),
        Err(error) => (Some(failure(error)), T::default()),
    }
}

pub fn failure(error: CallError) -> Status {
    let code = match &error {
        CallError::Unreachable(_) => Code::ServerError,
        CallError::Refused(refusal) => match refusal.kind {
            RefusalKind::Invalid | RefusalKind::Conflict | RefusalKind::OutOfSequence => Code::BadRequest,
            RefusalKind::Unsupported => Code::Unsupported,
            RefusalKind::NoTopic => Code::NoTopic,
            RefusalKind::NoGroup => Code::NoGroup,
            RefusalKind::Stale => Code::StaleReceipt,
            RefusalKind::Busy => Code::Busy,
            RefusalKind::Unauthenticated => Code::Unauthenticated,
            RefusalKind::Forbidden => Code::Forbidden,
            RefusalKind::Full | RefusalKind::Damaged => Code::ServerError,
        },
    };
    Status { code: code.into(), text: error.to_string() }
}

/// For a call that is turned away before its method, and so its type of reply, is looked at.
pub fn rejection(refusal: Refusal) -> tonic::Status {
    let code = match refusal.kind {
        RefusalKind::Unauthenticated => tonic::Code::Unauthenticated,
        RefusalKind::Forbidden => tonic::Code::PermissionDenied,
        RefusalKind::Busy => tonic::Code::ResourceExhausted,
        _ => tonic::Code::InvalidArgument,
    };
    tonic::Status::new(code, refusal.text)
}
