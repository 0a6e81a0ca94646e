//! All that a pod's netns is made from. The agent stores this, so a change needs a new version of its state file.

use std::net::Ipv4Addr;

use egress_model::pod::Egress;
use egress_model::wireguard::PrivateKey;
use serde::{Deserialize, Serialize};

/// What a pod's netns should hold. All its tunnels have the same address, key and MTU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub address: Ipv4Addr,
    pub key: PrivateKey,
    pub mtu: u32,
    pub egress: Egress,
}

impl NetworkSpec {
    /// A spec with a new key, which leaves all traffic on the pod's own network.
    pub fn new(address: Ipv4Addr, mtu: u32) -> Self {
        Self { address, key: PrivateKey::generate(), mtu, egress: Egress::default() }
    }
}
