//! The calls that only an administrator may make.

use std::time::Duration;

use super::{Answer, Reply, Served, Site, calls};
use crate::{
    shard::Turn,
    wire::{Request, admin::*},
};

calls! {
    for_admins: true;
    SetShards => |request, site, reply| turn(site, reply, |turn| turn.set_shards(request.shards));
    DeclareTopic => |request, site, reply| turn(site, reply, |turn| turn.declare_topic(request));
    Balance => |request, site, reply| turn(site, reply, |turn| turn.balance(&request));
    ListQueues => |request, site, reply| turn(site, reply, |turn| turn.list_queues(&request));
    DeleteTopic => |request, site, reply| turn(site, reply, |turn| turn.delete_topic(request));
    DeclareGroup => |request, site, reply| turn(site, reply, |turn| turn.declare_group(request));
    DeleteGroup => |request, site, reply| turn(site, reply, |turn| turn.delete_group(request));
    Assign => |request, site, reply| turn(site, reply, |turn| turn.assign(request));
    Reset => |request, site, reply| turn(site, reply, |turn| turn.reset(request));
    Skip => |request, site, reply| turn(site, reply, |turn| turn.skip(&request));
    ListDeadLetters => |request, site, reply| {
        task(site, reply, async |site| site.leadership.list_dead_letters(request).await)
    };
    ResolveDeadLetters => |request, site, reply| {
        task(site, reply, async |site| site.leadership.resolve_dead_letters(request).await)
    };
    Watch => |Watch { seen, wait }, site, reply| {
        task(site, reply, async move |site| Ok(site.leadership.watch(seen, Duration::from_millis(wait)).await))
    };
    DescribePage => |request, site, reply| {
        task(site, reply, |site| async move { Ok(site.leadership.describe_for(site.sender, &request).await) })
    };
    Query => |request, site, reply| task(site, reply, async |site| site.leadership.query(request).await);
    Resize => |request, site, reply| {
        task(site, reply, async |site| site.leadership.resize_for(site.sender, request).await)
    };
    CheckLevel => |request, site, reply| task(site, reply, async |site| site.leadership.check_level(request).await);
}

fn turn<R: Request>(site: &Site, reply: impl Reply<R>, decide: impl FnOnce(&mut Turn<'_>) -> Answer<R>) -> Served {
    site.turn(site.rights.admin(), reply, decide)
}

fn task<R: Request, F: Future<Output = Answer<R>> + Send + 'static>(
    site: &Site,
    reply: impl Reply<R>,
    serve: impl FnOnce(Site) -> F,
) -> Served {
    site.task(site.rights.admin(), reply, serve)
}
