//! Whether each node serves a gateway, before any drain is considered.

use std::collections::BTreeMap;

use egress_common::api::{Drain, GatewayNode, GatewayStatusSpec, Machine, ReadyGateway, Reason, Tunnel};
use egress_common::conditions::Condition;
use egress_common::key::Key;
use egress_common::names::TRUSTED_NODE_LABEL;

use crate::cluster::nodes::is_machine;

/// The gateway nodes, by name.
pub type Nodes = BTreeMap<String, NodeView>;

/// What Kubernetes shows of a gateway node and its agent.
#[derive(Default)]
pub struct NodeView {
    pub ready: bool,
    pub cordoned: bool,
    pub ebpf_host_routing: bool,
    pub is_trusted: bool,
    pub agent_running: bool,
    pub report: GatewayStatusSpec,
}

impl NodeView {
    /// What the node's agent says of a gateway's tunnels, unless nothing keeps that up to date.
    fn tunnels(&self, gateway: &Key) -> impl Iterator<Item = &ReadyGateway> + use<'_> {
        let name = gateway.to_string();
        let all =
            self.report.ready_gateway_configurations.iter().filter(|_| self.ready && self.agent_running);
        all.filter(move |ready| ready.static_gateway_configuration == name)
    }

    /// The same of the tunnel on this port.
    pub fn served(&self, gateway: &Key, port: Option<u16>) -> Option<&ReadyGateway> {
        let link = format!("wg-{}", port?);
        self.tunnels(gateway).find(|ready| ready.interface_name == link)
    }
}

/// Nodes that report another key are not ready, yet they still have their connections.
pub fn is_changing_key(gateway: &Key, public_key: &str, nodes: &[GatewayNode], states: &Nodes) -> bool {
    let states = nodes.iter().filter_map(|node| states.get(&node.machine.name));
    states.flat_map(|state| state.tunnels(gateway)).any(|served| served.public_key != public_key)
}

/// The machines of a tunnel's pool, with its own drains but not those of cordoned nodes.
pub fn nodes_of(gateway: &Key, tunnel: &Tunnel, public_key: &str, nodes: &Nodes) -> Vec<GatewayNode> {
    let describe = |machine: &Machine| {
        let state = nodes.get(&machine.name);
        let drain = tunnel.drains.iter().find(|drain| drain.primary_ip == machine.primary_ip);
        let condition = match (node_condition(gateway, tunnel, public_key, machine, state), drain) {
            (_, Some(drain)) if drain.done => {
                Condition::no(Reason::Drained, "The gateway has left this node.")
            }
            (condition, Some(_)) if condition.holds => Condition::yes(
                Reason::Draining,
                "The gateway is leaving this node. New connections go to others.",
            ),
            (condition, _) => condition,
        };
        let connections = state.and_then(|state| state.served(gateway, tunnel.port)?.connections);
        GatewayNode {
            machine: machine.clone(),
            port: None,
            ready: condition.holds,
            reason: condition.reason,
            message: condition.message,
            wireguard_backend: state.map(|state| state.report.wireguard_backend.clone()).unwrap_or_default(),
            drain: drain.map(|drain| Drain { started_at: drain.started_at.clone(), connections }),
        }
    };
    tunnel.machines.iter().map(describe).collect()
}

fn node_condition(
    gateway: &Key,
    tunnel: &Tunnel,
    public_key: &str,
    machine: &Machine,
    state: Option<&NodeView>,
) -> Condition {
    let name = gateway.to_string();
    if !matches!(machine.power_state.as_str(), "running" | "") {
        return Condition::no(Reason::NotRunning, format!("The VM is {}.", machine.power_state));
    }
    if !tunnel.profiles.iter().any(|profile| profile.secondary_ip == machine.private_ip) {
        return Condition::no(
            Reason::NoAddress,
            "The VM lacks the gateway's address. See the conditions AddressesReady and MachinesReady.",
        );
    }
    let Some(state) = state else {
        return Condition::no(
            Reason::NodeNotFound,
            "The VM has not joined the cluster, or its node lacks the label kubeegressgateway.azure.com/mode=true.",
        );
    };
    if !is_machine(machine, &machine.name, state.is_trusted) {
        let message = format!(
            "The node gets no key, because Azure calls its machine {}. If it is that machine, give it the label {TRUSTED_NODE_LABEL}=true.",
            machine.computer_name
        );
        return Condition::no(Reason::NodeNotTrusted, message);
    }
    if !state.ready {
        return Condition::no(
            Reason::NodeNotReady,
            "The node is not ready. Check it with kubectl describe node.",
        );
    }
    if state.ebpf_host_routing {
        return Condition::no(
            Reason::EbpfHostRouting,
            "AKS's eBPF host routing bypasses the node's rules. Turn it off: az aks update --enable-acns --acns-datapath-acceleration-mode None",
        );
    }
    if !state.agent_running {
        return Condition::no(Reason::AgentNotRunning, "The node has no ready gateway agent. Check its pod.");
    }
    let served = state.served(gateway, tunnel.port);
    let mut failures = state.report.failed_gateway_configurations.iter().filter(|_| served.is_none());
    if let Some(failed) = failures.find(|failed| failed.static_gateway_configuration == name) {
        return Condition::no(Reason::SetupFailed, &failed.message);
    }
    let is_current = served
        .is_some_and(|ready| ready.secondary_ip == machine.private_ip && ready.public_key == public_key);
    match is_current {
        true => Condition::yes(Reason::Serving, ""),
        false => Condition::no(
            Reason::Provisioning,
            "Waiting for the gateway agent, and for the load balancer's first probe. If this lasts, check that probes reach the node.",
        ),
    }
}
