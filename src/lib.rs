//! OrderlyMQ: a broker for strictly ordered messages, its Kubernetes operator and its client.
//!
//! With `default-features = false` the crate is the client alone.

#[cfg(feature = "server")]
#[doc(hidden)]
pub mod broker;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cli;
pub mod client;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod controller;
pub mod model;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod resources;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod server;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod shard;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod store;
pub mod wire;
