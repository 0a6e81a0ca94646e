//! Reading a pod's steering back from the kernel, for an agent that has lost its own record.

use std::net::{Ipv4Addr, SocketAddr};

use super::{Gateway, Lane, OtherLane, Sandbox, Steering, plan};
use crate::PublicKey;
use crate::state::Device;

impl Sandbox {
    /// The key and the lanes of a pod that has a tunnel of ours, with no ranges. `name_of` names the gateway
    /// that has a key. A lane to one that has no name is left out, unless it is the current one.
    pub async fn recover(
        &self,
        address: Ipv4Addr,
        name_of: impl Fn(PublicKey) -> Option<String>,
    ) -> anyhow::Result<Option<Steering>> {
        let observed = self.observe().await?;
        let lanes =
            || Lane::ALL.into_iter().filter_map(|lane| Some((lane, observed.devices.get(&lane.link())?)));
        let Some((keyed, _)) = lanes().find(|(_, device)| device.public_key.is_some()) else {
            return Ok(None);
        };
        let key = self.pod.control(&keyed.tunnel(&self.tunnel)).await?.private_key().await?;
        let Some((key, link)) = key.zip(observed.links.get(&keyed.link())) else { return Ok(None) };

        let routed = plan::our_routes(&observed).find_map(|route| route.link);
        let current = lanes().find(|(lane, _)| Some(lane.link()) == routed);
        let mut steering = Steering {
            key,
            lane: current.map(|(lane, _)| lane).unwrap_or_default(),
            gateway: current.and_then(|(_, device)| gateway_of(device)),
            ..Steering::new(address, link.mtu)
        };
        for (lane, device) in lanes().filter(|(lane, _)| Some(lane.link()) != routed) {
            match gateway_of(device) {
                None => steering.spare_lane = Some(lane),
                Some(gateway) if steering.gateway.is_some_and(|own| own.public_key == gateway.public_key) => {
                    steering.old_lanes.insert(lane, gateway.endpoint);
                }
                Some(gateway) => {
                    let other = name_of(gateway.public_key).map(|name| (lane, OtherLane { name, gateway }));
                    steering.other_lanes.extend(other);
                }
            }
        }
        Ok(Some(steering))
    }
}

pub(super) fn gateway_of(device: &Device) -> Option<Gateway> {
    let (public_key, peer) = device.peers.first_key_value()?;
    match peer.endpoint? {
        SocketAddr::V4(endpoint) => Some(Gateway { public_key: *public_key, endpoint }),
        SocketAddr::V6(_) => None,
    }
}
