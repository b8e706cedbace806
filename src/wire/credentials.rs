//! RocketMQ's access-key signature.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};

use super::Frame;

const SIGNATURE: &str = "Signature";

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub access_key: String,
    pub secret_key: String,
}

impl Credentials {
    /// The field that names the signer.
    pub const ACCESS_KEY: &str = "AccessKey";

    pub fn sign(&self, frame: &mut Frame) {
        frame.fields = frame.fields.with(Self::ACCESS_KEY, &self.access_key);
        let signature = BASE64_STANDARD.encode(self.mac(frame, &[]).finalize().into_bytes());
        frame.fields = frame.fields.with(SIGNATURE, &signature);
    }

    /// Whether `frame` was signed with this secret, leaving out the fields named in `unsigned`.
    pub fn signed(&self, frame: &Frame, unsigned: &[&str]) -> bool {
        let signature = frame.fields.get(SIGNATURE).and_then(|text| BASE64_STANDARD.decode(text).ok());
        signature.is_some_and(|signature| self.mac(frame, unsigned).verify_slice(&signature).is_ok())
    }

    /// Covers the fields' values in the order of their names, then the body.
    fn mac(&self, frame: &Frame, unsigned: &[&str]) -> Hmac<sha1::Sha1> {
        let covered =
            |name: &[u8]| name != SIGNATURE.as_bytes() && !unsigned.iter().any(|left| left.as_bytes() == name);
        let mut fields: Vec<_> = frame.fields.iter().filter(|(name, _)| covered(name)).collect();
        fields.sort_unstable();
        let mut mac = Hmac::new_from_slice(self.secret_key.as_bytes()).expect("HMAC takes a key of any length");
        fields.iter().for_each(|(_, value)| Mac::update(&mut mac, value));
        Mac::update(&mut mac, &frame.body);
        mac
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Credentials").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}
