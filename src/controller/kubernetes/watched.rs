//! A cache of one kind's resources in the watched namespaces.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::StreamExt;
use kube::{
    Api, Client, Resource,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher::{self, Event},
    },
};
use tokio::{sync::Notify, task::JoinSet};

use crate::resources::{Kind, RECONCILE_ANNOTATION};

/// A resource that cannot be read is kept as an error, so that it stops no other.
pub type Cached<K> = Arc<DeserializeGuard<K>>;

pub struct Watched<K: Kind> {
    scopes: Vec<Scope<K>>,
    _watches: JoinSet<()>,
}

struct Scope<K: Kind> {
    /// `*` stands for all namespaces.
    namespace: String,
    store: Store<DeserializeGuard<K>>,
    listed: Arc<AtomicBool>,
}

impl<K: Kind> Watched<K> {
    /// Watches `namespaces`, of which `*` stands for all, and notifies `changed` of every change.
    pub fn start(client: &Client, namespaces: &[String], changed: &Arc<Notify>) -> Self {
        let mut namespaces: BTreeSet<_> = namespaces.iter().map(String::as_str).collect();
        if namespaces.contains("*") {
            namespaces = ["*"].into();
        }
        let mut watches = JoinSet::new();
        let scopes = namespaces.into_iter().map(|namespace| {
            let api = match namespace {
                "*" => Api::all(client.clone()),
                _ => Api::namespaced(client.clone(), namespace),
            };
            let (store, writer) = reflector::store();
            let scope = Scope { namespace: namespace.into(), store, listed: Arc::default() };
            let (listed, changed) = (scope.listed.clone(), changed.clone());
            let events = watcher::watcher(api, watcher::Config::default().page_size(200)).default_backoff();
            watches.spawn(events.modify(slim::<K>).reflect(writer).for_each(move |event| {
                match event {
                    Err(error) => tracing::warn!(kind = K::QUALIFIED, %error, "cannot watch"),
                    Ok(Event::Init | Event::InitApply(_)) => {}
                    Ok(_) => {
                        listed.store(true, Ordering::Release);
                        changed.notify_one();
                    }
                }
                std::future::ready(())
            }));
            scope
        });
        Self { scopes: scopes.collect(), _watches: watches }
    }

    /// The resources, and the namespaces that have not been listed yet.
    pub fn snapshot(&self) -> (Vec<Cached<K>>, Vec<&str>) {
        let (listed, unlisted): (Vec<_>, Vec<_>) =
            self.scopes.iter().partition(|scope| scope.listed.load(Ordering::Acquire));
        (
            listed.iter().flat_map(|scope| scope.store.state()).collect(),
            unlisted.iter().map(|scope| scope.namespace.as_str()).collect(),
        )
    }
}

/// Drops the bulk of the metadata. We write only status and finalizers, so none of it is lost.
fn slim<K: Kind>(resource: &mut DeserializeGuard<K>) {
    let metadata = resource.meta_mut();
    metadata.managed_fields = None;
    metadata.annotations.iter_mut().for_each(|annotations| annotations.retain(|name, _| name == RECONCILE_ANNOTATION));
}
