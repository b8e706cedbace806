//! Which slots move where. A layout gives each slot's queue.

use std::cmp::Reverse;

use crate::model::{QueueNumber, SlotNumber};

pub type Moves = Vec<(SlotNumber, QueueNumber)>;

/// A queue is hot above this many percent of the mean, and is then relieved down to the second figure.
const HOT_PERCENT: u64 = 130;
const EVEN_PERCENT: u64 = 110;
/// A move is worth its cost if it takes this many percent off a hot queue.
const RELIEF_PERCENT: u64 = 10;

fn differences(before: &[QueueNumber], after: &[QueueNumber]) -> Moves {
    let pairs = (0..).zip(before.iter().zip(after));
    pairs.filter(|(_, (before, after))| before != after).map(|(slot, (_, after))| (slot, *after)).collect()
}

/// Shares the slots evenly among `queues` queues, and moves as few as that allows. Where there is a choice, a slot goes to
/// the queue of its remainder.
pub fn resized(layout: &[QueueNumber], queues: QueueNumber) -> Moves {
    let (slots, count) = (layout.len(), usize::from(queues));
    let mut room: Vec<_> = (0..count).map(|queue| slots / count + usize::from(queue < slots % count)).collect();
    let mut placed = vec![None; slots];
    let choices: [&dyn Fn(usize) -> Option<usize>; 3] = [
        &|slot| Some(slot % count).filter(|queue| *queue == usize::from(layout[slot])),
        &|slot| Some(layout[slot].into()),
        &|slot| Some(slot % count),
    ];
    for choose in choices {
        for (slot, place) in placed.iter_mut().enumerate().filter(|(_, place)| place.is_none()) {
            *place = choose(slot).filter(|queue| room.get(*queue).is_some_and(|room| *room > 0));
            place.iter().for_each(|queue| room[*queue] -= 1);
        }
    }
    let mut free = room.into_iter().enumerate().flat_map(|(queue, room)| std::iter::repeat_n(queue, room));
    let after = placed.into_iter().filter_map(|place| place.or_else(|| free.next()));
    differences(layout, &after.map(|queue| queue as QueueNumber).collect::<Vec<_>>())
}

/// Moves slots off the queues that get far more of the `sends` than the mean. A queue's busiest slot always stays, since
/// moving it would only make another queue hot.
pub fn balanced(layout: &[QueueNumber], queues: QueueNumber, sends: &[u64]) -> Moves {
    let (mut loads, mut held) = (vec![0; queues.into()], vec![Vec::new(); queues.into()]);
    for (slot, &queue) in layout.iter().enumerate() {
        loads[usize::from(queue)] += sends[slot];
        held[usize::from(queue)].push(slot);
    }
    let mean = loads.iter().sum::<u64>() / u64::from(queues);
    // With few sends, chance alone sets a queue apart by a few times the root of the mean.
    let hot_above = (mean * HOT_PERCENT / 100).max(mean + 6 * mean.isqrt() + 16);
    let mut hot: Vec<_> = (0..loads.len()).filter(|queue| loads[*queue] > hot_above).collect();
    hot.sort_by_key(|queue| Reverse(loads[*queue]));
    let mut after = layout.to_vec();
    for from in hot {
        let (before, mut moved) = (loads[from], Vec::new());
        held[from].sort_by_key(|slot| Reverse(sends[*slot]));
        for &slot in held[from].iter().skip(1).filter(|slot| sends[**slot] > 0) {
            let to = (0..loads.len()).min_by_key(|queue| loads[*queue]).expect("there is a queue");
            if loads[from] > mean * EVEN_PERCENT / 100 && loads[to] + sends[slot] + mean / 20 < loads[from] {
                (loads[from], loads[to]) = (loads[from] - sends[slot], loads[to] + sends[slot]);
                moved.push((slot, to));
            }
        }
        let is_worth_it = loads[from] * 100 <= before * (100 - RELIEF_PERCENT);
        for (slot, to) in moved {
            if is_worth_it {
                after[slot] = to as QueueNumber;
            } else {
                (loads[from], loads[to]) = (loads[from] + sends[slot], loads[to] - sends[slot]);
            }
        }
    }
    differences(layout, &after)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_remainder(slots: SlotNumber, queues: QueueNumber) -> Vec<QueueNumber> {
        (0..slots).map(|slot| slot % queues).collect()
    }

    fn after(layout: &[QueueNumber], moves: Moves) -> Vec<QueueNumber> {
        let mut layout = layout.to_vec();
        moves.into_iter().for_each(|(slot, queue)| layout[usize::from(slot)] = queue);
        layout
    }

    fn loads(layout: &[QueueNumber], queues: QueueNumber, sends: &[u64]) -> Vec<u64> {
        let load = |queue| layout.iter().zip(sends).filter(|(found, _)| **found == queue).map(|(_, sends)| sends).sum();
        (0..queues).map(load).collect()
    }

    #[test]
    fn counts_that_divide_each_other_keep_each_slot_at_its_remainder() {
        let grown = after(&by_remainder(256, 4), resized(&by_remainder(256, 4), 64));
        assert_eq!(grown, by_remainder(256, 64));
        assert_eq!(after(&grown, resized(&grown, 16)), by_remainder(256, 16));
    }

    #[test]
    fn a_queue_with_half_of_all_sends_is_evened_out_once() {
        let layout = by_remainder(256, 8);
        let sends: Vec<_> = layout.iter().map(|queue| if *queue == 3 { 700 } else { 100 }).collect();
        let even = after(&layout, balanced(&layout, 8, &sends));
        let mean = sends.iter().sum::<u64>() / 8;
        assert!(loads(&even, 8, &sends).iter().all(|load| *load * 10 <= mean * 12), "{:?}", loads(&even, 8, &sends));
        assert_eq!(balanced(&even, 8, &sends), []);
    }

    #[test]
    fn a_slot_that_is_too_hot_by_itself_stays_and_a_few_sends_move_nothing() {
        let (layout, mut sends) = (by_remainder(256, 8), vec![100; 256]);
        sends[5] = 50_000;
        assert_eq!(balanced(&layout, 8, &sends), []);
        let few: Vec<_> = (0..256).map(|slot| u64::from(slot % 8 == 0 && slot < 100)).collect();
        assert_eq!(balanced(&layout, 8, &few), []);
    }

    proptest! {
        #[test]
        fn a_resize_is_even_and_moves_slots_only_to_new_queues_or_from_retired_ones(
            slots in 1..200u16, counts in prop::collection::vec(1..200u16, 1..6)
        ) {
            let (mut layout, mut before) = (by_remainder(slots, 1), 1);
            for queues in counts.into_iter().map(|count| count.min(slots)) {
                let moves = resized(&layout, queues);
                prop_assert!(moves.iter().all(|&(slot, to)| to >= before || layout[usize::from(slot)] >= queues));
                (layout, before) = (after(&layout, moves), queues);
                let shares = loads(&layout, queues, &vec![1; slots.into()]);
                prop_assert_eq!(shares.iter().sum::<u64>(), u64::from(slots));
                prop_assert!(shares.iter().all(|share| share.abs_diff(shares[0]) <= 1 && *share > 0));
            }
        }

        #[test]
        fn balancing_never_raises_the_busiest_queue_and_comes_to_rest(
            queues in 2..12u16, roots in prop::collection::vec(0..40u64, 12..64)
        ) {
            let sends: Vec<_> = roots.iter().map(|root| root.pow(4)).collect();
            let mut layout = by_remainder(sends.len() as u16, queues);
            for _ in 0..4 {
                let next = after(&layout, balanced(&layout, queues, &sends));
                prop_assert!(loads(&next, queues, &sends).iter().max() <= loads(&layout, queues, &sends).iter().max());
                prop_assert!((0..queues).all(|queue| next.contains(&queue)));
                layout = next;
            }
            prop_assert_eq!(balanced(&layout, queues, &sends), []);
        }
    }
}
