//! Elastic topics, whose slots move between queues while every key keeps its order.
//!
//! Producers hash over a fixed number of slots, so none of them has to learn of a move. [`cuts`] decides when slots move
//! and [`moves`] which ones, [`listing`] says which queues a route names, and [`order`] holds a message back until
//! those before it are settled, in whichever queue they are.

mod cuts;
mod listing;
mod moves;
pub(super) mod order;
mod report;

use super::{
    Turn,
    state::slots::{LiveSlots, SlotTable},
};
use crate::model::TopicId;

impl Turn<'_> {
    fn table(&self, topic: TopicId) -> &SlotTable {
        self.state.topics[&topic].table.as_ref().expect("the topic is elastic")
    }

    /// For the fields that are not logged.
    fn live_table(&mut self, topic: TopicId) -> &mut LiveSlots {
        &mut self.state.topic_mut(topic).table.as_mut().expect("the topic is elastic").live
    }
}
