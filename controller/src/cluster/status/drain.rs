//! Takes a gateway's traffic off cordoned nodes. The previous status is its only memory.

use std::time::Duration;

use egress_common::api::{Drain, GatewayNode, Reason};
use egress_common::key::Key;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::nodes::{Nodes, is_changing_key};
use crate::provision::NOTICE;

const DRAINING_MESSAGE: &str = "The node is cordoned. New connections go to other nodes.";
const DRAINED_MESSAGE: &str = "The node is cordoned, and carries no traffic until it is uncordoned.";
const LAST_NODE_MESSAGE: &str = "The node is cordoned, but no other is ready to take its traffic. Add a node to \
    the pool. A drain waits until its guard pod's grace period ends, and kubectl drain --grace-period=1 does not wait.";

#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Timestamp,
    pub drain_deadline: Duration,
}

impl Clock {
    /// A stored time has lost its fraction of a second, so this errs on the late side.
    fn has_passed(self, wait: Duration, since: &Time) -> bool {
        u64::try_from(self.now.as_second() - since.0.as_second()).is_ok_and(|passed| passed > wait.as_secs())
    }
}

pub fn is_draining(node: &GatewayNode) -> bool {
    node.drain.is_some() && node.reason != Reason::Drained
}

/// `nodes` come as they would be if none were cordoned. One that the gateway is leaving anyway stays as it is.
pub fn apply(
    gateway: &Key,
    (public_key, port): (&str, Option<u16>),
    nodes: &mut [GatewayNode],
    old: &[GatewayNode],
    states: &Nodes,
    clock: Clock,
) {
    let is_cordoned = |node: &GatewayNode| states.get(&node.machine.name).is_some_and(|state| state.cordoned);
    let has_successor = nodes.iter().any(|node| node.ready && node.drain.is_none() && !is_cordoned(node));
    // Such a node still carries the pods that have moved to it.
    let has_heir = nodes.iter().any(|node| {
        matches!(node.reason, Reason::AgentNotRunning | Reason::Provisioning) && !is_cordoned(node)
    });
    let changing_key = is_changing_key(gateway, public_key, nodes, states);

    for node in nodes.iter_mut().filter(|node| is_cordoned(node) && node.drain.is_none()) {
        let before = old.iter().find(|old| old.machine.name == node.machine.name);
        let begun = before.and_then(|before| before.drain.as_ref());
        let may_carry = node.ready
            || matches!(node.reason, Reason::AgentNotRunning | Reason::Provisioning | Reason::SetupFailed);
        let started_at = match begun {
            // A new key or a restart makes other nodes unready for a moment, which must not undo a drain.
            Some(drain) if has_successor || has_heir || changing_key => drain.started_at.clone(),
            None if has_successor && may_carry => Time(clock.now),
            _ => {
                if node.ready && !has_successor {
                    explain(node, Reason::LastNode, LAST_NODE_MESSAGE);
                }
                continue;
            }
        };
        let served =
            states.get(&node.machine.name).and_then(|state| state.served(gateway, node.port.or(port)));
        let connections = served.and_then(|served| served.connections);
        let is_due = (connections == Some(0) && clock.has_passed(NOTICE, &started_at))
            || clock.has_passed(clock.drain_deadline, &started_at);
        let is_over = before.is_some_and(|before| before.reason == Reason::Drained)
            || (is_due && has_successor && !changing_key);

        node.drain = Some(Drain { started_at, connections: connections.filter(|_| !is_over) });
        if is_over {
            node.ready = false;
            explain(node, Reason::Drained, DRAINED_MESSAGE);
        } else if node.ready {
            explain(node, Reason::Draining, DRAINING_MESSAGE);
        }
    }
}

fn explain(node: &mut GatewayNode, reason: Reason, message: &str) {
    (node.reason, node.message) = (reason, message.to_owned());
}

#[cfg(test)]
mod tests;
