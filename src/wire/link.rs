//! A connection to one shard's leader that is opened on demand, and again after every failure.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    CallError, Connection, Credentials, Dialer, Request,
    admin::{Describe, DescribePage},
    native::{Generation, Greeting, Hello},
    report::{Report, ReportCursor},
};
use crate::model::{RefusalKind, limits::MIB, random_id};

const PROBE_INTERVAL: Duration = Duration::from_millis(400);
/// A peer that answers nothing for this long counts as gone. Each MiB still on its way adds a second.
pub const SILENCE_LIMIT: Duration = Duration::from_millis(1500);
/// A replica that has no leader for longer than an election is empty or cut off, and another may do better.
const LEADERLESS_LIMIT: Duration = Duration::from_millis(2500);
/// A Service may lead to that same replica again. So this many further dials are given up at once if they find no leader.
const REDIALS: u32 = 8;
/// Tries that time out make the next ones longer, up to this.
const DIAL_TIMEOUT_MAX: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    id: u64,
    addresses: Vec<String>,
    dialer: Arc<dyn Dialer>,
    credentials: Option<Credentials>,
    state: tokio::sync::Mutex<State>,
    /// How many of the [`REDIALS`] are left.
    redials: AtomicU32,
}

#[derive(Default)]
struct State {
    open: Option<(Connection, Greeting)>,
    dials: usize,
    timeouts: u32,
}

impl Link {
    /// `addresses` is the shard's stable address, or several of its replicas separated by `;` or `,`.
    pub fn new(addresses: &str, dialer: Arc<dyn Dialer>, credentials: Option<Credentials>) -> Self {
        let addresses = addresses.split([';', ',']).map(|address| address.trim().to_owned()).collect();
        Self(Arc::new(Shared {
            id: random_id(),
            addresses,
            dialer,
            credentials,
            state: Default::default(),
            redials: AtomicU32::new(0),
        }))
    }

    /// The open connection, or a new one. Keeps trying until `deadline`, unless the broker refuses us.
    pub async fn connection(&self, deadline: Instant) -> Result<Connection, CallError> {
        Ok(self.open(deadline).await?.0)
    }

    /// What the broker said when the connection opened.
    pub async fn greeting(&self, deadline: Instant) -> Result<Greeting, CallError> {
        Ok(self.open(deadline).await?.1)
    }

    /// Makes a request that is safe to repeat, and repeats it after any failure until `patience` ends.
    pub async fn request<R: Request>(&self, request: &R, patience: Duration) -> Result<R::Reply, CallError> {
        let deadline = Instant::now() + patience;
        loop {
            let connection = self.connection(deadline).await?;
            let late = || self.unreachable("no answer in time; the shard may have no leader");
            timeout_at(deadline, connection.room()).await.map_err(|_| late())?;
            let error = match timeout_at(deadline, connection.request(request)).await.map_err(|_| late())? {
                Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Busy => refusal.into(),
                Err(CallError::Unreachable(why)) => self.unreachable(&why),
                answer => return answer,
            };
            timeout_at(deadline, sleep(RETRY_PAUSE)).await.map_err(|_| error)?;
        }
    }

    /// Fetches a report page by page, with `patience` for each.
    pub async fn describe(&self, request: &Describe, patience: Duration) -> Result<Report, CallError> {
        let page =
            async |from| self.request(&DescribePage { request: request.clone(), from: Some(from) }, patience).await;
        let mut report = page(ReportCursor::default()).await?;
        while let Some(next) = report.next.take() {
            report.append(page(next).await?);
        }
        Ok(report)
    }

    fn unreachable(&self, why: &str) -> CallError {
        CallError::Unreachable(format!("cannot reach the broker at {}: {why}", self.0.addresses.join(";")))
    }

    async fn open(&self, deadline: Instant) -> Result<(Connection, Greeting), CallError> {
        let mut last_failure = String::from("no answer in time");
        let attempts = async {
            loop {
                match self.open_once().await {
                    Err(CallError::Unreachable(why)) => last_failure = why,
                    opened => return opened,
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or_else(|_| Err(self.unreachable(&last_failure)))
    }

    async fn open_once(&self) -> Result<(Connection, Greeting), CallError> {
        let mut state = self.0.state.lock().await;
        if let Some(open) = state.open.as_ref().filter(|(connection, _)| !connection.is_closed()) {
            return Ok(open.clone());
        }
        let address = &self.0.addresses[state.dials % self.0.addresses.len()];
        state.dials += 1;
        let generation = Generation { client: self.0.id, dial: state.dials as u64, relay: 0 };
        let patience = (self.0.dialer.patience() * 2u32.pow((state.timeouts / 2).min(8))).min(DIAL_TIMEOUT_MAX);
        let Ok(greeted) = timeout(patience, self.0.greet(address, generation)).await else {
            state.timeouts += 1;
            return Err(CallError::Unreachable("no answer in time".into()));
        };
        state.timeouts = 0;
        let mut open = greeted?;
        let redials = self.0.redials.swap(0, Relaxed);
        if open.1.leaderless && redials > 0 {
            self.0.redials.store(redials - 1, Relaxed);
            return Err(CallError::Unreachable("the shard has no leader".into()));
        }
        // A replica relays, so the leader's own address is a shortcut that we can do without.
        if let Some(leader) = &open.1.leader_elsewhere
            && let Ok(Ok(direct)) = timeout(patience, self.0.greet(leader, generation)).await
            && direct.1.founding == open.1.founding
        {
            open = direct;
        }
        tokio::spawn(probe(Arc::downgrade(&self.0), open.0.clone(), open.1.leader_elsewhere.clone()));
        Ok(state.open.insert(open).clone())
    }
}

impl Shared {
    async fn greet(&self, address: &str, generation: Generation) -> Result<(Connection, Greeting), CallError> {
        let stream = self.dialer.dial(address).await.map_err(|error| CallError::Unreachable(error.to_string()))?;
        let connection = Connection::over(stream);
        let mut hello = Hello { generation: Some(generation) }.frame();
        if let Some(credentials) = &self.credentials {
            credentials.sign(&mut hello);
        }
        let greeting = Hello::decode_reply(&connection.call(hello).await?)?;
        Ok((connection, greeting))
    }
}

/// Closes `connection` when its peer falls silent, stays without a leader or names a new one, or when the link is dropped.
async fn probe(link: Weak<Shared>, connection: Connection, relayed_to: Option<String>) {
    let watch = async {
        let (mut unanswered_since, mut leaderless_since) = (None, None);
        while link.strong_count() > 0 {
            let asked_at = *unanswered_since.get_or_insert_with(Instant::now);
            match timeout(PROBE_INTERVAL, connection.request(&Hello::default())).await {
                Ok(Ok(Greeting { leader_elsewhere, leaderless, .. }))
                    if leader_elsewhere.is_none() || leader_elsewhere == relayed_to =>
                {
                    unanswered_since = None;
                    leaderless_since = leaderless.then(|| leaderless_since.unwrap_or(asked_at));
                    if leaderless_since.is_some_and(|since| since.elapsed() > LEADERLESS_LIMIT) {
                        link.upgrade().inspect(|link| link.redials.store(REDIALS, Relaxed));
                        return;
                    }
                    sleep(PROBE_INTERVAL).await;
                }
                Ok(_) => return,
                Err(_) => {
                    let (silence, bytes) = connection.silence();
                    if silence.min(asked_at.elapsed()) > SILENCE_LIMIT + Duration::from_secs((bytes / MIB) as u64) {
                        return;
                    }
                }
            }
        }
    };
    tokio::select! {
        () = watch => connection.close(),
        () = connection.closed() => {}
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use futures_util::future::BoxFuture;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::wire::{FrameReader, Stream, native::FindTopic};

    /// Greets, and then reads nothing more.
    struct Overloaded;

    impl Dialer for Overloaded {
        fn dial<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
            let (ours, mut theirs) = tokio::io::duplex(1024);
            tokio::spawn(async move {
                let (hello, mut out) = (FrameReader::new(&mut theirs).next().await.unwrap().unwrap(), Vec::new());
                let greeting = Greeting { shard: 0, founding: 1, leader_elsewhere: None, leaderless: false };
                Hello::encode_reply(hello.reply_to(), &Ok(greeting), &mut out);
                theirs.write_all(&out).await.unwrap();
                std::future::pending::<()>().await
            });
            Box::pin(async { Ok(Box::new(ours) as Box<dyn Stream>) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_whose_callers_give_up_do_not_pile_up() {
        let (link, request) = (Link::new("broker", Arc::new(Overloaded), None), FindTopic { topic: "x".repeat(MIB) });
        let connection = link.connection(Instant::now() + SILENCE_LIMIT).await.unwrap();
        for _ in 0..50 {
            assert!(link.request(&request, Duration::from_millis(10)).await.is_err());
        }
        assert!((4 * MIB..8 * MIB).contains(&connection.silence().1), "{:?}", connection.silence());
    }

    /// A Service whose first dials all lead to a replica that is cut off from its peers.
    struct Unlucky(AtomicU32);

    impl Dialer for Unlucky {
        fn dial<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
            let (leaderless, (ours, theirs)) = (self.0.fetch_add(1, Relaxed) < 5, tokio::io::duplex(1024));
            tokio::spawn(async move {
                let (reader, mut writer) = tokio::io::split(theirs);
                let mut reader = FrameReader::new(reader);
                while let Ok(Some(hello)) = reader.next().await {
                    let (greeting, mut out) =
                        (Greeting { shard: 0, founding: 1, leader_elsewhere: None, leaderless }, Vec::new());
                    Hello::encode_reply(hello.reply_to(), &Ok(greeting), &mut out);
                    drop(writer.write_all(&out).await);
                }
            });
            Box::pin(async { Ok(Box::new(ours) as Box<dyn Stream>) })
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_waits_only_once_at_a_replica_that_has_no_leader() {
        let link = Link::new("service", Arc::new(Unlucky(AtomicU32::new(0))), None);
        link.connection(Instant::now() + SILENCE_LIMIT).await.unwrap().closed().await;
        assert!(!link.greeting(Instant::now() + SILENCE_LIMIT).await.unwrap().leaderless);
    }
}
