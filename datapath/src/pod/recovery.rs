//! Reading a pod's spec back from the kernel, for an agent that has lost its own record.

use std::net::{Ipv4Addr, SocketAddr};

use super::{NetworkSpec, OtherGatewayTunnel, Peer, PodNetns, TunnelId, plan};
use crate::PublicKey;
use crate::state::Device;

impl PodNetns {
    /// The key and the tunnels of a pod that has a tunnel of ours, with no ranges. `name_of` names the gateway
    /// that has a key. A tunnel to one that has no name is left out, unless it is the current one.
    pub async fn recover(
        &self,
        address: Ipv4Addr,
        name_of: impl Fn(PublicKey) -> Option<String>,
    ) -> anyhow::Result<Option<NetworkSpec>> {
        let observed = self.observe().await?;
        let tunnels = || {
            TunnelId::ALL
                .into_iter()
                .filter_map(|tunnel| Some((tunnel, observed.devices.get(&tunnel.link())?)))
        };
        let Some((keyed, _)) = tunnels().find(|(_, device)| device.public_key.is_some()) else {
            return Ok(None);
        };
        let key = self.pod.control(&keyed.name(&self.first_name)).await?.private_key().await?;
        let Some((key, link)) = key.zip(observed.links.get(&keyed.link())) else { return Ok(None) };

        let routed = plan::our_routes(&observed).find_map(|route| route.link);
        let current = tunnels().find(|(tunnel, _)| Some(tunnel.link()) == routed);
        let mut spec = NetworkSpec {
            key,
            tunnel: current.map(|(tunnel, _)| tunnel).unwrap_or_default(),
            gateway: current.and_then(|(_, device)| gateway_of(device)),
            ..NetworkSpec::new(address, link.mtu)
        };
        for (tunnel, device) in tunnels().filter(|(tunnel, _)| Some(tunnel.link()) != routed) {
            match gateway_of(device) {
                None => spec.standby_tunnel = Some(tunnel),
                Some(gateway) if spec.gateway.is_some_and(|own| own.public_key == gateway.public_key) => {
                    spec.draining_tunnels.insert(tunnel, gateway.endpoint);
                }
                Some(gateway) => {
                    let other = name_of(gateway.public_key)
                        .map(|name| (tunnel, OtherGatewayTunnel { name, gateway }));
                    spec.other_gateway_tunnels.extend(other);
                }
            }
        }
        Ok(Some(spec))
    }
}

pub(super) fn gateway_of(device: &Device) -> Option<Peer> {
    let (public_key, peer) = device.peers.first_key_value()?;
    match peer.endpoint? {
        SocketAddr::V4(endpoint) => Some(Peer { public_key: *public_key, endpoint }),
        SocketAddr::V6(_) => None,
    }
}
