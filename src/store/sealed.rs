//! Small files that are replaced as a whole. Each holds its content twice, so that one bad spot costs nothing:
//! `header, MessagePack, u32 checksum`, and the same again.

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Disk, Error, Result,
    disk::Named,
    file_header::{self, FileHeader, Kind},
};

pub fn save(disk: &dyn Disk, name: &str, value: &impl Serialize) -> Result<()> {
    let content = rmp_serde::to_vec_named(value).expect("sealed files hold plain data");
    let header = FileHeader::new(Kind::Sealed, content.len() as u64).encode();
    let checksum = crc32fast::hash(&content).to_le_bytes();
    let file = Named::create(disk, &format!("{name}.tmp"))?;
    file.write(0, &[&header, &content, &checksum, &header, &content, &checksum])?;
    file.publish(disk, name).map(drop)
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(disk: &dyn Disk, name: &str) -> Result<Option<T>> {
    let file = match Named::open(disk, name) {
        Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let bytes = file.read(0, file.size()? as usize)?;
    let content = content(name, &bytes).or_else(|first| content(name, &bytes[bytes.len() / 2..]).map_err(|_| first))?;
    rmp_serde::from_slice(content).map(Some).map_err(|error| Error::damaged(name, error.to_string()))
}

fn content<'a>(name: &str, copy: &'a [u8]) -> Result<&'a [u8]> {
    let length = FileHeader::decode(name, Kind::Sealed, copy)?.base as usize;
    let parts = copy[file_header::BYTES..].split_at_checked(length);
    let whole = parts.filter(|(content, rest)| rest.starts_with(&crc32fast::hash(content).to_le_bytes()));
    Ok(whole.ok_or_else(|| Error::damaged(name, "it fails its checksum"))?.0)
}
