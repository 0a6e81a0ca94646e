//! WireGuard's keys, endpoints and message sizes.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::str::FromStr;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::{Deserialize, Serialize};
use x25519_dalek::StaticSecret;

pub const INITIATION_BYTES: u64 = 148;
pub const RESPONSE_BYTES: u64 = 92;
pub const KEEPALIVE_BYTES: u64 = 32;
/// Data is padded to a multiple of this, but not beyond the MTU.
pub const DATA_ALIGNMENT: u64 = 16;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The outer address of a tunnel's far end: where its encrypted packets go. It is never an address inside a
/// tunnel, and need not be of the same family.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint(pub SocketAddr);

impl Endpoint {
    pub fn new(address: impl Into<IpAddr>, port: u16) -> Self {
        Self(SocketAddr::new(address.into(), port))
    }

    pub fn ip(self) -> IpAddr {
        self.0.ip()
    }

    pub fn port(self) -> u16 {
        self.0.port()
    }
}

impl From<SocketAddrV4> for Endpoint {
    fn from(address: SocketAddrV4) -> Self {
        Self(address.into())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The far end of one of a pod's tunnels: a gateway's key, at one of its nodes or at its load balancer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub public_key: PublicKey,
    pub endpoint: Endpoint,
}

/// A private key. It has no `Display`, and its `Debug` shows nothing, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PrivateKey([u8; 32]);

impl PrivateKey {
    /// Clamped, as `wg genkey` makes them and as the kernel gives them back.
    pub fn generate() -> Self {
        let mut bytes = StaticSecret::random().to_bytes();
        bytes[0] &= 0xf8;
        bytes[31] = bytes[31] & 0x7f | 0x40;
        Self(bytes)
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn to_bytes(&self) -> [u8; 32] {
        self.0
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(x25519_dalek::PublicKey::from(&StaticSecret::from(self.0)).to_bytes())
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

impl FromStr for PrivateKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        decode(text).map(Self)
    }
}

impl TryFrom<String> for PrivateKey {
    type Error = InvalidKey;

    fn try_from(text: String) -> Result<Self, InvalidKey> {
        text.parse()
    }
}

impl From<PrivateKey> for String {
    fn from(key: PrivateKey) -> Self {
        BASE64.encode(key.0)
    }
}

/// A public key. As text it is base64.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64.encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        decode(text).map(Self)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = InvalidKey;

    fn try_from(text: String) -> Result<Self, InvalidKey> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

/// The error for text that is no key. It never quotes the text, which may be most of one.
#[derive(Debug, thiserror::Error)]
#[error("a WireGuard key is 32 bytes in base64")]
pub struct InvalidKey;

fn decode(text: &str) -> Result<[u8; 32], InvalidKey> {
    BASE64.decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok()).ok_or(InvalidKey)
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
            prop_assert_eq!(text.parse::<PrivateKey>().unwrap(), PrivateKey(bytes));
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

    /// The first pair of RFC 7748, section 6.1.
    #[test]
    fn the_public_key_is_x25519s() {
        let key: PrivateKey = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=".parse().unwrap();
        assert_eq!(key.public_key().to_string(), "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=");
    }
}
