//! Carrying openraft's messages to peers.
//!
//! A connection ends with the process behind it, so what a peer has said on one about feature levels holds for all
//! that is sent on it. A peer that cannot read this replica's log counts as unreachable.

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
    Peers, level,
    machine::{Copy, Machine},
    node::Node,
    peer::{Append, AskStatus, AskVote, PeerLink, TakeOver, within},
    raft::{self, ELECTION_MAX, NodeId, Seat, Types, Vote},
    transfer::Transfers,
};
use crate::{
    model::{FEATURE_LEVEL, FeatureLevel},
    wire::{CallError, Connection, Request},
};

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
    open: Option<Peer>,
}

/// A connection, and the highest feature level that the process behind it can read.
#[derive(Clone)]
struct Peer {
    connection: Connection,
    supported: FeatureLevel,
}

impl Peer {
    fn check_reads(&self, level: FeatureLevel) -> Result<(), CallError> {
        if level > self.supported {
            return Err(CallError::Unreachable(format!("the peer cannot read feature level {level}; upgrade it")));
        }
        Ok(())
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Target;

    async fn new_client(&mut self, target: NodeId, seat: &Seat) -> Target {
        let link = self.peers.clone().map(|peers| PeerLink::new(peers, self.node.clone(), seat.0, Some(target)));
        Target { network: self.clone(), link, open: None }
    }
}

fn unreachable(error: CallError) -> RPCError<Types> {
    Unreachable::new(&error).into()
}

fn append(
    peer: &Peer,
    node: &Node,
    request: AppendEntriesRequest<Types>,
) -> impl Future<Output = Result<AppendResult<Types>, RPCError<Types>>> + use<> {
    let request = Append {
        vote: request.vote,
        previous: request.prev_log_id.as_ref().map(raft::entry_id),
        entries: request.entries.into_iter().map(raft::to_stored).collect(),
        committed: request.leader_commit.as_ref().map(raft::entry_id),
    };
    let patience = if request.entries.is_empty() { APPEND_TIMEOUT / 2 } else { APPEND_TIMEOUT };
    // The folder's mark falls again if its entry is cut off, which can happen after these entries were read.
    let announced =
        if peer.supported < FEATURE_LEVEL { level::announced_in_all(&request.entries) } else { FEATURE_LEVEL };
    let reply = peer.check_reads(node.level().max(announced)).map(|()| within(&peer.connection, &request, patience));
    async move { Ok(reply.map_err(unreachable)?.await.map_err(unreachable)?.map_err(Into::into)) }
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

    /// The peer, if it can read this replica's log.
    async fn reader(&mut self) -> Result<Peer, CallError> {
        let peer = match self.open.take().filter(|peer| !peer.connection.is_closed()) {
            Some(peer) => peer,
            None => {
                let (connection, ask) = (self.connection().await?, AskStatus { level: self.network.node.level() });
                let supported = within(&connection, &ask, APPEND_TIMEOUT / 2).await?.offer.supported;
                Peer { connection, supported }
            }
        };
        self.open.insert(peer.clone()).check_reads(self.network.node.level()).map(|()| peer)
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
        append(&self.reader().await.map_err(unreachable)?, &self.network.node, request).await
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
            let (peer, node) = (self.reader().await.map_err(unreachable)?, self.network.node.clone());
            let replies =
                Box::pin(merging_notices(input).map(move |request| append(&peer, &node, request)).buffered(PIPELINE));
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
            let (peer, level) = (self.reader().await?, self.network.node.level());
            let connection = peer.check_reads(level).map(|()| peer.connection)?;
            // What a dropped transfer left on the connection must not meet the next one.
            let _close = scopeguard::guard(&connection, |connection| connection.close());
            self.network
                .transfers
                .send(&self.network.machine, &connection, vote, snapshot.snapshot.checkpoint, level)
                .await
        };
        tokio::select! {
            sent = send => sent.map_err(|error| Unreachable::new(&error).into()),
            closed = cancel => Err(closed.into()),
        }
    }
}
