//! WireGuard keys, as base64 text at the edges.

use std::fmt;
use std::str::FromStr;

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use wireguard_control::Key;

/// Has no `Display`, and its `Debug` shows nothing, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PrivateKey(pub(crate) Key);

impl PrivateKey {
    pub fn generate() -> Self {
        Self(Key::generate_private())
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.get_public().0)
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

impl FromStr for PrivateKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        parse(text).map(Self)
    }
}

impl TryFrom<String> for PrivateKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        text.parse()
    }
}

impl From<PrivateKey> for String {
    fn from(key: PrivateKey) -> Self {
        key.0.to_base64()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub(crate) [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Key(self.0).to_base64())
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        parse(text).map(|key| Self(key.0))
    }
}

impl TryFrom<String> for PublicKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

fn parse(text: &str) -> anyhow::Result<Key> {
    Key::from_base64(text.trim()).map_err(|_| anyhow!("a WireGuard key is 32 bytes in base64"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn a_key_is_read_back_whatever_pads_it(bytes: [u8; 32], before in "[ \t\r\n]*", after in "[ \t\r\n]*") {
            let text = format!("{before}{}{after}", PublicKey(bytes));
            prop_assert_eq!(text.parse::<PublicKey>().unwrap(), PublicKey(bytes));
            prop_assert_eq!(text.parse::<PrivateKey>().unwrap(), PrivateKey(Key(bytes)));
        }

        #[test]
        fn nothing_but_a_key_is_read_as_one(text in "(?s).*|[A-Za-z0-9+/]{40,46}={0,2}") {
            if let Ok(key) = text.parse::<PublicKey>() {
                // The final `=` may be left out.
                let canonical = key.to_string();
                prop_assert!([canonical.as_str(), canonical.trim_end_matches('=')].contains(&text.trim()));
            }
        }
    }

    #[test]
    fn a_private_key_never_shows_itself() {
        let key = PrivateKey::generate();
        let text = String::from(key.clone());
        assert!(!format!("{key:?}").contains(&text));
        let error = format!("{text}AAAA").parse::<PrivateKey>().unwrap_err();
        assert!(!format!("{error:?}").contains(&text));
        assert_eq!(text.parse::<PrivateKey>().unwrap(), key);
    }
}
