//! One module for each promise in `docs/guarantees.md`. Many tests replay a fault that users of another broker met.
//!
//! No controller runs in any of them, so each also shows that messages flow without the control plane.

mod a_key_stays_in_its_queue;
mod a_resend_is_stored_once;
mod acknowledged_means_durable;
mod nothing_is_skipped;
mod one_holder;
mod order;
