//! Publishes events without ever holding up a pass, or flooding the API server.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::ObjectReference};
use kube::{
    Api, Client, Resource,
    runtime::events::{Event, EventType, Recorder},
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use super::Release;
use crate::{
    controller::events::{Notice, Throttle},
    model::{ShardNumber, unix_millis},
};

const BACKLOG: usize = 256;
const PAUSE: Duration = Duration::from_millis(100);
/// The API server refuses a longer note.
const NOTE_BYTES: usize = 1024;

enum Subject {
    Resource(ObjectReference),
    /// Stands for the shard's StatefulSet.
    Shard(ShardNumber),
}

pub struct Publisher {
    backlog: mpsc::Sender<(Subject, Notice)>,
    throttle: Mutex<Throttle>,
}

impl Publisher {
    /// Publishes in the background until dropped.
    pub fn start(client: Client, release: Release) -> Self {
        let (backlog, mut waiting) = mpsc::channel(BACKLOG);
        tokio::spawn(async move {
            while let Some((subject, notice)) = waiting.recv().await {
                if let Err(error) = publish(&client, &release, subject, notice).await {
                    tracing::warn!(%error, "cannot publish an event");
                }
                sleep(PAUSE).await;
            }
        });
        Self { backlog, throttle: Mutex::default() }
    }

    pub fn of_resource(&self, resource: ObjectReference, notice: Notice) {
        let names =
            [&resource.kind, &resource.namespace, &resource.name].map(|part| part.as_deref().unwrap_or_default());
        self.offer(&names.join("/"), Subject::Resource(resource), notice);
    }

    pub fn of_shard(&self, shard: ShardNumber, notice: Notice) {
        self.offer(&format!("shard {shard}"), Subject::Shard(shard), notice);
    }

    fn offer(&self, about: &str, subject: Subject, notice: Notice) {
        tracing::info!(about, reason = notice.reason, note = notice.note, "event");
        if self.throttle.lock().allows(about, &notice.reason, unix_millis()) {
            // Past the backlog an event is only logged. Status still has the facts.
            let _ = self.backlog.try_send((subject, notice));
        }
    }
}

async fn publish(client: &Client, release: &Release, subject: Subject, notice: Notice) -> kube::Result<()> {
    let object = match subject {
        Subject::Resource(resource) => resource,
        Subject::Shard(shard) => {
            let sets = Api::<StatefulSet>::namespaced(client.clone(), &release.namespace);
            sets.get(&release.shard_name(shard)).await?.object_ref(&())
        }
    };
    let event = Event {
        type_: if notice.warning { EventType::Warning } else { EventType::Normal },
        note: Some(notice.note[..notice.note.floor_char_boundary(NOTE_BYTES)].into()),
        reason: notice.reason,
        action: "Reconcile".into(),
        secondary: None,
    };
    // A recorder that is kept would count a later event as a repeat of an earlier one, and lose its note.
    Recorder::new(client.clone(), "orderlymq.io/operator".into()).publish(&event, &object).await
}
