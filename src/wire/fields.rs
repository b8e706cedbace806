//! A frame's named text values (`extFields`).

use std::{borrow::Cow, fmt};

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize, de};

use crate::model::Refusal;

/// Held in the binary header's encoding, `u16 + name, u32 + value`, whichever header they came in.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields(pub(super) Bytes);

/// Builds [`Fields`] from `name => value` pairs, where a value is anything with `Display`.
#[macro_export]
#[doc(hidden)]
macro_rules! fields {
    ($($name:expr => $value:expr),* $(,)?) => {
        $crate::wire::Fields::from_pairs(&[$(($name, &$value as &dyn ::std::fmt::Display)),*])
    };
}

impl Fields {
    pub fn from_pairs(pairs: &[(&str, &dyn fmt::Display)]) -> Self {
        use std::io::Write;
        let mut encoded = Vec::with_capacity(pairs.len() * 40);
        for (name, value) in pairs {
            put(&mut encoded, name, |out| write!(out, "{value}").expect("writing to memory cannot fail"));
        }
        Self(encoded.into())
    }

    /// A copy with one more pair.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut encoded = self.0.to_vec();
        put(&mut encoded, name, |out| out.put_slice(value.as_bytes()));
        Self(encoded.into())
    }

    /// Ends early where the encoding is cut short.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (length, tail) = rest.split_first_chunk()?;
            let (name, tail) = tail.split_at_checked(u16::from_be_bytes(*length).into())?;
            let (length, tail) = tail.split_first_chunk()?;
            let (value, tail) = tail.split_at_checked(u32::from_be_bytes(*length) as usize)?;
            rest = tail;
            Some((name, value))
        })
    }

    pub(super) fn is_whole(&self) -> bool {
        self.iter().map(|(name, value)| name.len() + value.len() + 6).sum::<usize>() == self.0.len()
    }

    /// A value from [`Self::iter`], without copying it.
    pub fn share(&self, value: &[u8]) -> Bytes {
        self.0.slice_ref(value)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.iter().find(|(found, _)| *found == name.as_bytes())?.1).ok()
    }

    /// A value that the request cannot do without.
    pub fn text(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).ok_or_else(|| Refusal::invalid(format!("the request lacks the field {name}")))
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T, Refusal> {
        self.text(name)?.parse().map_err(|_| Refusal::invalid(format!("the field {name} is not a number in range")))
    }
}

fn put(encoded: &mut Vec<u8>, name: &str, value: impl FnOnce(&mut Vec<u8>)) {
    encoded.put_u16(name.len() as u16);
    encoded.put_slice(name.as_bytes());
    encoded.put_u32(0);
    let start = encoded.len();
    value(encoded);
    let length = (encoded.len() - start) as u32;
    encoded[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

/// Shows names alone: values may be secrets or message content.
impl fmt::Debug for Fields {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.iter().map(|(name, _)| String::from_utf8_lossy(name))).finish()
    }
}

impl Serialize for Fields {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = String::from_utf8_lossy;
        serializer.collect_map(self.iter().map(|(name, value)| (text(name), text(value))))
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MapVisitor)
    }
}

struct MapVisitor;

impl<'de> de::Visitor<'de> for MapVisitor {
    type Value = Fields;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a flat map")
    }

    fn visit_unit<E>(self) -> Result<Fields, E> {
        Ok(Fields::default())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut encoded = Vec::with_capacity(512);
        while let Some(Name(name)) = map.next_key()? {
            if name.len() > u16::MAX.into() {
                return Err(de::Error::custom("a field's name is too long"));
            }
            map.next_value_seed(Value { encoded: &mut encoded, name: &name })?;
        }
        Ok(Fields(encoded.into()))
    }
}

/// Appends one value as text. The C++ client writes numbers unquoted.
struct Value<'a> {
    encoded: &'a mut Vec<u8>,
    name: &'a str,
}

impl<'de> de::DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl de::Visitor<'_> for Value<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a text, a number or a boolean")
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        put(self.encoded, self.name, |out| out.put_slice(value.as_bytes()));
        Ok(())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
