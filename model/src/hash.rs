//! Hashes whose results outlive the process, so they must never change.

use std::net::IpAddr;

pub fn fnv1a(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// FNV alone would put nodes with neighbouring addresses in nearly one order for every pod.
pub fn rendezvous(pod: &[u8; 32], node: IpAddr) -> u64 {
    let stir = |hash: u64, factor: u64| (hash ^ (hash >> 33)).wrapping_mul(factor);
    let pod = pod.iter().copied();
    let hash = match node {
        IpAddr::V4(node) => fnv1a(pod.chain(node.octets())),
        IpAddr::V6(node) => fnv1a(pod.chain(node.octets())),
    };
    [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53, 1].into_iter().fold(hash, stir)
}
