//! Setting namespaces up, and looking into them.

use std::path::Path;
use std::process::Command;

use egress_datapath::Netns;
use netlink_packet_netfilter::conntrack::ConntrackMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkMessage};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

pub async fn sh(netns: &Netns, script: &str) -> String {
    let script = script.to_owned();
    let work = netns.run(move || {
        let output = Command::new("sh").args(["-ec", &script]).output()?;
        anyhow::ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    });
    work.await.unwrap()
}

/// One process for all the commands, which matters under QEMU.
pub async fn ip(netns: &Netns, commands: &str) {
    sh(netns, &format!("ip -batch - <<END\nlink set lo up\n{commands}\nEND")).await;
}

pub async fn namespace(name: &str) -> Netns {
    let netns = Netns::create(&Path::new("/run/netns").join(name)).await.unwrap();
    make_strict(&netns).await;
    netns
}

/// As strict as a distribution makes a node, and with no waiting for IPv6 addresses.
pub async fn make_strict(netns: &Netns) {
    for name in ["ipv4/ip_forward", "ipv4/conf/all/rp_filter", "ipv6/conf/all/forwarding"] {
        sysctl(netns, name, "1").await;
    }
    sysctl(netns, "ipv6/conf/default/accept_dad", "0").await;
}

pub async fn sysctl(netns: &Netns, name: &str, value: &'static str) {
    let path = Path::new("/proc/sys/net").join(name);
    netns.run(move || Ok(std::fs::write(path, value)?)).await.unwrap();
}

/// ICMP "time exceeded" messages that the namespace has sent.
pub async fn expired_packets(netns: &Netns) -> u64 {
    let snmp = netns.run(|| Ok(std::fs::read_to_string("/proc/thread-self/net/snmp")?)).await.unwrap();
    let mut lines = snmp.lines().filter(|line| line.starts_with("Icmp:")).map(str::split_whitespace);
    let (names, values) = (lines.next().unwrap(), lines.next().unwrap());
    names.zip(values).find(|(name, _)| *name == "OutTimeExcds").unwrap().1.parse().unwrap()
}

/// What `conntrack -F` does.
pub async fn forget_all_connections(netns: &Netns) {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let mut message =
        NetlinkMessage::from(NetfilterMessage::new(header, ConntrackMessage::Delete(Vec::new())));
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    netns.run(move || Ok(Socket::new(NETLINK_NETFILTER)?.send(&bytes, 0)?)).await.unwrap();
}
