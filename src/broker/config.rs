use std::{sync::Arc, time::Duration};

use crate::{
    model::{FeatureLevel, ShardNumber, limits},
    shard::Settings,
    wire::Dialer,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "PascalCase")]
pub enum Flush {
    /// Sync before every answer
    #[default]
    Sync,
    /// Answer at once and sync five times a second, so that a power cut can lose acknowledged messages
    Async,
}

#[derive(Clone, Default)]
pub struct Config {
    pub shard: ShardNumber,
    /// What status calls this replica.
    pub name: String,
    pub flush: Flush,
    /// Left out, it follows the size of the disk.
    pub segment_bytes: Option<u64>,
    /// Whether topics and groups come from Kubernetes resources.
    pub managed: bool,
    /// `None` for a broker that is always alone.
    pub peers: Option<Peers>,
    pub rules: Settings,
    pub level: LevelPolicy,
}

/// When this replica lets its shard's feature level rise. By default it does so at once.
#[derive(Debug, Clone, Copy, Default)]
pub struct LevelPolicy {
    /// The level does not rise above this one.
    pub hold: Option<FeatureLevel>,
    /// How long the replica must have run. Until then its upgrade can be rolled back.
    pub delay: Duration,
}

/// How the replicas of a shard find each other.
#[derive(Clone)]
pub struct Peers {
    /// Every replica's host, with `{}` for its ordinal.
    pub hosts: String,
    pub port: u16,
    pub ordinal: u8,
    /// How many found the shard.
    pub replicas: u8,
    pub dialer: Arc<dyn Dialer>,
}

impl Peers {
    pub fn address(&self, ordinal: u8, port: u16) -> String {
        format!("{}:{port}", self.hosts.replace("{}", &ordinal.to_string()))
    }
}

impl Config {
    pub(super) fn check(&self) -> Result<(), String> {
        let levels = &self.rules.delay_levels;
        if !(1..=limits::DELAY_LEVELS).contains(&levels.len()) || !levels.is_sorted() || levels[0] == 0 {
            return Err(format!("give 1 to {} delay levels, in rising order and above zero", limits::DELAY_LEVELS));
        }
        if self.peers.as_ref().is_some_and(|peers| !peers.hosts.contains("{}")) {
            return Err("--peers must hold {} where a replica's ordinal goes".into());
        }
        self.check_replicas(self.founding_replicas())
    }

    pub(super) fn check_replicas(&self, replicas: u8) -> Result<(), String> {
        match usize::from(replicas) {
            1 => Ok(()),
            count if count == 0 || count > limits::REPLICAS => Err(format!("a shard has 1 to {} replicas", limits::REPLICAS)),
            _ if self.peers.is_none() => Err("a shard of several replicas needs --peers".into()),
            _ if self.flush == Flush::Async => {
                Err("Async flush needs a shard of one replica, since a replica must not forget what it has acknowledged; use Sync".into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn founding_replicas(&self) -> u8 {
        self.peers.as_ref().map_or(1, |peers| peers.replicas)
    }

    pub(super) fn ordinal(&self) -> u8 {
        self.peers.as_ref().map_or(0, |peers| peers.ordinal)
    }
}
