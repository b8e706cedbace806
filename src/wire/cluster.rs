//! Finds the shards from one address, and keeps a link to each.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    CallError, Credentials, Dialer, Link,
    native::{FindTopic, ListShards, Route},
};
use crate::model::{Refusal, ShardAddress, ShardNumber};

/// Clones share their links.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    addresses: String,
    dialer: Arc<dyn Dialer>,
    credentials: Option<Credentials>,
    /// Goes to whichever shard answers at `addresses`. Any shard knows every route.
    entry: Link,
    links: Mutex<HashMap<ShardNumber, Link>>,
}

impl Cluster {
    /// Opens nothing yet. `addresses` is as for [`Link::new`].
    pub fn new(addresses: &str, dialer: Arc<dyn Dialer>, credentials: Option<Credentials>) -> Self {
        let entry = Link::new(addresses, dialer.clone(), credentials.clone());
        Self(Arc::new(Shared { addresses: addresses.into(), dialer, credentials, entry, links: Mutex::default() }))
    }

    /// The same cluster over connections of its own.
    pub fn separate(&self) -> Self {
        Self::new(&self.0.addresses, self.0.dialer.clone(), self.0.credentials.clone())
    }

    pub async fn route(&self, topic: &str, patience: Duration) -> Result<Route, CallError> {
        self.0.entry.request(&FindTopic { topic: topic.into() }, patience).await
    }

    /// Every shard, by number.
    pub async fn shards(&self, patience: Duration) -> Result<Vec<ShardAddress>, CallError> {
        self.0.entry.request(&ListShards {}, patience).await
    }

    /// The link to one shard.
    pub async fn link(&self, shard: ShardNumber, patience: Duration) -> Result<Link, CallError> {
        if let Some(link) = self.0.links.lock().get(&shard) {
            return Ok(link.clone());
        }
        let shards = self.shards(patience).await?;
        let found =
            shards.get(usize::from(shard)).ok_or_else(|| Refusal::invalid(format!("there is no shard {shard}")))?;
        // With one shard the address that we were given is the surest: it may be a port forward.
        let link = if shards.len() == 1 {
            self.0.entry.clone()
        } else if found.address.is_empty() {
            // No controller has given the addresses yet, so this must be asked again.
            return Ok(self.0.entry.clone());
        } else {
            Link::new(&found.address, self.0.dialer.clone(), self.0.credentials.clone())
        };
        Ok(self.0.links.lock().entry(shard).or_insert(link).clone())
    }
}
