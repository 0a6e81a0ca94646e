//! The stages of setting a gateway up in Azure. Each has a condition.

use serde::{Deserialize, Serialize};

/// In the order in which a user should look at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    AzureSynced,
    Accepted,
    LoadBalancer,
    Addresses,
    Machines,
    UpToDate,
    /// Only for a gateway that is to go back to kube-egress-gateway, and so not in [`Self::ALL`].
    HandedBack,
}

impl Stage {
    pub const ALL: [Self; 6] = [
        Self::AzureSynced,
        Self::Accepted,
        Self::LoadBalancer,
        Self::Addresses,
        Self::Machines,
        Self::UpToDate,
    ];

    pub fn condition_type(self) -> &'static str {
        match self {
            Self::AzureSynced => "AzureSynced",
            Self::Accepted => "Accepted",
            Self::LoadBalancer => "LoadBalancerReady",
            Self::Addresses => "AddressesReady",
            Self::Machines => "MachinesReady",
            Self::UpToDate => "UpToDate",
            Self::HandedBack => "HandedBack",
        }
    }
}
