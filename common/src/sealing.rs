//! Sealed boxes, in which the controller gives a gateway's private key to one node. Anyone may read one.

use base64::prelude::*;
use crypto_box::aead::OsRng;
use crypto_box::{PublicKey, SecretKey};

/// The key that opens a node's boxes. It never leaves the node.
#[derive(Clone)]
pub struct NodeKey(SecretKey);

impl NodeKey {
    pub fn generate() -> Self {
        Self(SecretKey::generate(&mut OsRng))
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        SecretKey::from_slice(bytes).ok().map(Self)
    }

    pub fn to_bytes(&self) -> [u8; 32] {
        self.0.to_bytes()
    }

    /// As base64.
    pub fn public_key(&self) -> String {
        BASE64_STANDARD.encode(self.0.public_key().as_bytes())
    }

    /// `None` if it was sealed for another key.
    pub fn open(&self, sealed: &str) -> Option<Vec<u8>> {
        self.0.unseal(&BASE64_STANDARD.decode(sealed).ok()?).ok()
    }
}

/// `None` unless `public_key` is one. It and the box are base64.
pub fn seal(secret: &[u8], public_key: &str) -> Option<String> {
    let key = PublicKey::from_slice(&BASE64_STANDARD.decode(public_key).ok()?).ok()?;
    Some(BASE64_STANDARD.encode(key.seal(&mut OsRng, secret).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_node_opens_its_box() {
        let (node, other) = (NodeKey::generate(), NodeKey::generate());
        let sealed = seal(b"key", &node.public_key()).unwrap();
        assert_eq!(NodeKey::from_bytes(&node.to_bytes()).unwrap().open(&sealed).unwrap(), b"key");
        assert_eq!((other.open(&sealed), seal(b"key", "AAAA")), (None, None));
    }
}
