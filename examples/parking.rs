//! A payment fails for good. Its order waits while others go on, and a redrive lets it continue in order.
//!
//! Start `orderly serve --data /tmp/orderly`, then: `cargo run --example parking [ADDRESS]`

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use orderlymq::{
    client::{Client, Delivery, Failure, Message},
    model::{GroupConfig, Ordering, TopicConfig},
    wire::admin::Resolution,
};
use tokio::sync::Notify;

static CARD_RENEWED: AtomicBool = AtomicBool::new(false);
static SHIPPED: Notify = Notify::const_new();

async fn handle(delivery: Delivery) -> Result<(), Failure> {
    let (order, step) = (delivery.key().unwrap_or_default(), delivery.tag().unwrap_or_default());
    if (order, step) == ("order-1", "pay") && !CARD_RENEWED.swap(true, SeqCst) {
        println!("{order} {step} failed");
        return Err(Failure::give_up("the card has expired"));
    }
    println!("{order} {step}");
    if step == "ship" {
        SHIPPED.notify_one();
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    run(Client::new(&std::env::args().nth(1).unwrap_or("127.0.0.1:9876".into()))).await
}

pub async fn run(client: Client) -> Result<(), Box<dyn std::error::Error>> {
    let (admin, topic, group) = (client.admin(), "example-payments", "example-payer");
    admin.declare_topic(TopicConfig::new(topic, 1)).await?;
    admin.declare_group(GroupConfig { ordering: Ordering::Key, ..GroupConfig::new(group, [topic]) }).await?;

    let producer = client.producer(topic).start().await?;
    for order in ["order-1", "order-2"] {
        for step in ["create", "pay", "ship"] {
            producer.submit(Message::new("{}").with_key(order).with_tag(step)).await?;
        }
    }
    producer.flush().await?;

    let consumer = client.consumer(group).subscribe(topic).start(handle).await?;
    SHIPPED.notified().await;
    // As `orderly dlq redrive example-payer --key order-1` would, once the dead letter is there.
    while admin.resolve_dead_letters(group, Some("order-1"), Resolution::Redrive).await? == 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    SHIPPED.notified().await;
    Ok(consumer.shutdown().await?)
}
