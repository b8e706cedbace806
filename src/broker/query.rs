//! Finding messages for `orderly query`. The search runs outside the rules' lock, and each group then gets a turn.

use std::ops::Range;

use super::{Leadership, Thread, batch::unreadable};
use crate::{
    model::{
        IndexEntry, KeyId, Offset, QueueId, Refusal, Stored, key_id,
        limits::{self, MIB},
        lone_key, properties,
    },
    shard::Turn,
    store::Store,
    wire::admin::{Found, Page, Query},
};

/// How much one page of a query looks at, and returns.
const QUERY_ENTRIES: Offset = 1 << 20;
const QUERY_READ_BYTES: u64 = 64 * MIB as u64;
const QUERY_RESULTS: usize = 1_000;
/// Pairs of message and group. Each takes a group's name in the answer.
const QUERY_STANDINGS: usize = 32_768;

type Wanted = Vec<(Offset, IndexEntry)>;

impl Leadership {
    pub async fn query(&self, query: Query) -> Result<Page<Found>, Refusal> {
        let skew = self.skew();
        let [since, until] = [query.since, query.until].map(|wall| wall.map(|wall| skew.to_shard(wall)));
        let query = Query { since, until, ..query };
        let bounds = |turn: &mut Turn<'_>| {
            let queue = turn.state().queue_id(&query.topic, query.queue)?;
            let at = |time: Option<u64>| time.map(|time| turn.first_since(queue, time)).transpose();
            let held = turn.bounds(queue);
            // Parked keys and dead letters keep messages from before the start.
            let first =
                at(query.since)?.filter(|first| *first > held.start).unwrap_or_else(|| turn.state().floor(queue));
            Ok::<_, Refusal>((queue, first.max(query.from)..at(query.until)?.unwrap_or(held.end), held.start))
        };
        let (queue, offsets, start) = self.ask_fetching(bounds).await?;
        let groups = self.look(|turn| turn.groups_to_query(queue)).await;
        let most = (QUERY_STANDINGS / groups.len().max(1)).clamp(1, QUERY_RESULTS);
        let (store, end) = (self.broker.store.clone(), offsets.end);
        let (wanted, mut messages, next) = self
            .broker
            .host
            .run_on(Thread::LowPriority, move || search(&store, &query, (queue, offsets, start), most))
            .await
            .map_err(unreadable)?;
        messages.iter_mut().for_each(|stored| skew.show(stored));
        let mut items: Vec<_> = messages.into_iter().map(Found::from).collect();
        for group in groups.into_iter().filter(|_| !wanted.is_empty()) {
            self.look(|turn| turn.standings_in(group, queue, &wanted)).await?.add_to(&mut items);
        }
        if !items.is_empty() {
            // What those turns have seen must be committed before anyone acts on it.
            self.ask(|_| ()).await;
        }
        Ok(Page { items, next: (next < end).then_some(next) })
    }
}

fn search(
    store: &Store,
    query: &Query,
    (queue, offsets, start): (QueueId, Range<Offset>, Offset),
    most: usize,
) -> crate::store::Result<(Wanted, Vec<Stored>, Offset)> {
    let key = query.key.as_ref().map(|key| key_id(key.as_bytes()).without_slot());
    let times = query.since.unwrap_or(0)..query.until.unwrap_or(u64::MAX);
    let matches = |stored: &Stored| {
        let words = stored.message.properties.get(properties::SEARCH_KEYS).unwrap_or_default();
        query.id.as_ref().is_none_or(|id| stored.message.id() == Some(id))
            && query.search_key.as_ref().is_none_or(|wanted| words.split(' ').any(|word| word == wanted))
    };
    let (mut wanted, mut found, mut read, mut kept) = (Vec::new(), Vec::new(), 0, 0);
    let end = offsets.end.min(offsets.start.saturating_add(QUERY_ENTRIES));
    for first in (offsets.start..end).step_by(4096) {
        for (offset, entry) in (first..).zip(store.entries(queue, first..end.min(first + 4096), start)?) {
            if entry.is_gap()
                || key.is_some_and(|key| {
                    key != entry.traits.key.without_slot()
                        && (key != KeyId::NONE || entry.traits.key != lone_key(offset))
                })
                || !times.contains(&entry.traits.stored_at)
            {
                continue;
            }
            if found.len() == most || kept >= limits::REPLY_BYTES || read >= QUERY_READ_BYTES {
                return Ok((wanted, found, offset));
            }
            read += u64::from(entry.size);
            let stored = match store.messages(queue, &[(offset, entry)]) {
                // Retention has taken it, and its index entry is yet to go.
                Err(_) if offset < start => None,
                read => read?.pop(),
            };
            if let Some(stored) = stored.filter(matches) {
                kept += entry.size as usize;
                wanted.push((offset, entry));
                found.push(stored);
            }
        }
    }
    Ok((wanted, found, end.max(offsets.start)))
}
