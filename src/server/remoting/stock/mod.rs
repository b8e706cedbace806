//! The requests of Apache RocketMQ's Remoting clients, translated for the rules.
//!
//! Stock clients know a shard as a broker named `shard-NNN`, and count its queues of a topic from 0.

mod hand_back;
mod members;
mod mqadmin;
mod producer;
mod progress;
mod pull;
mod routes;
mod send;

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddrV4},
};

use bytes::Bytes;
pub use routes::route_without_leader;
pub use send::{keys_of, review_of};

use super::{Way, pending::Responder, session::Session};
use crate::{
    fields,
    model::Language,
    model::{QueueNumber, Refusal, RefusalKind, limits},
    server::{access::Rights, calls::OtherShards},
    shard::{Library, State, StockCaller, StockQueue, Turn},
    wire::{
        Encoding, Fields, Frame, ReplyTo,
        stock::{code, status},
    },
};

type Result<T> = std::result::Result<T, Refusal>;

/// What a session remembers of a stock client.
#[derive(Default)]
pub struct Conversation {
    /// The groups that it has spoken for.
    pub groups: BTreeSet<String>,
    /// Whether the rules may remember the connection, and so must hear of its end.
    pub is_known: bool,
    pub sending: producer::Sending,
    listening: Option<Box<dyn Send + Sync>>,
}

#[derive(Default)]
struct Reply {
    status: i16,
    fields: Fields,
    body: Bytes,
}

impl Reply {
    fn of(fields: Fields) -> Self {
        Self { fields, ..Self::default() }
    }

    /// Compact, since the Go client takes some bodies apart by hand.
    fn json(body: &impl serde::Serialize) -> Self {
        Self { body: serde_json::to_vec(body).expect("a reply is plain data").into(), ..Self::default() }
    }

    fn status(status: i16) -> Self {
        Self { status, ..Self::default() }
    }
}

/// One request on its way to an answer.
struct Call<'a> {
    session: &'a mut Session,
    frame: &'a Frame,
    rights: &'a Rights,
    responder: Option<Responder>,
}

pub fn is_send(request_code: i16) -> bool {
    matches!(request_code, code::SEND | code::SEND_SHORT | code::SEND_BATCH)
}

pub fn is_pull(frame: &Frame) -> bool {
    matches!(frame.code, code::PULL | code::LITE_PULL)
}

/// The Go client takes any answer to a send-back for success, and goes on past the message. Only silence stops it.
pub fn cannot_be_refused(frame: &Frame) -> bool {
    frame.code == code::SEND_BACK && frame.language == Language::Go
}

pub fn handle(session: &mut Session, frame: &Frame, rights: &Rights, responder: Responder) {
    let mut call = Call { session, frame, rights, responder: Some(responder) };
    let begun = match frame.code {
        code::SEND | code::SEND_SHORT | code::SEND_BATCH => send::send(&mut call),
        code::REVIEW_SEND => send::review(&mut call),
        code::PULL | code::LITE_PULL => pull::pull(&mut call),
        code::SEND_BACK => hand_back::send_back(&mut call),
        code::QUERY_PROGRESS => progress::query(&mut call),
        code::COMMIT => progress::commit(&mut call),
        code::MAX_OFFSET | code::MIN_OFFSET | code::OFFSET_AT_TIME | code::EARLIEST_TIME => {
            progress::look_up(&mut call)
        }
        code::HEARTBEAT => members::heartbeat(&mut call),
        code::UNREGISTER => {
            send::unregister(&mut call);
            members::unregister(&mut call)
        }
        code::LIST_MEMBERS => members::list(&mut call),
        code::LOCK | code::UNLOCK => members::lock_or_unlock(&mut call),
        code::ROUTE | code::CLUSTER | code::LIST_TOPICS => routes::answer(&mut call),
        code::UPDATE_TOPIC
        | code::GET_SETTING
        | code::PUT_SETTING
        | code::TOPIC_CONFIG
        | code::TOPIC_STATUS
        | code::GROUPS_OF_TOPIC
        | code::GROUP_PROGRESS
        | code::GROUP_CONNECTIONS
        | code::RESET
        | code::QUERY_MESSAGES
        | code::RUNTIME_INFO => mqadmin::answer(&mut call),
        code::CHECK_FILTER => Err(only_tags()),
        code::END_TRANSACTION => {
            Err(RefusalKind::Unsupported.because("OrderlyMQ does not support transactional messages"))
        }
        other => Err(unknown_request(other)),
    };
    if let (Err(refusal), Some(responder)) = (begun, call.responder) {
        responder.refuse(frame.code, &refusal);
    }
}

pub fn unknown_request(code: i16) -> Refusal {
    RefusalKind::Unsupported.because(format!("OrderlyMQ does not support request code {code}"))
}

fn only_tags() -> Refusal {
    RefusalKind::Unsupported.because("OrderlyMQ does not support SQL92 or class filters; filter by tag")
}

pub fn refusal(to: ReplyTo, request_code: i16, refusal: &Refusal) -> Frame {
    let status = match refusal.kind {
        // Clients do not retry a send that is refused with this status.
        RefusalKind::Invalid | RefusalKind::Unsupported | RefusalKind::Conflict if is_send(request_code) => {
            status::ILLEGAL_MESSAGE
        }
        RefusalKind::Unsupported => status::UNSUPPORTED,
        RefusalKind::NoTopic => status::NO_TOPIC,
        RefusalKind::NoGroup => status::NO_GROUP,
        RefusalKind::Full => status::UNAVAILABLE,
        RefusalKind::Busy => status::BUSY,
        RefusalKind::Conflict | RefusalKind::Stale | RefusalKind::Unauthenticated | RefusalKind::Forbidden => {
            status::NO_PERMISSION
        }
        RefusalKind::Invalid | RefusalKind::OutOfSequence | RefusalKind::Damaged => status::ERROR,
    };
    Frame { remark: refusal.text.clone(), ..to.frame(status, Fields::default(), Bytes::new()) }
}

fn respond(responder: Responder, request_code: i16, reply: Result<Reply>) {
    match reply {
        Ok(Reply { status, fields, body }) => responder.write(|to, out| to.frame(status, fields, body).encode(out)),
        Err(refusal) => responder.refuse(request_code, &refusal),
    }
}

/// The queue that a stock client calls `number` on this shard.
fn queue(state: &State, topic: &str, number: QueueNumber) -> Result<StockQueue> {
    Ok(StockQueue { topic: topic.into(), queue: state.first_queue(topic)?.saturating_add(number) })
}

impl Call<'_> {
    fn responder(&mut self) -> Responder {
        self.responder.take().expect("a request is answered once")
    }

    /// One turn, answered when it is committed.
    fn turn(&mut self, decide: impl FnOnce(&mut Turn<'_>) -> Result<Reply>) -> Result<()> {
        let (responder, code) = (self.responder(), self.frame.code);
        self.session.fetch = self.session.leadership.decide(decide, move |reply| respond(responder, code, reply));
        Ok(())
    }

    /// Answers when `reply` is there, unless the session ends first.
    fn later(&mut self, reply: impl Future<Output = Result<Reply>> + Send + 'static) -> Result<()> {
        let (responder, code) = (self.responder(), self.frame.code);
        self.session.spawn(async move { respond(responder, code, reply.await) });
        Ok(())
    }

    fn caller(&self) -> StockCaller {
        let Frame { language, version, ref fields, .. } = *self.frame;
        // Java's pull consumers put this field in every request.
        let library = Library { language, version, pulls: fields.get("ReqT").is_some() };
        StockCaller { address: self.session.caller.address, library }
    }

    fn other_shards(&self) -> OtherShards {
        OtherShards::new(&self.session.context, &self.session.leadership, self.rights)
    }

    fn body<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        Refusal::past_limit("bytes of JSON", self.frame.body.len(), limits::JSON_BYTES)?;
        serde_json::from_slice(&self.frame.body)
            .map_err(|error| Refusal::invalid(format!("malformed JSON body: {error}")))
    }

    /// Notes that the client is a member of `group`, so that it hears of changes and its leaving is noticed.
    fn speaks_for(&mut self, group: &str) {
        let session = &mut *self.session;
        session.stock.is_known = true;
        if !session.stock.groups.contains(group)
            && session.stock.groups.len() < limits::GROUPS
            && group.len() <= limits::GROUP_NAME_BYTES
        {
            session.stock.groups.insert(group.into());
            if session.caller.way == Way::Relayed {
                session.leadership.tell(|turn| turn.stock_relayed(group, session.caller.address));
            }
        }
        if session.stock.listening.is_none() {
            let outbox = session.outbox.clone();
            let tell = move |group: &str| {
                let notice = Frame::request(code::MEMBERS_CHANGED, fields!["consumerGroup" => group], Bytes::new());
                if outbox.backlog() < 4 * super::BACKLOG_BYTES {
                    outbox.send(&Frame { encoding: Encoding::Json, ..notice }.one_way());
                }
            };
            session.stock.listening = Some(Box::new(session.leadership.listen(session.caller.address, tell)));
        }
    }

    /// The host in records and message ids. Some clients send there, and all expect IPv4.
    fn store_host(&self) -> SocketAddrV4 {
        let dialled = self.session.caller.dialled;
        let ip = if let IpAddr::V4(ip) = dialled.ip().to_canonical() { ip } else { Ipv4Addr::LOCALHOST };
        SocketAddrV4::new(ip, dialled.port())
    }
}
