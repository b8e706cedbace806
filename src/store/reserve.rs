//! A file that only takes up space, to be given back if something else fills the disk.
//! Progress and retention can then still be logged, which is what frees more.

use super::{
    Result, Store,
    disk::{self, Named},
    file_header::{FileHeader, Kind},
};
use crate::model::limits::MIB;

const FILE: &str = "reserve";

impl Store {
    pub fn keep_reserve(&self) -> Result<()> {
        let mut reserved = self.reserved.lock();
        if !*reserved {
            let (file, size) =
                (Named::open_or_create(&*self.disk, FILE)?, self.log.segment_bytes().min(2 * MIB as u64));
            if file.size()? < size {
                file.write(0, &[&FileHeader::new(Kind::Aside, 0).encode(), &vec![0; size as usize]])?;
            }
            *reserved = true;
        }
        Ok(())
    }

    pub fn release_reserve(&self) -> Result<()> {
        let mut reserved = self.reserved.lock();
        *reserved = false;
        self.log.drop_spare()?;
        disk::remove(&*self.disk, FILE)
    }
}
