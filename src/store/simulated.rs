//! A disk in memory that can lose power, replayable from a seed.
//!
//! A power cut keeps any subset of what was not synced: single sectors of a write, changes of size, and new, renamed
//! or removed names. The disk can also run out of space, fail a sync, flip a bit and lose its page cache.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Range,
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};

use super::{Disk, File, Read, Space};

const SECTOR: usize = 128;

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

/// What a test can make go wrong.
#[derive(Default)]
pub struct Faults {
    /// The power goes after this many more changes. Every call fails from then on.
    pub power_left: Option<u32>,
    /// Writes that would take the files past this size fail, some of them halfway.
    pub capacity: Option<usize>,
    /// The next sync of a file fails, and forgets what it was to write.
    pub fail_next_sync: bool,
    /// Syncs of this folder, or of files whose name ends in this, do nothing, as though the code lacked them.
    pub omit_syncs_of: Option<&'static str>,
    /// Runs before each sync, which it can make slow.
    pub before_sync: Option<Arc<dyn Fn() + Send + Sync>>,
    /// Likewise before each write.
    pub before_write: Option<Arc<dyn Fn() + Send + Sync>>,
    /// Counts the writes to part of a sector that is not in the page cache, for which a kernel must read the disk.
    pub cold_writes: u32,
    /// Runs for each read of something that is not in the page cache.
    pub on_cold_read: Option<Arc<dyn Fn() + Send + Sync>>,
}

struct State {
    random: fastrand::Rng,
    faults: Faults,
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    name_changes: Vec<NameChange>,
}

#[derive(Default, Clone)]
struct Inode {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Write>,
    /// The sectors that are not in the page cache.
    evicted: BTreeSet<usize>,
}

#[derive(Clone)]
enum Write {
    Bytes(usize, Vec<u8>),
    Size(usize),
}

struct NameChange {
    inode: usize,
    from: Option<String>,
    to: Option<String>,
    synced: bool,
}

impl Write {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Size(size) => file.resize(*size, 0),
            Self::Bytes(at, bytes) => {
                file.resize(file.len().max(at + bytes.len()), 0);
                file[*at..at + bytes.len()].copy_from_slice(bytes);
            }
        }
    }
}

impl NameChange {
    fn apply(&self, names: &mut BTreeMap<String, usize>) {
        names.retain(|name, inode| (Some(name), *inode) != (self.from.as_ref(), self.inode));
        names.extend(self.to.clone().map(|to| (to, self.inode)));
    }
}

fn folder_of(name: &str) -> &str {
    name.split_once('/').map_or(".", |(folder, _)| folder)
}

fn sectors(bytes: Range<usize>) -> Range<usize> {
    bytes.start / SECTOR..if bytes.is_empty() { bytes.start / SECTOR } else { bytes.end.div_ceil(SECTOR) }
}

impl Inode {
    /// Returns whether any of `bytes` was missing from the page cache.
    fn cache(&mut self, bytes: Range<usize>) -> bool {
        self.evicted.extract_if(sectors(bytes), |_| true).count() > 0
    }
}

impl State {
    fn powered(&mut self, changes: u32) -> io::Result<&mut Self> {
        match &mut self.faults.power_left {
            Some(0) => return Err(io::Error::other("the power is off")),
            Some(left) => *left -= changes,
            None => {}
        }
        Ok(self)
    }

    fn inode(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn change_name(&mut self, inode: usize, from: Option<&str>, to: Option<&str>) {
        let change = NameChange { inode, from: from.map(Into::into), to: to.map(Into::into), synced: false };
        change.apply(&mut self.names);
        self.name_changes.push(change);
    }

    fn write(&mut self, inode: usize, write: Write) {
        if let Write::Bytes(at, bytes) = &write {
            let is_cold =
                |edge: &usize| !edge.is_multiple_of(SECTOR) && self.inodes[inode].evicted.contains(&(edge / SECTOR));
            self.faults.cold_writes += u32::from([*at, at + bytes.len()].iter().any(is_cold));
            self.inodes[inode].cache(*at..at + bytes.len());
        }
        write.apply(&mut self.inodes[inode].bytes);
        self.inodes[inode].unsynced.push(write);
    }

    fn used(&self) -> usize {
        self.names.values().map(|inode| self.inodes[*inode].bytes.len()).sum()
    }
}

impl SimulatedDisk {
    pub fn new(seed: u64) -> Self {
        let (faults, inodes, names, durable_names, name_changes) = Default::default();
        Self(Arc::new(Mutex::new(State {
            random: fastrand::Rng::with_seed(seed),
            faults,
            inodes,
            names,
            durable_names,
            name_changes,
        })))
    }

    pub fn faults(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.0.lock().faults);
    }

    fn begin_sync(&self) -> MutexGuard<'_, State> {
        let before = self.0.lock().faults.before_sync.clone();
        before.inspect(|before| before());
        self.0.lock()
    }

    pub fn has_power(&self) -> bool {
        self.0.lock().faults.power_left != Some(0)
    }

    /// Counts open files and mappings, and clones of the disk.
    pub fn handles(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub fn used(&self) -> usize {
        self.0.lock().used()
    }

    /// Cuts the power and restores it. Files that were open must not be used again.
    pub fn cut_power(&self) {
        let state = &mut *self.0.lock();
        // Sometimes nearly everything has reached the disk, and sometimes nearly nothing.
        let odds = [0.0, 0.5, 0.9, 1.0][state.random.usize(..4)];
        let mut survives = || state.random.f32() < odds;
        for change in state.name_changes.drain(..).filter(|change| change.synced || survives()) {
            change.apply(&mut state.durable_names);
        }
        let old = std::mem::take(&mut state.inodes);
        for inode in state.durable_names.values_mut() {
            let Inode { mut durable, unsynced, .. } = old[*inode].clone();
            for write in unsynced {
                let Write::Bytes(mut at, bytes) = write else {
                    survives().then(|| write.apply(&mut durable));
                    continue;
                };
                let (first, rest) = bytes.split_at((SECTOR - at % SECTOR).min(bytes.len()));
                for sector in std::iter::once(first).chain(rest.chunks(SECTOR)) {
                    survives().then(|| Write::Bytes(at, sector.into()).apply(&mut durable));
                    at += sector.len();
                }
            }
            *inode = state.inodes.len();
            state.inodes.push(Inode { bytes: durable.clone(), durable, ..Inode::default() });
        }
        state.names = state.durable_names.clone();
        state.faults = Faults { omit_syncs_of: state.faults.omit_syncs_of, ..Faults::default() };
    }

    pub fn drop_cache(&self) {
        self.0.lock().inodes.iter_mut().for_each(|inode| inode.evicted = sectors(0..inode.bytes.len()).collect());
    }

    /// Flips one bit of one file, and returns the file's name.
    pub fn flip_bit(&self) -> String {
        let state = &mut *self.0.lock();
        let files: Vec<_> = state.names.iter().filter(|(_, inode)| !state.inodes[**inode].bytes.is_empty()).collect();
        let (name, inode) = files[state.random.usize(..files.len())];
        let inode = &mut state.inodes[*inode];
        let at = state.random.usize(..inode.bytes.len());
        inode.bytes[at] ^= 1 << state.random.u8(..8);
        inode.durable = inode.bytes.clone();
        name.clone()
    }
}

impl Disk for SimulatedDisk {
    fn open(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut state = self.0.lock();
        if state.powered(0)?.inode(name).is_err() && create {
            let inode = state.powered(1)?.inodes.len();
            state.inodes.push(Inode::default());
            state.change_name(inode, None, Some(name));
        }
        Ok(Arc::new(Handle { disk: self.clone(), inode: state.inode(name)? }))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let in_folder = |name: &String| Some(name.strip_prefix(folder)?.strip_prefix('/')?.to_owned());
        Ok(self.0.lock().powered(0)?.names.keys().filter_map(in_folder).collect())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        let inode = state.powered(1)?.inode(name)?;
        state.change_name(inode, Some(name), None);
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.0.lock();
        let inode = state.powered(1)?.inode(from)?;
        state.change_name(inode, Some(from), Some(to));
        Ok(())
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let mut state = self.begin_sync();
        if state.powered(1)?.faults.omit_syncs_of.is_none_or(|omitted| omitted != folder) {
            for change in &mut state.name_changes {
                change.synced |=
                    change.to.as_ref().or(change.from.as_ref()).is_some_and(|name| folder_of(name) == folder);
            }
        }
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let state = self.0.lock();
        let total = state.faults.capacity.unwrap_or(1 << 40);
        Ok(Space { total: total as u64, free: total.saturating_sub(state.used()) as u64 })
    }
}

#[derive(Clone)]
struct Handle {
    disk: SimulatedDisk,
    inode: usize,
}

impl Read for Handle {
    fn read_at(&self, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let bytes = state.powered(0)?.inodes[self.inode].bytes.get(at as usize..at as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        if state.inodes[self.inode].cache(at as usize..at as usize + buffer.len()) {
            state.faults.on_cold_read.iter().for_each(|notice| notice());
        }
        Ok(())
    }

    fn is_cached(&self, bytes: Range<u64>) -> bool {
        let sectors = sectors(bytes.start as usize..bytes.end as usize);
        self.disk.0.lock().inodes[self.inode].evicted.range(sectors).next().is_none()
    }
}

impl File for Handle {
    fn write_at(&self, at: u64, parts: &[&[u8]]) -> io::Result<()> {
        let before = self.disk.0.lock().faults.before_write.clone();
        before.inspect(|before| before());
        let (mut state, mut bytes, at) = (self.disk.0.lock(), parts.concat(), at as usize);
        let room =
            state.powered(1)?.faults.capacity.map_or(usize::MAX / 2, |capacity| capacity.saturating_sub(state.used()));
        let (wanted, fitting) = (bytes.len(), (state.inodes[self.inode].bytes.len() + room).saturating_sub(at));
        bytes.truncate(fitting);
        if !bytes.is_empty() {
            state.write(self.inode, Write::Bytes(at, bytes));
        }
        if fitting < wanted { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().powered(0)?.inodes[self.inode].bytes.len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.disk.0.lock().powered(1)?.write(self.inode, Write::Size(size as usize));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.disk.begin_sync();
        let omitted = state.powered(1)?.faults.omit_syncs_of.filter(|omitted| omitted.contains('.'));
        let is_omitted = |(name, inode): (&String, &usize)| {
            *inode == self.inode && omitted.is_some_and(|omitted| name.ends_with(omitted))
        };
        let inode = &mut state.inodes[self.inode];
        if std::mem::take(&mut state.faults.fail_next_sync) {
            inode.unsynced.clear();
            return Err(io::Error::other("the disk failed"));
        }
        if !state.names.iter().any(is_omitted) {
            inode.unsynced.drain(..).for_each(|write| write.apply(&mut inode.durable));
        }
        Ok(())
    }

    fn map(&self) -> io::Result<Arc<dyn Read>> {
        Ok(Arc::new(self.clone()))
    }
}
