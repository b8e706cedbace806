//! Session and pop consumers, each with one handler for a shard.

use std::{cell::Cell, rc::Rc};

use super::{super::*, World, broker::Session, consumer::Consumer, reference::Delivery, tasks::*};
use crate::{
    model::RefusalKind::Busy,
    wire::native::{Leave, Renew},
};

const PATIENCE: Millis = 3_000;
const WAIT: Millis = 10_000;
const HOLD: Millis = 25_000;

#[derive(Default)]
struct Work {
    deliveries: Vec<(Receipt, Delivery, bool)>,
    recalled: Vec<Token>,
    handed_at: Millis,
}

#[derive(Default)]
struct Membership {
    session: Cell<u64>,
    /// As the last join has said. A group that was made on first use has its own.
    lease: Cell<Millis>,
    valid_until: Cell<Millis>,
}

fn read(turn: &Turn<'_>, world: &World, handed: Dispatched) -> Work {
    let mut deliveries = Vec::new();
    for Handout { topic, queue, token, run, messages, .. } in handed.handouts {
        for (offset, _) in messages {
            let mut delivery = Delivery::read(turn, world, (queue, offset), Some(token));
            if !run {
                // A repeated request gets what its first copy was given.
                delivery.turn = *world.grants.borrow_mut().entry((turn.state.shard, token)).or_insert(delivery.turn);
            }
            deliveries.push((Receipt { topic: topic.clone(), queue: queue.number, offset, token }, delivery, run));
        }
    }
    Work { deliveries, recalled: handed.recalled, handed_at: now() }
}

async fn hand_out(session: &Session, hand: impl Fn(&mut Turn<'_>) -> Result<Dispatched>) -> Option<Result<Work>> {
    let attempt = |turn: &mut Turn<'_>, is_unprompted: bool| {
        // Only a retry can fall due between two ticks without an event. In queue order it frees other messages too.
        let lanes = turn.state.groups.iter().flat_map(|(id, group)| group.busy_lanes().map(move |lane| (*id, lane)));
        let due: Vec<_> = lanes
            .filter(|(_, (_, lane))| lane.by_hold.backoff.first().is_some_and(|(at, _)| *at <= turn.now.time))
            .map(|(group, (queue, _))| (group, queue))
            .collect();
        let handed = turn.in_all_parts(&hand);
        if let Ok(handed) = &handed
            && is_unprompted
        {
            let is_due = handed.handouts.iter().any(|handout| due.contains(&(handed.group, handout.queue)));
            assert!(handed.is_empty() || is_due, "nothing has woken a poll that could have had {handed:?}");
        }
        let waits = handed.as_ref().ok().filter(|it| it.is_empty()).map(|it| it.waiting.interests.clone());
        (handed.map(|handed| read(turn, &session.world, handed)), waits)
    };
    session.poll(WAIT, attempt).await
}

/// Returns whether all of it counted.
async fn settle(consumer: &Consumer, shard: usize, outcomes: Vec<(Receipt, Outcome)>, release: Vec<Token>) -> bool {
    let request = Settle { group: GROUP.into(), member: consumer.name.clone(), outcomes, release };
    let serve = async move |session: &Session| session.ask(|turn| turn.settle(request.clone())).await;
    matches!(consumer.net.request(shard, PATIENCE, serve).await, Some(Ok(settled)) if settled.stale.is_empty())
}

/// Returns false if it has left something unsettled that the broker may still count as out.
async fn work_off(consumer: &Consumer, shard: usize, work: Work, may_start: impl Fn() -> bool) -> bool {
    let mut ended = None;
    for (receipt, delivery, run) in work.deliveries {
        if ended == Some(receipt.token) {
            continue;
        } else if !may_start() || consumer.stopping.get() {
            return false;
        }
        let outcome =
            if consumer.handle(&delivery).await { Outcome::Done } else { any(&[retry(), retry(), give_up()]) };
        ended = (run && outcome != Outcome::Done).then_some(receipt.token);
        if !settle(consumer, shard, vec![(receipt, outcome)], Vec::new()).await {
            return false;
        }
    }
    work.recalled.is_empty() || settle(consumer, shard, Vec::new(), work.recalled).await
}

fn leave_when_stopped(consumer: &Rc<Consumer>, instance: Option<u64>) {
    let this = consumer.clone();
    consumer.net.spawn(async move {
        this.stop.wait(Millis::MAX / 2).await;
        for shard in 0..this.net.world.shards.len() {
            let leave = Leave { group: GROUP.into(), member: this.name.clone(), instance };
            this.net.tell(shard, async move |session: &Session| session.ask(|turn| drop(turn.leave(&leave))).await);
        }
    });
}

pub fn run_session_consumer(consumer: &Rc<Consumer>) {
    for shard in 0..consumer.net.world.shards.len() {
        let membership = Rc::new(Membership { lease: super::LEASE.into(), ..Membership::default() });
        consumer.net.spawn(receive(consumer.clone(), shard, membership.clone()));
        consumer.net.spawn(renew(consumer.clone(), shard, membership));
    }
    leave_when_stopped(consumer, Some(1));
}

async fn renew(consumer: Rc<Consumer>, shard: usize, membership: Rc<Membership>) {
    loop {
        sleep(membership.lease.get() / 3).await;
        let (sent_at, session, lease) = (now(), membership.session.get(), membership.lease.get());
        let request = Renew { group: GROUP.into(), member: consumer.name.clone(), session: Some(session) };
        let serve = async move |session: &Session| session.ask_whole(|turn| turn.renew(&request)).await;
        if consumer.net.request(shard, PATIENCE, serve).await == Some(Ok(())) && membership.session.get() == session {
            membership.valid_until.set(sent_at + lease);
        }
        if session != 0 && membership.valid_until.get() < now() + lease / 3 + PATIENCE {
            consumer.net.process.troubled.set(true);
        }
    }
}

async fn receive(consumer: Rc<Consumer>, shard: usize, membership: Rc<Membership>) {
    for attempt in (0..).take_while(|_| !consumer.stopping.get()) {
        let (member, subscriptions, sent_at) = (consumer.name.clone(), consumer.subscriptions(), now());
        let join = Join { group: GROUP.into(), member, instance: 1, attempt, subscriptions, holding: Vec::new() };
        let serve = async move |session: &Session| {
            let join_now = || session.ask_whole(|turn| turn.join(join.clone(), session.connection.address));
            match join_now().await? {
                Err(Refusal { kind: Busy, .. }) if session.agree(&join.member, &join.subscriptions).await? => {
                    join_now().await
                }
                joined => Some(joined),
            }
        };
        let Some(Ok(joined)) = consumer.net.request(shard, PATIENCE, serve).await else {
            sleep(2_000).await;
            continue;
        };
        membership.session.set(joined.session);
        membership.lease.set(joined.config.lease);
        membership.valid_until.set(sent_at + joined.config.lease);
        while !consumer.stopping.get() {
            let request = Receive {
                group: GROUP.into(),
                member: consumer.name.clone(),
                session: joined.session,
                capacity: 3,
                prefetch_messages: 4,
                prefetch_bytes: u32::MAX,
                wait: WAIT,
            };
            let serve =
                async move |session: &Session| hand_out(session, |turn| turn.receive(&request, session.relay)).await;
            let Some(Ok(work)) = consumer.net.request(shard, WAIT + PATIENCE, serve).await else { break };
            if !work_off(&consumer, shard, work, || now() < membership.valid_until.get()).await {
                break;
            }
        }
    }
}

pub fn run_pop_consumer(consumer: &Rc<Consumer>) {
    for subscription in consumer.subscriptions() {
        for shard in consumer.net.world.plan.shards_of(&subscription.topic) {
            consumer.net.spawn(take(consumer.clone(), shard, subscription.clone()));
        }
    }
    leave_when_stopped(consumer, None);
}

async fn take(consumer: Rc<Consumer>, shard: usize, subscription: Subscription) {
    while !consumer.stopping.get() {
        let request = Take {
            group: GROUP.into(),
            member: consumer.name.clone(),
            subscription: subscription.clone(),
            max_messages: 3,
            hold: HOLD,
            renews: false,
            request_id: consumer.net.world.next_number(),
            wait: WAIT,
        };
        let serve = async move |session: &Session| {
            let take_now = || hand_out(session, |turn| turn.take(&request, session.connection.address));
            let wanted = std::slice::from_ref(&request.subscription);
            match take_now().await? {
                Err(Refusal { kind: Busy, .. }) if session.agree(&request.member, wanted).await? => take_now().await,
                work => Some(work),
            }
        };
        match consumer.net.request(shard, WAIT + PATIENCE, serve).await {
            Some(Ok(work)) => {
                let until = work.handed_at + HOLD - PATIENCE;
                work_off(&consumer, shard, work, || now() < until).await;
            }
            _ => sleep(2_000).await,
        }
    }
}
