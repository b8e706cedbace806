//! A broker that has few file descriptors refuses connections, and keeps its log and its peers.

use std::net::SocketAddr;

use orderlymq::client::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::harness::*;

/// This leaves room for 22 connections.
const OPEN_FILES: usize = 300;

async fn shard() -> Shard {
    let arguments = vec!["--segment-size", "262144"];
    Shard::launch(Setup { replicas: 3, arguments, open_files: Some(OPEN_FILES), ..Setup::default() })
        .await
        .with(1, group())
        .await
}

/// Opens at least `count` connections that say nothing, and goes on until the broker closes one at once.
async fn crowd(port: SocketAddr, count: usize) -> Vec<TcpStream> {
    let mut idle = Vec::new();
    for _ in 0..count {
        idle.push(TcpStream::connect(port).await.unwrap());
    }
    until("a refusal", async || {
        let mut next = TcpStream::connect(port).await.unwrap();
        let closed = timeout(A_WHILE, next.read(&mut [0])).await.is_ok();
        idle.push(next);
        closed
    })
    .await;
    idle
}

#[tokio::test]
async fn more_connections_than_open_files_on_any_port_leave_the_log_writable() {
    let mut shard = shard().await;
    let (leader, producer) = (shard.leader().await, shard.producer().await);
    producer.send(message("k0")).await.unwrap();
    for port in shard.ports(leader) {
        let _idle = crowd(port, OPEN_FILES).await;
        // Each of these needs a new segment.
        for _ in 0..2 {
            producer.send(Message::new(vec![7; 300_000])).await.unwrap();
        }
        shard.assert_none_crashed();
    }
    shard.logs(leader, "the limit of 300 open files allows 22 on all ports together").await;
}

#[tokio::test]
async fn replicas_that_are_full_of_clients_still_elect_a_leader_and_answer_probes() {
    let shard = shard().await;
    let leader = shard.leader().await;
    let followers = [1, 2].map(|step| (leader + step) % 3);
    let _idle = futures_util::future::join_all(followers.map(|replica| crowd(shard.ports(replica)[0], 30))).await;
    // A frozen leader keeps its connections, so it frees no slot.
    shard.freeze(leader);
    let leads = async |replica| {
        let (mut probe, mut page) = (TcpStream::connect(shard.ports(replica)[4]).await.unwrap(), String::new());
        probe.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        probe.read_to_string(&mut page).await.unwrap();
        page.contains(TOPIC)
    };
    until("a leader", async || leads(followers[0]).await || leads(followers[1]).await).await;
}
