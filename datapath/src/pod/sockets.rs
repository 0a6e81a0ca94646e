//! The connections that a pod had open before it had a table of ours. The kernel may not have been
//! tracking them, so they are found by their sockets.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use crate::conntrack;

/// The files of `/proc/net`, and whether each is TCP's.
const TABLES: [(&str, bool); 4] = [("tcp", true), ("tcp6", true), ("udp", false), ("udp6", false)];
const TIME_WAIT: &str = "06";

/// Blocks, and acts on the thread's namespace. `mark_for` is given the local and the remote end.
pub fn mark_all(mark_for: impl Fn(SocketAddr, SocketAddr) -> u32) -> anyhow::Result<()> {
    let table = conntrack::Table::open()?;
    for (name, is_tcp) in TABLES {
        let text = match std::fs::read_to_string(format!("/proc/thread-self/net/{name}")) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            text => text?,
        };
        for (local, remote) in text.lines().filter_map(read_connection) {
            table.pick_up(is_tcp, local, remote, mark_for(local, remote))?;
        }
    }
    Ok(())
}

fn read_connection(line: &str) -> Option<(SocketAddr, SocketAddr)> {
    let mut columns = line.split_whitespace().skip(1);
    let (local, remote) = (read_end(columns.next()?)?, read_end(columns.next()?)?);
    let leaves_the_pod = remote.port() != 0 && !remote.ip().is_loopback() && remote.ip() != local.ip();
    (leaves_the_pod && local.is_ipv4() == remote.is_ipv4() && columns.next()? != TIME_WAIT)
        .then_some((local, remote))
}

/// An address is printed as 32-bit words, each in the machine's own byte order.
fn read_end(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word =
        |digits: &[u8]| Some(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes());
    let bytes = address.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip =
        (<[u8; 4]>::try_from(&*bytes).map(IpAddr::from)).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn an_end_is_read_back_and_nonsense_is_skipped(ip: IpAddr, port: u16, nonsense in "\\PC{0,40}") {
            let bytes = match ip {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            let words = bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
            let text = format!("{}:{port:04X}", words.collect::<String>());
            prop_assert_eq!(read_end(&text), Some(SocketAddr::new(ip.to_canonical(), port)));
            prop_assert_eq!(read_connection(&nonsense), None);
        }
    }
}
