//! Faults that need attention, but do not stop a gateway's traffic.

use std::collections::BTreeMap;
use std::net::IpAddr;

use egress_common::api::{GatewayNode, Reason};
use egress_common::conditions::Condition;
use egress_common::key::Key;
use tokio::sync::watch;

const ADD_ON_MESSAGE: &str = "AKS's Static Egress Gateway add-on manages the same objects and CNI file. Uninstall \
    this chart, or turn the add-on off: az aks update --disable-static-egress-gateway";

/// What the other loops have found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Warnings {
    /// What is wrong with the published ranges.
    pub ranges: Option<Condition>,
    /// Why a node has no drain guard, by node.
    pub unguarded: BTreeMap<String, String>,
    /// The pods on gateway nodes, by node and address.
    pub pods: BTreeMap<(String, IpAddr), Key>,
    /// AKS's own Static Egress Gateway seems to be installed.
    pub has_add_on: bool,
}

impl Warnings {
    /// The conditions of a gateway with these nodes. Each is there only while it is false.
    pub fn conditions(&self, nodes: &[GatewayNode]) -> Vec<(&'static str, Condition)> {
        let taken = nodes.iter().find_map(|GatewayNode { machine, .. }| {
            let (node, address) = (&machine.name, &machine.private_ip);
            let pod = self.pods.get(&(node.clone(), address.parse().ok()?))?;
            let message = format!(
                "The pod {pod} on {node} was given the gateway's address {address}. Delete it, and keep pods without hostNetwork off the gateway pool, with a taint or their node affinity."
            );
            Some(Condition::no(Reason::AddressTakenByPod, message))
        });
        let unguarded = nodes.iter().find_map(|GatewayNode { machine, .. }| {
            let (node, cause) = self.unguarded.get_key_value(&machine.name)?;
            let message = format!("A drain of {node} would not wait for its connections: {cause}");
            Some(Condition::no(Reason::DrainGuardMissing, message))
        });
        let add_on = self.has_add_on.then(|| Condition::no(Reason::ManagedAddOn, ADD_ON_MESSAGE));
        [
            ("SoleController", add_on),
            ("AddressesExclusive", taken),
            ("RangesKnown", self.ranges.clone()),
            ("DrainGuarded", unguarded),
        ]
        .into_iter()
        .filter_map(|(kind, condition)| Some((kind, condition?)))
        .collect()
    }
}

/// How a loop changes what the gateways' statuses warn of.
#[derive(Clone, Default)]
pub struct Warner(watch::Sender<Warnings>);

impl Warner {
    pub fn warn(&self, change: impl FnOnce(&mut Warnings)) {
        self.0.send_if_modified(|warnings| {
            let before = warnings.clone();
            change(warnings);
            *warnings != before
        });
    }

    pub fn subscribe(&self) -> watch::Receiver<Warnings> {
        self.0.subscribe()
    }
}
