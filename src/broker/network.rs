//! Carrying openraft's messages to peers.

use std::{sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::BoxFuture, stream::BoxStream};
use openraft::{
    RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
        VoteRequest, VoteResponse,
    },
    type_config::alias::SnapshotOf,
};

use tokio::time::{Instant, timeout_at};

use super::{
    Peers,
    machine::{Copy, Machine},
    node::Node,
    peer::{Append, AskVote, PeerLink, TakeOver, within},
    raft::{self, ELECTION_MAX, NodeId, Seat, Types, Vote},
    transfer::Transfers,
};
use crate::wire::{CallError, Connection, Request};

/// Appends on their way to one follower at a time.
const PIPELINE: usize = 8;
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
const NOTICE_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Network {
    pub peers: Option<Peers>,
    pub node: Arc<Node>,
    pub machine: Arc<Machine>,
    pub transfers: Arc<Transfers>,
}

pub struct Target {
    network: Network,
    link: Option<PeerLink>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Target;

    async fn new_client(&mut self, target: NodeId, seat: &Seat) -> Target {
        let link = self.peers.clone().map(|peers| PeerLink::new(peers, self.node.clone(), seat.0, Some(target)));
        Target { network: self.clone(), link }
    }
}

fn unreachable(error: CallError) -> RPCError<Types> {
    Unreachable::new(&error).into()
}

fn append(
    connection: &Connection,
    request: AppendEntriesRequest<Types>,
) -> impl Future<Output = Result<AppendResult<Types>, RPCError<Types>>> + use<> {
    let request = Append {
        vote: request.vote,
        previous: request.prev_log_id.as_ref().map(raft::entry_id),
        entries: request.entries.into_iter().map(raft::to_stored).collect(),
        committed: request.leader_commit.as_ref().map(raft::entry_id),
    };
    let patience = if request.entries.is_empty() { APPEND_TIMEOUT / 2 } else { APPEND_TIMEOUT };
    let reply = within(connection, &request, patience);
    async move { Ok(reply.await.map_err(unreachable)?.map_err(Into::into)) }
}

/// Drops each request that only tells of a commit if another follows soon, since that one tells of it too.
fn merging_notices(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> impl Stream<Item = AppendEntriesRequest<Types>> {
    // A stream's first request is a probe or a heartbeat, which must not wait.
    futures_util::stream::unfold((requests.fuse(), true), |(mut requests, first)| async move {
        let (mut request, deadline) = (requests.next().await?, Instant::now() + NOTICE_DELAY);
        while !first
            && request.entries.is_empty()
            && let Ok(Some(next)) = timeout_at(deadline, requests.next()).await
        {
            request = next;
        }
        Some((request, (requests, false)))
    })
}

impl Target {
    async fn connection(&mut self) -> Result<Connection, CallError> {
        self.link
            .as_mut()
            .ok_or_else(|| CallError::Unreachable("this broker was started without --peers".into()))?
            .connection()
            .await
    }

    async fn call<R: Request>(&mut self, request: R) -> Result<R::Reply, RPCError<Types>> {
        within(&self.connection().await.map_err(unreachable)?, &request, ELECTION_MAX).await.map_err(unreachable)
    }
}

impl RaftNetworkV2<Types> for Target {
    type SnapshotData = Copy;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        append(&self.connection().await.map_err(unreachable)?, request).await
    }

    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let connection = self.connection().await.map_err(unreachable)?;
            let replies =
                Box::pin(merging_notices(input).map(move |request| append(&connection, request)).buffered(PIPELINE));
            // Ends with the first reply that is not a success.
            let until_failure = futures_util::stream::unfold(Some(replies), |replies| async {
                let mut replies = replies?;
                let reply = replies.next().await?;
                let rest = matches!(reply, Ok(Ok(_))).then_some(replies);
                Some((reply, rest))
            });
            Ok(until_failure.boxed())
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.call(AskVote { request, trial: false }).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.call(AskVote { request, trial: true }).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.call(TakeOver(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Copy>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            let connection = self.connection().await?;
            // What a dropped transfer left on the connection must not meet the next one.
            let _close = scopeguard::guard(&connection, |connection| connection.close());
            self.network.transfers.send(&self.network.machine, &connection, vote, snapshot.snapshot.checkpoint).await
        };
        tokio::select! {
            sent = send => sent.map_err(|error| Unreachable::new(&error).into()),
            closed = cancel => Err(closed.into()),
        }
    }
}
