//! What producers and people ask of the broker.

use std::rc::Rc;

use super::{
    super::*,
    TOPICS, World,
    broker::Session,
    reference::{Command, SLOT, number_of},
    stock::Queue,
    tasks::*,
};
use crate::{
    model::{Language, RefusalKind::Conflict, ShardAddress, Start, TagFilter, names},
    wire::admin::{
        Assign, Assignment, DeleteGroup, DeleteTopic, ListQueues, Reset, Resolution, ResolveDeadLetters, Skip,
    },
};

/// The last stands for a message without a key.
const KEYS: [&str; 4] = ["a", "b", "c", ""];
const TAGS: [&str; 3] = ["pay", "ship", "note"];

impl World {
    async fn command<T: 'static>(
        self: &Rc<Self>,
        shard: usize,
        decide: impl Fn(&mut Turn<'_>, &World) -> Result<T> + 'static,
    ) -> Result<T> {
        let serve = async move |session: &Session| session.ask_whole(|turn| decide(turn, &session.world)).await;
        self.insider().request(shard, 60_000, serve).await.expect("a shard has a leader within a minute")
    }

    fn queues_of(&self, topic: &'static str) -> Vec<Queue> {
        let on_shard = |shard: usize| {
            let numbers = self.shards[shard].borrow().leader.state.queue_numbers(topic).unwrap_or_default();
            numbers.map(move |number| Queue { topic, shard, number })
        };
        (0..self.shards.len()).flat_map(on_shard).collect()
    }

    fn any_queue(&self) -> Queue {
        any(&self.queues_of(any(&[TOPICS[0], TOPICS[0], TOPICS[1]])))
    }

    pub async fn resize(self: &Rc<Self>) {
        let config = self.plan.resized(fastrand::u16(1..=6));
        trace!("resize to {} queues", config.queues());
        for shard in 0..self.shards.len() {
            let config = config.clone();
            let declare = move |turn: &mut Turn<'_>, _: &World| {
                turn.declare_topic(DeclareTopic { config: config.clone(), replacing: None })
            };
            self.command(shard, declare).await.unwrap();
        }
    }

    /// Moves a slot as balancing might, whatever the groups are doing.
    pub async fn move_slot(self: &Rc<Self>, shard: usize) {
        let cut = |turn: &mut Turn<'_>, _: &World| {
            let topic = turn.state.topic_id(TOPICS[0])?;
            let Some(table) = &turn.state.topics[&topic].table else { return Ok(()) };
            let (slot, to) = (fastrand::usize(..table.slots.len()), fastrand::u16(..table.in_use));
            let from = table.slots[slot].queue;
            if from != to && table.slots.iter().filter(|other| other.queue == from).count() > 1 {
                turn.emit(Change::Cut { topic, moves: vec![(slot as u16, to)], at: turn.now.time });
            }
            Ok(())
        };
        self.command(shard, cut).await.unwrap();
    }

    /// Keeps the shards' routes alike, as the controller does.
    pub async fn keep_listing(self: Rc<Self>) {
        loop {
            sleep(2_000).await;
            let to_list = |shard| self.turn(shard, |turn| turn.slots_report(turn.state.topic_id(TOPICS[0]).ok()?)).0;
            let leaders = (0..self.shards.len()).map(|shard| self.has_leader(shard).then(|| to_list(shard)).flatten());
            let Some(reports) = leaders.collect::<Option<Vec<_>>>() else { continue };
            let queues = reports.iter().map(|report| report.to_list).max().unwrap();
            for shard in 0..self.shards.len() {
                self.turn(shard, |turn| turn.list_queues(&ListQueues { topic: TOPICS[0].into(), queues }).unwrap());
            }
        }
    }

    pub async fn set_up(self: &Rc<Self>) {
        for shard in 0..self.shards.len() {
            let found = |turn: &mut Turn<'_>, world: &World| {
                turn.raise_level(FEATURE_LEVEL);
                turn.set_shards(vec![ShardAddress::default(); world.plan.shards])
            };
            self.command(shard, found).await.unwrap();
        }
        for topic in TOPICS {
            self.declare_topic(topic).await;
        }
        self.declare_group(false).await;
    }

    async fn declare_topic(self: &Rc<Self>, topic: &'static str) {
        for shard in 0..self.shards.len() {
            let declare = move |turn: &mut Turn<'_>, world: &World| {
                turn.declare_topic(DeclareTopic { config: world.plan.topic(topic), replacing: None })
            };
            self.command(shard, declare).await.unwrap();
        }
    }

    /// Until the faults stop, it may pause the group or leave a topic out.
    pub async fn declare_group(self: &Rc<Self>, deleting_it_first: bool) {
        let mut config = self.plan.declared.then(|| self.plan.group());
        if let Some(config) = config.as_mut().filter(|_| !self.calm.get() && !self.consumers.borrow().is_empty()) {
            config.paused = one_in(5);
            if one_in(4) {
                config.topics.remove(fastrand::usize(..TOPICS.len()));
            }
        }
        for shard in 0..self.shards.len() {
            let config = config.clone();
            let declare = move |turn: &mut Turn<'_>, _: &World| {
                if deleting_it_first {
                    turn.delete_group(DeleteGroup { name: GROUP.into(), owner: None })?;
                }
                config.clone().map_or(Ok(()), |config| turn.declare_group(DeclareGroup { config, replacing: None }))
            };
            self.command(shard, declare).await.unwrap();
        }
    }

    pub async fn remake_topic(self: &Rc<Self>) {
        let topic = any(&TOPICS);
        for shard in 0..self.shards.len() {
            let delete = move |turn: &mut Turn<'_>, _: &World| {
                turn.delete_topic(DeleteTopic { name: topic.into(), owner: None })
            };
            self.command(shard, delete).await.unwrap();
        }
        sleep(any(&[0, 500, 5_000])).await;
        self.declare_topic(topic).await;
    }

    /// As the controller does. Only a session consumer takes any notice.
    pub async fn assign(self: &Rc<Self>, member: &str) {
        let Queue { topic, shard, number } = self.any_queue();
        let assignments = vec![Assignment { topic: topic.into(), queue: number, member: member.into() }];
        let assign = move |turn: &mut Turn<'_>, _: &World| {
            turn.assign(Assign { group: GROUP.into(), assignments: assignments.clone() })
        };
        drop(self.command(shard, assign).await);
    }

    pub fn send(self: &Rc<Self>, count: usize) {
        let topic = any(&[TOPICS[0], TOPICS[0], TOPICS[1]]);
        let shard = any(&self.plan.shards_of(topic));
        let Ok(route) = self.shards[shard].borrow().leader.state.route(topic) else { return };
        let mut slot = fastrand::u16(route.placement.on(shard as u16));
        for _ in (0..count).filter(|_| self.has_leader(shard)) {
            if route.listed.is_some() && one_in(3) {
                slot = fastrand::u16(route.placement.on(shard as u16));
            }
            let number = self.next_number();
            if one_in(10) {
                self.poisoned.borrow_mut().insert(number);
            }
            // An application that reuses a message object sends one id many times.
            let (id, slot_text) = (any(&["1", "2"]), slot.to_string());
            let pairs = [
                (properties::KEY, any(&KEYS)),
                (properties::TAG, any(&TAGS)),
                (properties::ID, id),
                (SLOT, &slot_text),
            ];
            let properties = Properties::from_pairs(pairs.into_iter().filter(|(_, value)| !value.is_empty())).unwrap();
            let message = Message { body: number.to_string().into(), properties, ..Message::default() };
            self.turn(shard, |turn| drop(turn.send(topic, None, &[(slot, message)])));
        }
    }

    pub async fn reset(self: &Rc<Self>) {
        let chosen = self.any_queue();
        let to = any(&[
            Start::Earliest,
            Start::Latest,
            Start::Offset(fastrand::u64(..8)),
            Start::Offset(fastrand::u64(..20)),
        ]);
        let queue = (matches!(to, Start::Offset(_)) || one_in(2)).then_some(chosen.number);
        trace!("reset of {chosen:?}, {queue:?}, to {to:?}");
        let reset = move |turn: &mut Turn<'_>, world: &World| {
            let meant = |id| {
                let Range { start, end } = turn.bounds(id);
                let first = match to {
                    Start::Offset(offset) => offset.min(end),
                    Start::Latest => end,
                    _ => 0,
                };
                (id, start, first)
            };
            let queues = turn.state.queues_of(chosen.topic).filter(|id| queue.is_none_or(|number| number == id.number));
            world.commanded(Command::Reset(queues.map(meant).collect()));
            turn.reset(Reset { group: GROUP.into(), topic: Some(chosen.topic.into()), queue, to })
        };
        drop(self.command(chosen.shard, reset).await);
    }

    /// Skips a message that the report lists as stuck, or else tries any.
    pub async fn skip(self: &Rc<Self>) {
        let chosen = self.any_queue();
        let skip = move |turn: &mut Turn<'_>, world: &World| {
            let report = turn.describe(&Describe { topics: Some(Vec::new()), ..Describe::default() });
            let stuck = fastrand::choice(report.groups.into_iter().flat_map(|group| group.stuck).collect::<Vec<_>>());
            let (topic, queue, offset) = stuck
                .map_or((chosen.topic.into(), chosen.number, fastrand::u64(..10)), |stuck| {
                    (stuck.topic, stuck.queue, stuck.offset)
                });
            let (_, stored) = turn.log.read(turn.state.queue_id(&topic, queue)?, offset)?;
            trace!("skip of #{}", number_of(&stored.message));
            world.commanded(Command::Skip(number_of(&stored.message)));
            turn.skip(&Skip { group: GROUP.into(), topic, queue, offset })
        };
        drop(self.command(chosen.shard, skip).await);
    }

    async fn resolve_on(
        self: &Rc<Self>,
        shard: usize,
        key: Option<&'static str>,
        resolution: Resolution,
    ) -> Result<()> {
        let mut rest = None;
        loop {
            let request =
                ResolveDeadLetters { group: GROUP.into(), key: key.map(Into::into), slot: None, resolution, rest };
            let resolve = move |turn: &mut Turn<'_>, world: &World| {
                world.commanded(Command::Resolve(resolution));
                turn.resolve_at_once(&request)
            };
            let resolved = self.command(shard, resolve).await;
            trace!("{resolution:?} of {key:?} on shard {shard}: {resolved:?}");
            rest = resolved?.rest;
            if rest.is_none() {
                return Ok(());
            }
        }
    }

    pub async fn resolve(self: &Rc<Self>) {
        let (key, resolution) =
            (one_in(2).then(|| any(&KEYS)), if one_in(3) { Resolution::Discard } else { Resolution::Redrive });
        for shard in 0..self.shards.len() {
            drop(self.resolve_on(shard, key, resolution).await);
        }
    }

    /// Redrives every dead letter, and discards those of a key for which that is refused for good.
    pub async fn clear_dead_letters(self: &Rc<Self>) {
        for shard in 0..self.shards.len() {
            if self.resolve_on(shard, None, Resolution::Redrive).await.is_ok() {
                continue;
            }
            for key in KEYS.map(Some) {
                if let Err(Refusal { kind: Conflict, .. }) = self.resolve_on(shard, key, Resolution::Redrive).await {
                    drop(self.resolve_on(shard, key, Resolution::Discard).await);
                }
            }
        }
    }

    /// Asks what admin tools ask, and checks what a query says of each message in a queue.
    pub fn look(self: &Rc<Self>, chosen: Queue) {
        if !self.has_leader(chosen.shard) || !self.shards[chosen.shard].borrow().log.tail.is_empty() {
            return;
        }
        let look = |turn: &mut Turn<'_>| -> Result<()> {
            for group in [GROUP, "onlooker"] {
                drop(turn.stock_progress(group, &chosen.named(), ADDRESS));
                turn.stock_peers(group, ADDRESS);
                let (from, filter) = (chosen.named(), Some(TagFilter::default()));
                let (group, max_bytes) = (group.into(), u64::MAX);
                let mut pull =
                    Pull { group, from, offset: 0, max_messages: 1, max_bytes, filter, lite: false, arrival: None };
                drop(turn.stock_pull(
                    &mut pull,
                    StockCaller {
                        address: ADDRESS,
                        library: Library { language: Language::Java, ..Library::default() },
                    },
                ));
            }
            let queue = turn.state.queue_id(chosen.topic, chosen.number)?;
            let entries = (0..).zip(turn.entries(queue, 0..Offset::MAX)?);
            let entries: Vec<_> = entries.filter(|(_, entry)| !entry.is_gap()).collect();
            let messages: Vec<_> = entries.iter().map(|(offset, _)| turn.log.read(queue, *offset).unwrap().1).collect();
            let copies = turn.state.topics.values().filter(|topic| names::is_system_topic(&topic.config.name));
            let sees_copies = copies.flat_map(|topic| &topic.queues).all(|queue| queue.end <= SCAN_BUDGET);
            for found in turn.standings(queue, &entries, &messages).unwrap() {
                self.reference.borrow().check_standing(&found, sees_copies);
            }
            Ok(())
        };
        assert!(!self.turn(chosen.shard, look).1.wrote, "a look was logged");
    }

    pub fn look_everywhere(self: &Rc<Self>) {
        TOPICS.into_iter().flat_map(|topic| self.queues_of(topic)).for_each(|queue| self.look(queue));
    }
}
