//! The Rust client: a [`Producer`], an orderly [`Consumer`] and an [`Admin`], all made by a [`Client`].
//!
//! ```no_run
//! use orderlymq::client::{Client, Delivery, Message};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new("127.0.0.1:9876");
//!
//! let producer = client.producer("orders").start().await?;
//! for step in ["create", "pay", "ship"] {
//!     producer.send(Message::new(step).with_key("order-1")).await?;
//! }
//!
//! let consumer = client.consumer("billing").subscribe("orders").start(|delivery: Delivery| async move {
//!     println!("{:?}: {}", delivery.key(), str::from_utf8(delivery.body())?);
//!     Ok(())
//! }).await?;
//! tokio::signal::ctrl_c().await?;
//! consumer.shutdown().await?;
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod admin;
mod consumer;
mod producer;

use std::{sync::Arc, time::Duration};

pub use admin::Admin;
pub use consumer::{Consumer, ConsumerBuilder, Delivery, Failure};
pub use producer::{Message, Pending, Producer, ProducerBuilder, Selector, SendError, Sent};

pub use crate::{model::MessageId, wire::CallError};
use crate::{
    model::limits,
    wire::{Cluster, TcpDialer},
};

/// The way to one OrderlyMQ installation. Clones share their connections, which open on first use.
///
/// For TLS or credentials, make one from a [`Cluster`]:
///
/// ```no_run
/// use std::sync::Arc;
/// use orderlymq::{client::Client, wire::{Cluster, Credentials, TcpDialer}};
///
/// # fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let dialer = TcpDialer::trusting(&std::fs::read("ca.crt")?, None)?;
/// let credentials = Credentials { access_key: "shop".into(), secret_key: std::env::var("SECRET_KEY")? };
/// let client = Client::from(Cluster::new("orderlymq:9876", Arc::new(dialer), Some(credentials)));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    cluster: Cluster,
    timeout: Duration,
}

impl Client {
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// `address` is the `host:port` of any shard's Remoting port, or of several replicas separated by `;`.
    pub fn new(address: &str) -> Self {
        Cluster::new(address, Arc::new(TcpDialer::default()), None).into()
    }

    /// How long a send or another request is tried before it fails: 30 seconds by default, and 15 minutes at most.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Duration::from_millis(limits::SEND_TIMEOUT_MAX)), ..self }
    }

    /// Begins to set up a producer for `topic`.
    pub fn producer(&self, topic: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), topic.into())
    }

    /// Begins to set up a member of `group`.
    pub fn consumer(&self, group: impl Into<String>) -> ConsumerBuilder {
        // Its own connections keep its renewals from waiting behind a producer's sends.
        ConsumerBuilder::new(Self { cluster: self.cluster.separate(), ..*self }, group.into())
    }

    /// Inspects and changes topics and groups.
    pub fn admin(&self) -> Admin {
        Admin::new(self.clone())
    }
}

impl From<Cluster> for Client {
    fn from(cluster: Cluster) -> Self {
        Self { cluster, timeout: Self::DEFAULT_TIMEOUT }
    }
}

/// Compiles the manual's samples.
#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-client.md")]
struct Manual;
