//! The writes that Raft has made and that the store does not show yet, because they wait for the disk.

use std::collections::VecDeque;

use tokio::sync::watch;

use super::raft::Vote;
use crate::store::{Entry, EntryId};

#[derive(Clone)]
pub enum Write {
    Append(Entry),
    /// Drops the entries after this one.
    Cut(Option<EntryId>),
    Vote(Vote),
}

impl Write {
    /// The first index of the log that this write changes.
    fn first_index(&self) -> Option<u64> {
        match self {
            Self::Append(entry) => Some(entry.id.index),
            Self::Cut(last) => Some(last.map_or(0, |id| id.index + 1)),
            Self::Vote(_) => None,
        }
    }
}

/// Raft sends only a few entries ahead of those that are durable, which bounds the backlog.
#[derive(Default)]
pub struct Backlog(watch::Sender<VecDeque<Write>>);

fn stored_below(writes: &VecDeque<Write>) -> u64 {
    writes.iter().filter_map(Write::first_index).min().unwrap_or(u64::MAX)
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub fn push(&self, write: Write) {
        self.0.send_modify(|writes| writes.push_back(write));
    }

    /// The oldest write. It stays in the backlog until [`Self::pop`] says that the store shows it.
    pub fn front(&self) -> Option<Write> {
        self.0.borrow().front().cloned()
    }

    pub fn pop(&self) {
        self.0.send_modify(|writes| drop(writes.pop_front()));
    }

    /// Raft's view of the log: it is the store's below the returned index, and goes on with the returned entries.
    pub fn view(&self) -> (u64, Vec<Entry>) {
        let (writes, mut entries) = (self.0.borrow(), Vec::<Entry>::new());
        for write in writes.iter() {
            match write {
                Write::Append(entry) => entries.push(entry.clone()),
                Write::Cut(_) => entries.retain(|entry| Some(entry.id.index) < write.first_index()),
                Write::Vote(_) => {}
            }
        }
        (stored_below(&writes), entries)
    }

    /// Waits until the store shows entry `index`, and returns the first index that it does not show.
    pub async fn stored(&self, index: u64) -> u64 {
        let below = stored_below(&self.0.borrow());
        if index < below { below } else { self.wait(|writes| index < stored_below(writes)).await }
    }

    pub async fn drained(&self) {
        self.wait(VecDeque::is_empty).await;
    }

    async fn wait(&self, done: impl FnMut(&VecDeque<Write>) -> bool) -> u64 {
        stored_below(&self.0.subscribe().wait_for(done).await.expect("the backlog holds the sender"))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::store::EntryKind;

    #[test]
    fn a_waiting_cut_hides_both_stored_and_waiting_entries() {
        let id = |term, index| EntryId { term, index };
        let append = |id| Write::Append(Entry { id, kind: EntryKind::Records, payload: bytes::Bytes::new() });
        let backlog = Backlog::default();
        let view = || {
            let (below, entries) = backlog.view();
            (below, entries.iter().map(|entry| entry.id).collect::<Vec<_>>())
        };
        [append(id(1, 7)), append(id(1, 8)), Write::Cut(Some(id(1, 7)))].into_iter().for_each(|w| backlog.push(w));
        assert_eq!(view(), (7, vec![id(1, 7)]));

        [Write::Cut(Some(id(1, 4))), append(id(2, 5))].into_iter().for_each(|write| backlog.push(write));
        assert_eq!(view(), (5, vec![id(2, 5)]));
        assert_eq!(backlog.stored(4).now_or_never(), Some(5));
        for _ in 0..5 {
            assert_eq!(backlog.stored(5).now_or_never(), None);
            backlog.pop();
        }
        assert_eq!(backlog.stored(5).now_or_never(), Some(u64::MAX));
    }
}
