//! Tests against real `orderly` processes on loopback addresses. They need Linux and Rust, and no root.
//!
//! No test asserts on speed. Where a promise is about time, the wrong behaviour would take far longer than the
//! deadline: a lease of ten minutes that is not given up, say.

mod abandoned_connections;
mod checker;
mod checker_rules;
mod client;
mod commands;
mod disks;
mod examples;
mod faults;
mod harness;
mod levels;
mod notebook;
mod open_files;
mod promises;
mod refused_sends;
mod replicas;
mod resources;
mod retries;
mod security;
mod send_input;
mod upgrades;
