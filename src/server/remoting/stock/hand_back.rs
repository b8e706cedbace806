//! The two ways in which consumers hand a failed message back.

use super::{Call, Reply, Result};
use crate::{
    fields,
    model::{Message, Place, properties},
    wire::{native::GiveUp, stock::offset_id},
};

/// RocketMQ's own limit for concurrent consumers that set none.
const DEFAULT_MAX_RETRIES: u32 = 16;

pub(super) fn send_back(call: &mut Call<'_>) -> Result<()> {
    let (fields, rights, address) = (&call.frame.fields, call.rights, call.session.caller.address);
    let (group, level) = (fields.text("group")?, fields.number("delayLevel")?);
    rights.group(group)?;
    let (queue, stored) = call.session.reign.message_at(fields.number("offset")?)?;
    call.turn(|turn| {
        rights.consume(group, turn.state().topic_name(queue.topic).unwrap_or_default())?;
        let max_retries = fields.number("maxReconsumeTimes").unwrap_or(DEFAULT_MAX_RETRIES);
        turn.stock_send_back(group, (queue, stored.offset), (level, max_retries), address).map(|()| Reply::default())
    })
}

/// Java sends the copy to any shard's retry queue, so the shard that holds the original may be another.
pub(super) fn send_to_retry(call: &mut Call<'_>, group: &str, copy: Message, max_retries: Option<u32>) -> Result<()> {
    call.rights.group(group)?;
    let (host, address) = (call.store_host(), call.session.caller.address);
    let taken = move |()| Reply::of(fields!["msgId" => offset_id(host, 0), "queueId" => 0, "queueOffset" => 0]);
    let Some(place) = copy.properties.parsed::<Place>(properties::PLACE) else {
        return call.turn(|turn| turn.stock_send_to_retry(group, copy, max_retries, address).map(taken));
    };
    let give_up = GiveUp { group: group.into(), place, attempts: copy.failures };
    if place.shard == call.session.reign.broker().identity().shard {
        return call.turn(|turn| turn.stock_give_up(&give_up).map(taken));
    }
    let others = call.other_shards();
    call.later(async move { others.request(place.shard, &give_up).await.map(taken) })
}
