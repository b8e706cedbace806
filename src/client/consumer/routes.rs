//! Keeping a session with each shard that has queues of the member's topics. A topic that is made again may move.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep,
};

use super::{Member, session::Session};
use crate::{client::CallError, model::ShardNumber, wire::native::Subscription};

const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);

/// What to subscribe to on each shard.
pub type Routes = BTreeMap<ShardNumber, Vec<Subscription>>;

pub async fn look_up(Member { client, filters, .. }: &Member) -> Result<Routes, CallError> {
    let mut routes = Routes::new();
    for (topic, filter) in filters {
        for (shard, _) in client.cluster.route(topic, client.timeout).await?.placement.ranges() {
            routes.entry(shard).or_default().push(Subscription { topic: topic.clone(), filter: filter.to_string() });
        }
    }
    Ok(routes)
}

/// Runs the sessions until the member has left. Each tells `starter` how its first joining went.
pub async fn follow(
    member: Arc<Member>,
    routes: Routes,
    starter: mpsc::UnboundedSender<Result<(), CallError>>,
) -> Result<(), CallError> {
    let (routes, mut begun, mut sessions) = (watch::Sender::new(routes), BTreeSet::new(), JoinSet::new());
    loop {
        for &shard in routes.borrow().keys().filter(|shard| begun.insert(**shard)) {
            sessions.spawn(Session::new(member.clone(), shard, routes.subscribe(), starter.clone()).run());
        }
        let lookup = async {
            sleep(LOOKUP_INTERVAL).await;
            look_up(&member).await
        };
        match member.stopping.run_until_cancelled(lookup).await {
            Some(Ok(found)) if found != *routes.borrow() => drop(routes.send_replace(found)),
            // The sessions tell of an outage or a missing topic.
            Some(_) => {}
            None => return sessions.join_all().await.into_iter().collect(),
        }
    }
}
