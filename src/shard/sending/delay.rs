//! Delayed messages. They wait in a topic with one queue per delay level, so each queue falls due in order.
//! A delay between two levels takes several steps.

use super::send::Facts;
use crate::{
    model::{
        Message, Millis, Offset, Placement, QueueId, QueueNumber, Refusal, RefusalKind::Conflict, Span, TopicConfig,
        TopicId, limits, names, properties,
    },
    shard::{Change, Result, Turn, progress::Allowance},
};

const SECOND: Millis = 1_000;

/// The same delays as RocketMQ's default levels.
pub const DEFAULT_DELAY_LEVELS: &str = "1s,5s,10s,30s,1m,2m,3m,4m,5m,6m,7m,8m,9m,10m,20m,30m,1h,2h";

/// On a waiting copy: the topic and slot that it is for.
const TARGET: &str = "ORDERLY_TARGET";
/// The most that one step moves.
const RELEASE: Allowance = Allowance { messages: if cfg!(test) { 8 } else { 2_048 }, bytes: limits::MIB as u64 };

/// The slot that a waiting copy is for. Its queue is chosen when it falls due.
pub(in crate::shard) fn target_of(copy: &Message) -> Option<QueueId> {
    let (topic, number) = copy.properties.get(TARGET)?.split_once('/')?;
    Some(QueueId { topic: TopicId(topic.parse().ok()?), number: number.parse().ok()? })
}

fn target_text(target: QueueId) -> String {
    format!("{}/{}", target.topic.0, target.number)
}

/// Whether `copy` has the properties with which `message` would wait for `target`.
pub(in crate::shard) fn waits_as(copy: &Message, target: QueueId, message: &Message) -> bool {
    let own = |message: &Message| message.properties.with(&[(TARGET, ""), (properties::DUE, "")]);
    copy.properties.get(TARGET) == Some(&target_text(target)) && own(copy) == own(message)
}

impl Turn<'_> {
    pub(in crate::shard) fn level_delay(&self, level: u64) -> Millis {
        let levels = &self.live.settings.delay_levels;
        levels[(level.max(1) as usize).min(levels.len()) - 1]
    }

    /// When a message asks to be delivered, unless that is at once.
    pub(super) fn due_time(&self, message: &Message) -> Result<Option<Millis>> {
        let number = |name: &str| match message.properties.get(name).map(str::parse::<i64>) {
            Some(Err(_)) => Err(Refusal::invalid(format!("the property {name} must be a whole number"))),
            Some(Ok(number)) if number > 0 => Ok(Some(number as u64)),
            _ => Ok(None),
        };
        let [level, seconds, millis, time, start] = properties::DELAYS.map(number);
        let until = time?.or(start?).map(|wall| self.now.skew.to_shard(wall).saturating_sub(self.now.time));
        let delay = level?
            .map(|level| self.level_delay(level))
            .or(seconds?.map(|seconds| seconds.saturating_mul(SECOND)))
            .or(millis?)
            .or(until);
        if delay.is_some_and(|delay| delay > limits::DELAY_MAX) {
            return Err(Refusal::invalid("a message can be delayed by at most 72 hours"));
        }
        Ok(delay.map(|delay| self.now.time + delay))
    }

    pub(super) fn check_delay_keeps_order(&self, topic: TopicId, facts: &Facts<'_>) -> Result<()> {
        let name = &self.state.topics[&topic].config.name;
        let mut readers = self.state.readers_of(name).map(|id| &self.state.groups[&id]).peekable();
        let unread = readers.peek().is_none();
        let why = match readers.find(|group| group.keeps_order()) {
            Some(group) => format!("group {} reads topic {name} in order", group.config.name),
            None if unread && !facts.key.is_empty() => "it has a key".into(),
            None => return Ok(()),
        };
        Err(Conflict.because(format!(
            "a delayed message would fall behind later ones, and {why}; send it without a delay, \
             or to a topic that only groups with ordering: None read"
        )))
    }

    /// Returns the level and the offset at which it waits, or `None` if it is waiting already.
    pub(in crate::shard) fn delay(
        &mut self,
        target: QueueId,
        message: &Message,
        due: Millis,
        fingerprint: u64,
    ) -> Option<(QueueNumber, Offset)> {
        let waits = |queue| self.first_copy(queue, fingerprint, message).is_some();
        let is_new = !self.state.queues_of(names::DELAY_TOPIC).any(waits);
        is_new.then(|| self.store_delayed(target, message, due, fingerprint))
    }

    pub(super) fn store_delayed(
        &mut self,
        target: QueueId,
        message: &Message,
        due: Millis,
        fingerprint: u64,
    ) -> (QueueNumber, Offset) {
        let (target, due_text) = (target_text(target), due.to_string());
        let properties = message.properties.with(&[(TARGET, &target), (properties::DUE, &due_text)]);
        let topic = self.state.topic_ids.get(names::DELAY_TOPIC).copied().unwrap_or_else(|| {
            let placement = Placement(vec![Span { shard: self.state.shard, slots: limits::DELAY_LEVELS as u16 }]);
            self.create_topic(TopicConfig { placement, ..TopicConfig::new(names::DELAY_TOPIC, 1) })
        });
        let (levels, left) = (&self.live.settings.delay_levels, due.saturating_sub(self.now.time));
        let number = levels.partition_point(|&level| level <= left).saturating_sub(1) as u16;
        let copy = Message { properties, ..message.clone() };
        (number, self.store_with(QueueId { topic, number }, &copy, &Facts::of(&copy), fingerprint).1)
    }

    /// Moves on some of the messages whose wait is over. Returns whether more may be due.
    pub fn release_delayed(&mut self) -> bool {
        let (mut allowance, mut levels) = (RELEASE, self.state.queues_of(names::DELAY_TOPIC).collect::<Vec<_>>());
        // Each level comes first in turn, so that a crowded one does not hold up the others.
        self.live.delay_steps += 1;
        let first = self.live.delay_steps % levels.len().max(1);
        levels.rotate_left(first);
        for queue in levels {
            if !allowance.is_spent() && self.check_room_for_copies().is_ok() {
                self.timed_work(|turn| turn.release_level(queue, &mut allowance));
            }
        }
        allowance.is_spent()
    }

    fn release_level(&mut self, queue: QueueId, allowance: &mut Allowance) -> Result<()> {
        let due_before = (self.now.time + 1).saturating_sub(self.level_delay(u64::from(queue.number) + 1));
        if self.oldest(queue)?.is_none_or(|oldest| oldest >= due_before) {
            return Ok(());
        }
        let (first, mut left, mut due, mut bytes) = (self.state.queue(queue).start, *allowance, Vec::new(), 0);
        let start = self.scan(queue, first..Offset::MAX, 64, |offset, entry| {
            let goes = entry.traits.stored_at < due_before && !left.is_spent();
            if goes {
                left.spend(entry);
                due.push((offset, *entry));
                bytes += u64::from(entry.size);
            }
            goes
        })?;
        self.log.read_all(queue, &due)?.into_iter().for_each(|stored| self.step(stored.message));
        self.emit(Change::Trimmed { queue, start, bytes, dropped: 0 });
        *allowance = left;
        Ok(())
    }

    /// Moves a message to its target, or to a shorter level if it is not due yet.
    fn step(&mut self, message: Message) {
        let Some(target) = target_of(&message).filter(|target| self.state.topics.contains_key(&target.topic)) else {
            return;
        };
        if let Some(due) = message.properties.parsed(properties::DUE).filter(|due| *due > self.now.time) {
            self.store_delayed(target, &message, due, 0);
            return;
        }
        let spent: Vec<_> =
            [TARGET, properties::DUE].into_iter().chain(properties::DELAYS).map(|name| (name, "")).collect();
        let message = Message { properties: message.properties.with(&spent), ..message };
        self.store_with(target, &message, &Facts::of(&message), 0);
    }
}
