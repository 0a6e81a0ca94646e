//! A destination, as people write it.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::Context;
use egress_common::policy::protocol_number;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub host: String,
    /// As NetworkPolicy spells it.
    protocol: String,
    port: Option<u16>,
}

pub struct Resolved {
    /// At least one.
    pub addresses: Vec<IpAddr>,
    /// It was a name, which the pod's DNS may answer differently.
    pub looked_up: bool,
    pub protocol: String,
    pub port: Option<u16>,
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = match text.trim().split_once("://") {
            Some((scheme, rest)) => {
                (scheme.to_uppercase(), rest.split(['/', '?', '#']).next().unwrap_or(rest))
            }
            None => ("TCP".to_owned(), text.trim()),
        };
        let (protocol, usual_port) = match scheme.as_str() {
            "HTTP" => ("TCP", Some(80)),
            "HTTPS" => ("TCP", Some(443)),
            other if protocol_number(other).is_some() => (other, None),
            _ => return Err("the scheme must be http, https, tcp, udp or sctp".to_owned()),
        };
        let is_address = |host: &str| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let (host, port) = match rest.rsplit_once(':').filter(|_| !is_address(rest) || rest.contains("]:")) {
            Some((host, port)) => {
                let port = port.parse::<u16>().ok().filter(|port| *port != 0);
                (host, Some(port.ok_or("the port must be a number from 1 to 65535")?))
            }
            None => (rest, usual_port),
        };
        // A resolver would take 10.1 or 010.0.0.1 for some other address.
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
            && host.contains(|c: char| c.is_ascii_alphabetic());
        if !is_name && !is_address(host) {
            return Err(format!("{host:?} is neither one IP address nor a host name"));
        }
        Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), protocol: protocol.to_owned(), port })
    }
}

impl Destination {
    pub async fn resolve(&self) -> anyhow::Result<Resolved> {
        let found = tokio::net::lookup_host((self.host.as_str(), 0)).await;
        let found =
            found.with_context(|| format!("cannot look up {}: give its address instead", self.host))?;
        let mut addresses: Vec<_> = found.map(|socket| socket.ip().to_canonical()).collect();
        // IPv6 that is meant for a gateway is rejected at once, so clients fall back.
        if addresses.iter().any(IpAddr::is_ipv4) {
            addresses.retain(IpAddr::is_ipv4);
        }
        addresses.sort();
        addresses.dedup();
        anyhow::ensure!(!addresses.is_empty(), "{} has no address", self.host);
        let looked_up = self.host.parse::<IpAddr>().is_err();
        Ok(Resolved { addresses, looked_up, protocol: self.protocol.clone(), port: self.port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_write() {
        for (text, host, protocol, port) in [
            (" 192.0.2.1 ", "192.0.2.1", "TCP", None),
            ("192.0.2.1:22", "192.0.2.1", "TCP", Some(22)),
            ("udp://192.0.2.1:53", "192.0.2.1", "UDP", Some(53)),
            ("HTTPS://partner.example/a:b?c", "partner.example", "TCP", Some(443)),
            ("2001:db8::1", "2001:db8::1", "TCP", None),
            ("http://[2001:db8::1]", "2001:db8::1", "TCP", Some(80)),
            ("[2001:db8::1]:22", "2001:db8::1", "TCP", Some(22)),
        ] {
            let expected = Destination { host: host.to_owned(), protocol: protocol.to_owned(), port };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn refuses_the_rest_with_the_cause() {
        for (text, cause) in [
            ("", "neither"),
            ("192.0.2.0/24", "neither"),
            ("10.1", "neither"),
            ("host:0", "port"),
            ("host:https", "port"),
            ("ftp://host", "scheme"),
        ] {
            assert!(text.parse::<Destination>().unwrap_err().contains(cause), "{text}");
        }
    }
}
