//! Decides where queues go and who should hold them, and says how things stand.
//!
//! ```text
//! resources ──┐            ┌─► plan ───────► requests to the shards
//!             ├─► View ────┼─► status ─────► conditions, figures, events
//! reports ────┘            └─► assignment ─► requests to the shards
//! ```
//!
//! Those decisions are pure functions, and the controller remembers nothing: it can be killed at any point.
//! [`shards`] does their I/O with the brokers. [`kubernetes`] feeds them from the API server, and
//! [`standalone`] from manifests.

mod assignment;
mod events;
#[cfg(test)]
mod fixtures;
pub mod kubernetes;
mod listing;
mod placement;
mod plan;
pub mod shards;
pub mod standalone;
pub mod status;
mod view;

pub use plan::Managed;
pub use view::View;
