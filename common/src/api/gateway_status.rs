use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "egressgateway.kubernetes.azure.com",
    version = "v1alpha1",
    kind = "GatewayStatus",
    plural = "gatewaystatuses",
    doc = "What one gateway node serves. Kept by its gateway agent, and named after the node.",
    namespaced,
    shortname = "gwstatus",
    status = "GatewayStatusStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name": "WireGuard", "type": "string", "jsonPath": ".spec.wireguardBackend"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayStatusSpec {
    /// The gateways whose link, SNAT and peers are in place, and whose load balancer probe has passed.
    #[serde(skip_serializing_if = "is_default")]
    pub ready_gateway_configurations: Vec<ReadyGateway>,

    /// The gateways that the node should serve but cannot.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_gateway_configurations: Vec<FailedGateway>,

    /// Written only by kube-egress-gateway, because it grows with the number of pods.
    #[serde(skip_serializing_if = "is_default")]
    pub ready_peer_configurations: Vec<ReadyPeer>,

    /// The WireGuard implementation on the node: kernel or userspace.
    #[serde(skip_serializing_if = "is_default")]
    pub wireguard_backend: String,

    /// The public key for which the controller seals the gateways' private keys.
    #[serde(skip_serializing_if = "is_default")]
    pub node_public_key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadyGateway {
    /// The gateway, as namespace/name.
    #[serde(skip_serializing_if = "is_default")]
    pub static_gateway_configuration: String,

    /// Its WireGuard link.
    #[serde(skip_serializing_if = "is_default")]
    pub interface_name: String,

    /// The address that its traffic is translated to.
    #[serde(skip_serializing_if = "is_default")]
    pub secondary_ip: String,

    /// The public key of its link.
    #[serde(skip_serializing_if = "is_default")]
    pub public_key: String,

    /// Its live connections. Counted only while the node drains.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub connections: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FailedGateway {
    /// The gateway, as namespace/name.
    #[serde(skip_serializing_if = "is_default")]
    pub static_gateway_configuration: String,

    /// What went wrong.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadyPeer {
    /// The PodEndpoint, as namespace/name.
    #[serde(skip_serializing_if = "is_default")]
    pub pod_endpoint: String,

    /// The WireGuard link that has the peer.
    #[serde(skip_serializing_if = "is_default")]
    pub interface_name: String,

    /// The peer's public key.
    #[serde(skip_serializing_if = "is_default")]
    pub public_key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GatewayStatusStatus {
    /// Ready: the node serves every gateway that it should.
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Vec<Condition>,

    /// The keys of the gateways whose pool has this node. Written by the controller.
    #[serde(skip_serializing_if = "is_default")]
    pub keys: Option<SealedKeys>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SealedKeys {
    /// The node's public key that they are sealed for.
    pub node_public_key: String,

    /// One for each gateway.
    pub gateways: Vec<SealedKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SealedKey {
    /// The gateway's UID.
    pub uid: String,

    /// Its WireGuard public key.
    pub public_key: String,

    /// Its private key, in a sealed box that only the node can open.
    pub sealed: String,
}
