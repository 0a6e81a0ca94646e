//! What kube-egress-gateway leaves on a gateway node. Its links, addresses and routes are the same as
//! ours, so only its NAT chains have to go.

use std::net::Ipv4Addr;

use super::Node;
use crate::Netns;
use crate::iptables::Removal;

impl Node {
    /// Call it only while our own NAT serves every tunnel. Says whether there was anything to remove.
    pub async fn retire_upstream(&self) -> anyhow::Result<bool> {
        let Some(namespace) = Netns::open(&self.namespace_path)? else { return Ok(false) };
        let inside = Removal::find(&namespace, "nat", names_its_chain).await?;
        // The host's table can be large, so it is read only when there is reason to.
        if inside.is_empty() {
            return Ok(false);
        }
        Removal::find(&self.host, "nat", names_its_chain).await?.apply(&self.host).await?;
        inside.apply(&namespace).await.map(|()| true)
    }
}

fn names_its_chain(text: &str) -> bool {
    let mut names = text.split(' ').filter_map(|word| word.strip_prefix("EGRESS-"));
    names.any(|name| name.starts_with("GATEWAY-") || name.replace('-', ".").parse::<Ipv4Addr>().is_ok())
}
