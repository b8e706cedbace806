//! Consumers with a thread and a runtime each, so that one can be frozen or killed whole, as a process can.

use std::sync::mpsc as blocking;

use orderlymq::client::{CallError, ConsumerBuilder, Delivery, Failure};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{A_WHILE, GROUP, Shard, TOPIC, soon, text};

/// Dropping it kills it.
pub struct Member {
    orders: mpsc::UnboundedSender<Order>,
    thaw: Option<blocking::Sender<()>>,
}

enum Order {
    Freeze { frozen: oneshot::Sender<()>, thaw: blocking::Receiver<()> },
    ShutDown(oneshot::Sender<Result<(), CallError>>),
}

impl Shard {
    /// A member of [`GROUP`] on [`TOPIC`], yet to be started.
    pub fn consumer(&self, name: &'static str) -> ConsumerBuilder {
        self.client(name).consumer(GROUP).name(name).subscribe(TOPIC)
    }

    pub async fn puppet(&self, name: &'static str) -> Puppet {
        Puppet::start(self.consumer(name)).await
    }
}

impl Member {
    /// Returns at once, with a future that ends when the member has joined.
    pub fn spawn<F>(
        consumer: ConsumerBuilder,
        handler: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) -> (Self, oneshot::Receiver<Result<(), CallError>>)
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let ((orders, mut inbox), (joined, joining)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (stop, stopping) = oneshot::channel::<oneshot::Sender<_>>();
        let life = async move {
            let consumer = match consumer.start(handler).await {
                Ok(consumer) => consumer,
                Err(error) => return drop(joined.send(Err(error))),
            };
            drop(joined.send(Ok(())));
            if let Ok(ended) = stopping.await {
                drop(ended.send(consumer.shutdown().await));
            }
        };
        let obey = async move {
            let _life = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(life));
            let mut stop = Some(stop);
            while let Some(order) = inbox.recv().await {
                match order {
                    // Blocking the runtime's only thread stops its handlers, renewals and connections alike.
                    Order::Freeze { frozen, thaw } => _ = frozen.send(()).map(|()| thaw.recv()),
                    Order::ShutDown(ended) => _ = stop.take().map(|stop| stop.send(ended)),
                }
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(obey)
        });
        (Self { orders, thaw: None }, joining)
    }

    pub async fn freeze(&mut self) {
        self.thaw();
        let ((frozen, freezing), (thawing, thaw)) = (oneshot::channel(), blocking::channel());
        self.orders.send(Order::Freeze { frozen, thaw }).unwrap();
        self.thaw = Some(thawing);
        freezing.await.unwrap();
    }

    pub fn thaw(&mut self) {
        self.thaw = None;
    }

    /// Begins a clean shutdown at once, and returns its result.
    pub fn shut_down(&mut self) -> oneshot::Receiver<Result<(), CallError>> {
        self.thaw();
        let (ended, ending) = oneshot::channel();
        self.orders.send(Order::ShutDown(ended)).unwrap();
        ending
    }
}

/// A member whose handlers wait for the test to say how they end.
pub struct Puppet {
    pub member: Member,
    calls: mpsc::UnboundedReceiver<Call>,
}

/// A running handler. If it is dropped, the handler runs for ever.
pub struct Call {
    pub delivery: Delivery,
    end: oneshot::Sender<Result<(), Failure>>,
}

impl Call {
    pub fn done(self) -> Delivery {
        self.end(Ok(()))
    }

    pub fn end(self, result: Result<(), Failure>) -> Delivery {
        drop(self.end.send(result));
        self.delivery
    }
}

impl Puppet {
    pub async fn start(consumer: ConsumerBuilder) -> Self {
        let (called, calls) = mpsc::unbounded_channel();
        let (member, joining) = Member::spawn(consumer, move |delivery| {
            let (end, ended) = oneshot::channel();
            drop(called.send(Call { delivery, end }));
            async {
                match ended.await {
                    Ok(result) => result,
                    Err(_) => std::future::pending().await,
                }
            }
        });
        soon("a member to join", joining).await.unwrap().unwrap();
        Self { member, calls }
    }

    /// The next handler to start.
    pub async fn next(&mut self) -> Call {
        soon("a delivery", self.calls.recv()).await.expect("the member runs")
    }

    /// The next handler to start, which must be for `body`.
    pub async fn expect(&mut self, body: &str) -> Call {
        let call = self.next().await;
        assert_eq!(text(&call.delivery), body);
        call
    }

    /// Finishes the next messages, which must be `bodies`.
    pub async fn finish(&mut self, bodies: impl IntoIterator<Item = impl AsRef<str>>) {
        for body in bodies {
            self.expect(body.as_ref()).await.done();
        }
    }

    pub async fn expect_nothing(&mut self) {
        if let Ok(Some(call)) = timeout(A_WHILE, self.calls.recv()).await {
            panic!("{} was delivered", text(&call.delivery));
        }
    }

    pub async fn leave(mut self) {
        soon("a member to leave", self.member.shut_down()).await.unwrap().unwrap();
    }
}
