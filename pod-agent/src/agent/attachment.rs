//! What the agent knows about each pod that it steers.

use std::path::PathBuf;

use egress_common::cache::Key;
use egress_common::selection::parse_reference;
use egress_datapath::pod::{NetworkSpec, OtherGatewayTunnel};
use serde::{Deserialize, Serialize};

use crate::protocol::Sandbox;

/// A pod's sandbox with its gateway and tunnels. It is stored, so a change needs a new version in [`super::state_file`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub sandbox_id: String,
    pub netns: PathBuf,
    pub pod: Key,
    pub pod_uid: String,
    /// `None` while the pod only waits for its last tunnelled connections to end, or is about to get one.
    pub gateway: Option<Key>,
    pub spec: NetworkSpec,
    /// The name of the CNI network.
    pub network: String,
    /// The pod still has some of kube-egress-gateway's routes and rules.
    pub is_upstreams: bool,
}

impl Attachment {
    pub fn new(sandbox: &Sandbox, pod_uid: String, gateway: Option<Key>, spec: NetworkSpec) -> Self {
        let Sandbox { sandbox_id, netns, pod, network, .. } = sandbox.clone();
        Self { sandbox_id, netns, pod, pod_uid, gateway, spec, network, is_upstreams: false }
    }

    /// The gateway of each of its other tunnels, with the tunnel.
    pub fn other_gateways(&self) -> impl Iterator<Item = (Key, &OtherGatewayTunnel)> {
        self.spec
            .other_gateway_tunnels
            .values()
            .map(|other| (parse_reference(&self.pod.namespace, &other.name), other))
    }
}
