//! Checking and repairing the data folder of a stopped replica.

use std::sync::Arc;

use super::{
    machine::state_of,
    mark,
    node::{self, Node},
    reclaim::Pins,
};
use crate::{
    shard::State,
    store::{self, Disk, Error, Store, inspect::Finding},
};

pub struct Verdict {
    /// As of the checkpoint.
    pub state: State,
    pub findings: Vec<Finding>,
}

/// Changes nothing. `progress` gets the bytes to read in all, and those of each step.
pub fn verify(disk: Arc<dyn Disk>, progress: impl Fn(u64, u64)) -> store::Result<Verdict> {
    Node::saved_identity(&*disk)?;
    let (store, checkpoint) = Store::inspect(disk)?;
    let state = state_of(&checkpoint)?;
    let total = state.bytes();
    // A dead letter that cannot be read is a finding of its own.
    let pins = || Pins::of(&store, &state).unwrap_or_else(|_| Pins::without_dead_letters(&state));
    let findings = store.verify(&checkpoint, pins, |bytes| progress(total, bytes))?;
    Ok(Verdict { state, findings })
}

/// Rebuilds what the log can rebuild, and returns the findings that are left. With `accept_loss` it also gives up what
/// cannot be read. With `alone` the replica becomes the only one of its shard.
pub fn repair(disk: Arc<dyn Disk>, accept_loss: bool, alone: bool) -> store::Result<Vec<Finding>> {
    match (Node::saved_identity(&*disk), Store::inspect(disk.clone())) {
        (Err(newer @ Error::Format { .. }), _) | (_, Err(newer @ Error::Format { .. })) => return Err(newer),
        (_, Err(Error::Damaged { .. })) => Store::discard_checkpoint(&*disk)?,
        _ => {}
    }

    let (store, checkpoint) = Store::open(disk.clone(), u64::MAX, &|_| Ok(accept_loss))?;
    // A checkpoint that was discarded took its mark with it.
    store.mark(mark::needed(&store, state_of(&checkpoint)?.level(), checkpoint.last)?.max(store.level()))?;
    if alone {
        let shard = Node::saved_identity(&*disk).map_or(state_of(&checkpoint)?.shard, |identity| identity.shard);
        node::make_sole_replica(&*disk, &store, shard)?;
    }
    let findings = || verify(disk.clone(), |_, _| ()).map(|verdict| verdict.findings);
    let index = |finding| if let Finding::Index(queue, offsets) = finding { Some((queue, offsets)) } else { None };
    store.rebuild_index(&findings()?.into_iter().filter_map(index).collect::<Vec<_>>())?;
    for finding in findings()?.iter().filter(|_| accept_loss) {
        if let Finding::Message { queue, offset, entry, .. } = finding {
            store.replace_lost(*queue, *offset, entry)?;
        }
    }
    findings()
}
