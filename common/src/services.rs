//! The ports of Services at addresses outside the cluster's ranges. A node turns them into a pod's,
//! so they must not enter a tunnel.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::Context;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExternalPort {
    /// The only one whose pods reach it directly. `None` for all.
    pub namespace: Option<String>,
    pub address: Ipv4Addr,
    /// The IP protocol's number.
    pub protocol: u8,
    pub port: u16,
}

impl ExternalPort {
    pub fn is_for(&self, namespace: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
    }
}

impl fmt::Display for ExternalPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {} {}",
            self.address,
            self.protocol,
            self.port,
            self.namespace.as_deref().unwrap_or("*")
        )
    }
}

impl FromStr for ExternalPort {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> anyhow::Result<Self> {
        let words = <[&str; 4]>::try_from(Vec::from_iter(line.split(' ')));
        let [address, protocol, port, namespace] = words.ok().context("a Service's port has four fields")?;
        Ok(Self {
            namespace: (namespace != "*").then(|| namespace.to_owned()),
            address: address.parse()?,
            protocol: protocol.parse()?,
            port: port.parse()?,
        })
    }
}
