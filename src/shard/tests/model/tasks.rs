//! Tasks on one thread, under a clock that jumps to whatever is due next.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::BinaryHeap,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use crate::model::Millis;

#[derive(Default)]
pub struct Process {
    pub frozen_until: Cell<Millis>,
    /// It runs, and neither reaches the brokers nor hears from them.
    pub cut_off: Cell<bool>,
    pub dead: Cell<bool>,
    /// Something has happened that can cost it its membership.
    pub troubled: Cell<bool>,
}

struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    owner: Option<Rc<Process>>,
    wakes: u32,
}

/// Good for waking a task from one wait. Earlier tasks sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(usize, u32);

#[derive(Default)]
struct Scheduler {
    now: Millis,
    count: u64,
    due: BinaryHeap<Reverse<(Millis, u64, Ticket)>>,
    tasks: Vec<Task>,
    current: usize,
}

thread_local!(static SCHEDULER: RefCell<Scheduler> = RefCell::default());

impl Scheduler {
    fn wake_at(&mut self, at: Millis, ticket: Ticket) {
        self.count += 1;
        self.due.push(Reverse((at.max(self.now), self.count, ticket)));
    }

    fn next(&mut self) -> (usize, Pin<Box<dyn Future<Output = ()>>>) {
        loop {
            let Reverse((at, _, ticket @ Ticket(id, wakes))) = self.due.pop().expect("the first task is still waiting");
            let task = &mut self.tasks[id];
            match &task.owner {
                _ if task.wakes != wakes => {}
                Some(owner) if owner.dead.get() => {}
                Some(owner) if owner.frozen_until.get() > at => {
                    let thawed = owner.frozen_until.get() + fastrand::u64(..5);
                    self.wake_at(thawed, ticket);
                }
                _ => {
                    (task.wakes, self.now, self.current) = (wakes + 1, at, id);
                    return (id, task.future.take().expect("a task that has ended gets no ticket"));
                }
            }
        }
    }
}

/// Runs all tasks until `first` ends.
pub fn run(first: impl Future<Output = ()> + 'static) {
    let _clear = scopeguard::guard((), |()| drop(SCHEDULER.take()));
    spawn_at(0, None, first);
    loop {
        let (id, mut future) = SCHEDULER.with_borrow_mut(Scheduler::next);
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => SCHEDULER.with_borrow_mut(|scheduler| scheduler.tasks[id].future = Some(future)),
            Poll::Ready(()) if id == 0 => return,
            Poll::Ready(()) => {}
        }
    }
}

pub fn spawn_at(at: Millis, owner: Option<Rc<Process>>, future: impl Future<Output = ()> + 'static) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.wake_at(at, Ticket(scheduler.tasks.len(), 0));
        scheduler.tasks.push(Task { future: Some(Box::pin(future)), owner, wakes: 0 });
    });
}

pub fn spawn(future: impl Future<Output = ()> + 'static) {
    spawn_at(0, None, future);
}

pub fn now() -> Millis {
    SCHEDULER.with_borrow(|scheduler| scheduler.now)
}

/// For the running task's next wait.
pub fn ticket() -> Ticket {
    SCHEDULER.with_borrow(|scheduler| Ticket(scheduler.current, scheduler.tasks[scheduler.current].wakes))
}

pub fn wake(ticket: Ticket) {
    SCHEDULER.with_borrow_mut(|scheduler| scheduler.wake_at(0, ticket));
}

/// Ends early if the task's ticket is used.
pub async fn sleep_until(at: Millis) {
    let mut ticket = Some(ticket());
    std::future::poll_fn(|_| match ticket.take() {
        Some(ticket) => {
            SCHEDULER.with_borrow_mut(|scheduler| scheduler.wake_at(at, ticket));
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await
}

pub async fn sleep(time: Millis) {
    sleep_until(now() + time).await
}

/// Wakes one task, and is remembered if that is busy.
#[derive(Default)]
pub struct Bell {
    rung: Cell<bool>,
    waiting: Cell<Option<Ticket>>,
}

impl Bell {
    pub fn ring(&self) {
        self.rung.set(true);
        self.waiting.take().into_iter().for_each(wake);
    }

    pub async fn wait(&self, at_most: Millis) {
        if !self.rung.get() {
            self.waiting.set(Some(ticket()));
            sleep(at_most).await;
        }
        self.rung.set(false);
    }
}

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

pub fn any<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}
