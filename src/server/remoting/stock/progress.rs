//! Offsets: a group's progress, and the ends of a queue.

use super::{Call, Reply, Result, queue};
use crate::{
    fields,
    model::Start,
    wire::stock::{code, status},
};

pub(super) fn query(call: &mut Call<'_>) -> Result<()> {
    let (fields, address) = (&call.frame.fields, call.session.caller.address);
    let (group, topic, number) = (fields.text("consumerGroup")?, fields.text("topic")?, fields.number("queueId")?);
    call.rights.consume(group, topic)?;
    call.speaks_for(group);
    call.turn(|turn| {
        // Java 4 takes any error for "never committed", and would jump to the end of the queue. Offset 0 skips nothing,
        // and the pull that follows is refused with the reason.
        let progress = queue(turn.state(), topic, number).and_then(|queue| turn.stock_progress(group, &queue, address));
        Ok(progress
            .unwrap_or(Some(0))
            .map_or(Reply::status(status::NOT_FOUND), |offset| Reply::of(fields!["offset" => offset])))
    })
}

pub(super) fn commit(call: &mut Call<'_>) -> Result<()> {
    let (fields, caller) = (&call.frame.fields, call.caller());
    let (group, topic) = (fields.text("consumerGroup")?, fields.text("topic")?);
    call.rights.consume(group, topic)?;
    call.speaks_for(group);
    call.turn(|turn| {
        let queue = queue(turn.state(), topic, fields.number("queueId")?)?;
        turn.stock_commit(group, &queue, fields.number("commitOffset")?, caller).map(|()| Reply::default())
    })
}

pub(super) fn look_up(call: &mut Call<'_>) -> Result<()> {
    let (fields, code, address) = (&call.frame.fields, call.frame.code, call.session.caller.address);
    let topic = fields.text("topic")?;
    call.rights.look_at(topic)?;
    call.session.stock.is_known = true;
    call.turn(|turn| {
        let Some(queue) = turn.existing_queue(&queue(turn.state(), topic, fields.number("queueId")?)?)? else {
            return Ok(Reply::of(fields!["offset" => 0, "timestamp" => -1]));
        };
        let start = match code {
            code::MAX_OFFSET => Start::Latest,
            code::OFFSET_AT_TIME => Start::Time(fields.number::<i64>("timestamp")?.max(0) as u64),
            _ => Start::Earliest,
        };
        let offset = turn.offset_at(queue, start)?;
        turn.stock_looked_up(address, queue, offset);
        let timestamp = turn.stored_at(queue, offset)?.map_or(-1, |at| at as i64);
        Ok(Reply::of(fields!["offset" => offset, "timestamp" => timestamp]))
    })
}
