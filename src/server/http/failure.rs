use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    model::{Refusal, RefusalKind},
    wire::CallError,
};

/// Why a call failed.
#[derive(Serialize, JsonSchema)]
pub struct Failure {
    #[serde(skip)]
    status: StatusCode,
    /// One word for programs, such as `NoTopic`, `Stale` or `Unavailable`.
    error: String,
    /// The cause and the remedy.
    message: String,
    /// In answer to a settle: the receipts whose outcomes had no effect. All others took effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stale: Vec<String>,
}

impl Failure {
    pub fn new(status: StatusCode, error: impl Into<String>, message: impl Into<String>) -> Self {
        Self { status, error: error.into(), message: message.into(), stale: Vec::new() }
    }

    pub fn stale(stale: Vec<String>) -> Self {
        let text = "a delivery had ended before it was settled, so its message may be handled again; \
                    ask for a longer holdMs, or extend it";
        Self { stale, ..RefusalKind::Stale.because(text).into() }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.kind {
            RefusalKind::Invalid | RefusalKind::Unsupported => StatusCode::BAD_REQUEST,
            RefusalKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            RefusalKind::Forbidden => StatusCode::FORBIDDEN,
            RefusalKind::NoTopic | RefusalKind::NoGroup => StatusCode::NOT_FOUND,
            RefusalKind::Conflict | RefusalKind::Stale | RefusalKind::OutOfSequence => StatusCode::CONFLICT,
            RefusalKind::Damaged => StatusCode::INTERNAL_SERVER_ERROR,
            RefusalKind::Busy => StatusCode::SERVICE_UNAVAILABLE,
            RefusalKind::Full => StatusCode::INSUFFICIENT_STORAGE,
        };
        Self::new(status, format!("{:?}", refusal.kind), refusal.text)
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => refusal.into(),
            CallError::Unreachable(why) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "Unavailable", why),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self)).into_response();
        if response.status() == StatusCode::UNAUTHORIZED {
            // Not Basic, which a browser would ask for and then remember.
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
