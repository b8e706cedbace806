//! What replicas say to each other, in Remoting frames on the peer port, and the calling end of it.

use std::{net::SocketAddr, ops::Range, sync::Arc, time::Duration};

use openraft::raft::{
    SnapshotResponse, StreamAppendResult, TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Identity, Peers,
    level::Offer,
    node::Node,
    raft::{NodeId, Types, Vote},
};
use crate::{
    model::{FeatureLevel, Position},
    shard::Room,
    store::{Entry, EntryId, Extent, Space},
    wire::{CallError, Connection, Request, request::requests},
};

const DIAL_TIMEOUT: Duration = Duration::from_millis(500);

requests! {
    compact: false;
    20_200 Introduce => (),
    20_201 AskStatus => Status,
    20_202 AskVote => VoteResponse<Types>,
    20_203 TakeOver => TransferLeaderResponse<Types>,
    20_204 BeginCopy => Position,
    20_205 FinishCopy => SnapshotResponse<Types>,
    20_206 AskGoodCopies => Vec<Extent>,
}

requests! {
    compact: true;
    20_210 Append => StreamAppendResult<Types>,
    20_211 CopyLog => (),
    20_212 CopyCheckpoint => (),
}

/// The first request on a connection to the peer port.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Introduce {
    pub caller: Identity,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Purpose {
    /// Raft's messages are for one node only. Without a `target`, whoever is there may answer questions.
    Replication { target: Option<NodeId> },
    /// What follows is the traffic of a client that dialled the caller at `dialled`.
    Relay { client: SocketAddr, dialled: SocketAddr, user: Option<String> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AskStatus {
    /// The feature level of the caller's log, so that a replica that cannot read it can say why it gets nothing.
    #[serde(default = "crate::model::first_feature_level")]
    pub level: FeatureLevel,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub identity: Identity,
    pub name: String,
    /// It has never belonged to a shard.
    pub empty: bool,
    pub leads: bool,
    pub retiring: bool,
    pub space: Space,
    pub room: Room,
    #[serde(default)]
    pub offer: Offer,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AskVote {
    pub request: VoteRequest<Types>,
    /// Asks only whether the vote would be given.
    pub trial: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TakeOver(pub TransferLeaderRequest<Types>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Append {
    pub vote: Vote,
    pub previous: Option<EntryId>,
    pub entries: Vec<Entry>,
    pub committed: Option<EntryId>,
}

/// Starts or resumes a copy of the log up to `goal`. The answer says where to send from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BeginCopy {
    pub goal: Position,
    /// Nothing in the copy is of a higher feature level.
    #[serde(default = "crate::model::first_feature_level")]
    pub level: FeatureLevel,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyLog {
    pub extents: Vec<Extent>,
    pub until: Position,
}

/// The next piece of the encoded checkpoint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyCheckpoint(pub bytes::Bytes);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FinishCopy {
    pub vote: Vote,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AskGoodCopies(pub Range<Position>);

/// A connection to one seat, opened when it is needed.
pub struct PeerLink {
    peers: Peers,
    node: Arc<Node>,
    ordinal: u8,
    target: Option<NodeId>,
    connection: Option<Connection>,
}

impl PeerLink {
    pub fn new(peers: Peers, node: Arc<Node>, ordinal: u8, target: Option<NodeId>) -> Self {
        Self { peers, node, ordinal, target, connection: None }
    }

    pub async fn connection(&mut self) -> Result<Connection, CallError> {
        if let Some(open) = self.connection.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(open.clone());
        }
        let address = self.peers.address(self.ordinal, self.peers.port);
        let dial = async {
            let stream = self
                .peers
                .dialer
                .dial(&address)
                .await
                .map_err(|error| CallError::Unreachable(format!("{address}: {error}")))?;
            let connection = Connection::over(stream);
            let introduce =
                Introduce { caller: self.node.identity(), purpose: Purpose::Replication { target: self.target } };
            connection.request(&introduce).await.map(|()| connection)
        };
        let connection = timeout(DIAL_TIMEOUT, dial)
            .await
            .map_err(|_| CallError::Unreachable(format!("{address}: no answer")))??;
        Ok(self.connection.insert(connection).clone())
    }

    pub async fn request<R: Request>(&mut self, request: &R, patience: Duration) -> Result<R::Reply, CallError> {
        within(&self.connection().await?, request, patience).await
    }

    pub async fn status(&mut self) -> Option<Status> {
        self.request(&AskStatus { level: self.node.level() }, DIAL_TIMEOUT).await.ok()
    }
}

/// Queues `request` at once. If no answer comes in time, the connection is closed, so that the next call dials anew.
pub fn within<R: Request>(
    connection: &Connection,
    request: &R,
    patience: Duration,
) -> impl Future<Output = Result<R::Reply, CallError>> + Send + use<R> {
    let (reply, connection) = (timeout(patience, connection.request(request)), connection.clone());
    async move {
        reply.await.unwrap_or_else(|_| {
            connection.close();
            Err(CallError::Unreachable("the peer did not answer in time".into()))
        })
    }
}
