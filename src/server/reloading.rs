//! Files that are read again when they change, as a mounted Secret does.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context as _;
use parking_lot::{Mutex, RwLock};

use super::{access::Access, tls::Tls};

const INTERVAL: Duration = Duration::from_secs(1);

type Parse<T> = fn(&[Vec<u8>]) -> anyhow::Result<T>;

pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    /// What the files held when they were last read, whether or not that was usable. `None` if they could not be read.
    seen: Mutex<Option<Vec<Vec<u8>>>>,
    current: RwLock<Arc<T>>,
}

fn read(paths: &[PathBuf]) -> anyhow::Result<Vec<Vec<u8>>> {
    paths.iter().map(|path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))).collect()
}

impl<T> Reloading<T> {
    pub fn load(paths: Vec<PathBuf>, parse: Parse<T>) -> anyhow::Result<Self> {
        let seen = read(&paths)?;
        let current = parse(&seen).with_context(|| format!("cannot use {paths:?}"))?;
        Ok(Self { paths, parse, seen: Mutex::new(Some(seen)), current: RwLock::new(current.into()) })
    }

    pub fn current(&self) -> Arc<T> {
        self.current.read().clone()
    }

    /// A change that cannot be used leaves the last good content in force.
    pub fn refresh(&self) {
        let (contents, mut seen) = (read(&self.paths), self.seen.lock());
        if contents.as_ref().ok() == seen.as_ref() {
            return;
        }
        *seen = contents.as_ref().ok().cloned();
        match contents.and_then(|contents| (self.parse)(&contents)) {
            Ok(fresh) => {
                *self.current.write() = fresh.into();
                tracing::info!(paths = ?self.paths, "reloaded");
            }
            Err(error) => tracing::error!(paths = ?self.paths, "keeping the earlier content: {error:#}"),
        }
    }
}

pub async fn keep_fresh(access: Access, tls: Tls) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        access.refresh();
        tls.refresh();
    }
}
