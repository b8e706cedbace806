//! The calls of producers and consumers.

use super::{Site, calls};
use crate::{
    model::Refusal,
    server::access::Rights,
    shard::{Dispatched, Turn},
    wire::native::*,
};

calls! {
    for_admins: false;
    Send => |send, site, reply| site.turn(site.rights.send(&send.topic), reply, |turn| turn.send_request(&send));
    Settle => |settle, site, reply| site.turn(site.rights.group(&settle.group), reply, |turn| turn.settle(settle));
    Receive => |request, site, reply| site.delivery(reply, |site| receive(site, request));
    Take => |request, site, reply| site.delivery(reply, |site| take(site, request));
    Join => |request, site, reply| site.task(Ok(()), reply, |site| join(site, request));
    Extend => |extend, site, reply| site.lease(site.rights.group(&extend.group), reply, |turn| turn.extend(&extend));
    Renew => |renew, site, reply| site.lease(site.rights.group(&renew.group), reply, |turn| turn.renew(&renew));
    Leave => |leave, site, reply| site.turn(site.rights.group(&leave.group), reply, |turn| turn.leave(&leave));
    AgreeFilter => |agree, site, reply| {
        site.turn(site.rights.consume(&agree.group, &agree.subscription.topic), reply, |turn| turn.agree_filter(&agree))
    };
    GiveUp => |give_up, site, reply| site.task(site.rights.group(&give_up.group), reply, |site| async move {
        site.leadership.take_back(|turn| turn.stock_give_up(&give_up)).await
    });
    FindGroup => |FindGroup { group }, site, reply| {
        site.turn(site.rights.group(&group), reply, |turn| turn.state().group_config(&group))
    };
    FindTopic => |FindTopic { topic }, site, reply| site.turn(Ok(()), reply, |turn| turn.state().route(&topic));
    ListShards => |_, site, reply| site.turn(Ok(()), reply, |turn| Ok(turn.state().shards()));
}

/// The right to the messages is checked at each try, since it can end while the poll waits.
async fn receive(site: Site, receive: Receive) -> Result<Dispatched, Refusal> {
    let hand = |turn: &mut Turn<'_>| {
        let (rights, group) = (site.context.access.renew(&site.rights)?, &receive.group);
        rights.group(group)?;
        turn.subscribed_topics(group, &receive.member).try_for_each(|topic| rights.consume(group, topic))?;
        turn.receive(&receive, site.connection)
    };
    site.leadership.hand_out(receive.wait, hand).await
}

async fn take(site: Site, take: Take) -> Result<Dispatched, Refusal> {
    let wish = (&*take.group, &*take.member, std::slice::from_ref(&take.subscription));
    let hand = |turn: &mut Turn<'_>| {
        check_rights(turn, &site.context.access.renew(&site.rights)?, wish)?;
        turn.take(&take, site.address)
    };
    site.other_shards().once_agreed(wish, || site.leadership.hand_out(take.wait, hand)).await
}

/// Like a renewal, it is answered once a majority has confirmed that we still lead.
async fn join(site: Site, join: Join) -> Result<Joined, Refusal> {
    let wish = (&*join.group, &*join.member, &*join.subscriptions);
    let decide = |turn: &mut Turn<'_>| {
        check_rights(turn, &site.rights, wish)?;
        turn.join(join.clone(), site.address)
    };
    let attempt = || async { site.leadership.confirmed(site.leadership.decide_fetching(decide).await).await };
    site.other_shards().once_agreed(wish, attempt).await
}

/// Checks the rights to a group and its topics. Only a user with a right to the group gets a refusal into its status,
/// so that strangers cannot write there.
fn check_rights(
    turn: &mut Turn<'_>,
    rights: &Rights,
    (group, member, wanted): (&str, &str, &[Subscription]),
) -> Result<(), Refusal> {
    rights.group(group)?;
    let allowed = wanted.iter().try_for_each(|wanted| rights.consume(group, &wanted.topic));
    allowed.map_err(|refusal| turn.note_refusal(group, member, refusal))
}
