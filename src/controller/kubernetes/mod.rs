//! The controller on Kubernetes: the operator, the chart's hook, and the command line's way in.

mod metrics;
mod operator;
pub mod prepare;
mod publisher;
mod reconcile;
mod release;
mod secrets;
#[cfg(test)]
mod tests;
pub mod tunnel;
mod watched;

pub use operator::Operator;
pub use release::Release;
pub use secrets::Secrets;
