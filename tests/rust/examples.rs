//! The programs in `examples/`.
#![expect(dead_code, reason = "each has a main function")]

#[path = "../../examples/orders.rs"]
mod orders;
#[path = "../../examples/parking.rs"]
mod parking;

use crate::harness::*;

#[tokio::test]
async fn the_examples_handle_all_that_they_send() {
    let shard = Shard::launch(Setup::default()).await;
    soon("orders", orders::run(shard.client("example"))).await.unwrap();
    soon("parking", parking::run(shard.client("example"))).await.unwrap();
    let groups = shard.report().await.groups;
    let handled = groups.iter().map(|group| group.queues.iter().map(|queue| queue.offset).sum::<u64>());
    assert_eq!(Vec::from_iter(handled), [9, 6]);
}
