//! What every test uses: shards of real processes, a network that can be cut, and consumers that can be frozen.

mod command;
mod folder;
mod member;
mod network;
mod shard;

use std::{fmt::Display, time::Duration};

pub use command::{Ran, run};
pub use folder::assert_refuses_folder;
pub use member::{Member, Puppet};
pub use network::{Network, Node};
use orderlymq::{
    client::{Delivery, Message, Producer},
    model::{GroupConfig, RetryPolicy, limits},
};
pub use shard::{Setup, Shard};
use tokio::time::{sleep, timeout};

pub const TOPIC: &str = "orders";
pub const GROUP: &str = "billing";
/// Far more than anything should take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);
/// How long to watch for something that must not happen.
pub const A_WHILE: Duration = Duration::from_millis(400);

/// The binary under test: the one just built, unless `ORDERLY_BIN` names another.
pub fn binary() -> std::ffi::OsString {
    std::env::var_os("ORDERLY_BIN").unwrap_or(env!("CARGO_BIN_EXE_orderly").into())
}

/// Which `orderly` to run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Version {
    #[default]
    Current,
    /// The one of feature level 1, which `tests/oldest` builds.
    Oldest,
}

impl Version {
    pub fn binary(self) -> std::ffi::OsString {
        match self {
            Self::Current => binary(),
            Self::Oldest => {
                std::env::var_os("ORDERLY_OLDEST_BIN").expect("`tests/run upgrade` builds the oldest version")
            }
        }
    }
}

/// Awaits `future`, and fails the test if that takes too long.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Polls until `probe` finds something.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    soon(what, async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    })
    .await
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// [`GROUP`] on [`TOPIC`], with quick retries and a lease that no test outlasts.
pub fn group() -> GroupConfig {
    let retry = RetryPolicy { initial_backoff: 10, max_backoff: 40, ..RetryPolicy::default() };
    GroupConfig { lease: limits::LEASE_MAX, retry, ..GroupConfig::new(GROUP, [TOPIC]) }
}

/// A message whose key is its body less the closing digits: `k1` and `k2` have the key `k`, and `7` has none.
pub fn message(body: impl Display) -> Message {
    let body = body.to_string();
    match body.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned() {
        key if key.is_empty() => Message::new(body),
        key => Message::new(body).with_key(key),
    }
}

/// `k0`, `k1` and so on for the key `k`.
pub fn numbered(key: &str, numbers: std::ops::Range<u64>) -> Vec<String> {
    numbers.map(|number| format!("{key}{number}")).collect()
}

pub async fn send_all(producer: &Producer, bodies: impl IntoIterator<Item = impl Display>) {
    for body in bodies {
        producer.submit(message(body)).await.unwrap();
    }
    producer.flush().await.unwrap();
}

pub fn text(delivery: &Delivery) -> &str {
    str::from_utf8(delivery.body()).unwrap()
}
