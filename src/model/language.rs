use serde::{Deserialize, Serialize};

/// A stock client's library, as far as it changes what we must assume of it. The numbers are Remoting's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Language {
    Java = 0,
    Cpp = 1,
    Go = 9,
    #[default]
    #[serde(other)]
    Other = 7,
}
