//! Small files that are replaced as a whole. Each holds its content twice, so that one bad spot costs nothing:
//! `header, MessagePack, u32 checksum`, and the same again.

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Disk, Error, Result,
    disk::Named,
    file_header::{self, FileHeader, Kind},
};
use crate::model::{FIRST_FEATURE_LEVEL, FeatureLevel};

pub fn save(disk: &dyn Disk, name: &str, value: &impl Serialize) -> Result<()> {
    save_marked(disk, name, value, FIRST_FEATURE_LEVEL)
}

/// A version that does not support the level `format` refuses the file.
pub fn save_marked(disk: &dyn Disk, name: &str, value: &impl Serialize, format: FeatureLevel) -> Result<()> {
    let content = rmp_serde::to_vec_named(value).expect("sealed files hold plain data");
    let header = FileHeader { format, ..FileHeader::new(Kind::Sealed, content.len() as u64) }.encode();
    let checksum = crc32fast::hash(&content).to_le_bytes();
    let file = Named::create(disk, &format!("{name}.tmp"))?;
    file.write(0, &[&header, &content, &checksum, &header, &content, &checksum])?;
    file.publish(disk, name).map(drop)
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(disk: &dyn Disk, name: &str) -> Result<Option<T>> {
    Ok(load_marked(disk, name)?.map(|(value, _)| value))
}

/// Like [`load`], with the file's format.
pub fn load_marked<T: DeserializeOwned>(disk: &dyn Disk, name: &str) -> Result<Option<(T, FeatureLevel)>> {
    let file = match Named::open(disk, name) {
        Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let bytes = file.read(0, file.size()? as usize)?;
    let (content, format) = content(name, &bytes).or_else(|first| {
        // A newer version's file must not pass for a damaged one, which a repair would discard.
        content(name, &bytes[bytes.len() / 2..])
            .map_err(|second| if matches!(second, Error::Format { .. }) { second } else { first })
    })?;
    let value = rmp_serde::from_slice(content).map_err(|error| Error::damaged(name, error.to_string()))?;
    Ok(Some((value, format)))
}

fn content<'a>(name: &str, copy: &'a [u8]) -> Result<(&'a [u8], FeatureLevel)> {
    let header = FileHeader::decode(name, Kind::Sealed, copy)?;
    let parts = copy[file_header::BYTES..].split_at_checked(header.base as usize);
    let whole = parts.filter(|(content, rest)| rest.starts_with(&crc32fast::hash(content).to_le_bytes()));
    Ok((whole.ok_or_else(|| Error::damaged(name, "it fails its checksum"))?.0, header.format))
}
