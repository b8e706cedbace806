//! Sends create, pay and ship for three orders, and handles them in order.
//!
//! Start `orderly serve --data /tmp/orderly`, then: `cargo run --example orders [ADDRESS]`

use orderlymq::{
    client::{Client, Delivery, Message},
    model::TopicConfig,
};
use tokio::sync::mpsc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    run(Client::new(&std::env::args().nth(1).unwrap_or("127.0.0.1:9876".into()))).await
}

pub async fn run(client: Client) -> Result<(), Box<dyn std::error::Error>> {
    // On Kubernetes a Topic resource does this.
    client.admin().declare_topic(TopicConfig::with_slots("example-orders", 256, 8)).await?;

    let producer = client.producer("example-orders").start().await?;
    for step in ["create", "pay", "ship"] {
        for order in ["order-1", "order-2", "order-3"] {
            producer.send(Message::new(step).with_key(order)).await?;
        }
    }

    let (shipped, mut shipments) = mpsc::unbounded_channel();
    let handler = move |delivery: Delivery| {
        let shipped = shipped.clone();
        async move {
            let step = str::from_utf8(delivery.body())?;
            println!("{} {step}", delivery.key().unwrap_or_default());
            if step == "ship" {
                shipped.send(())?;
            }
            Ok(())
        }
    };
    let consumer = client.consumer("example-billing").subscribe("example-orders").start(handler).await?;
    for _ in 0..3 {
        shipments.recv().await;
    }
    Ok(consumer.shutdown().await?)
}
