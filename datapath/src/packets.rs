//! The two packets that we make ourselves.

use std::net::{Ipv4Addr, SocketAddrV4};

const ICMP: u8 = 1;
const TCP: u8 = 6;
const HEADER_LENGTH: u8 = 20;

pub fn echo_request(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    ipv4(from, to, ICMP, echo())
}

/// With no IP header.
pub fn echo() -> [u8; 8] {
    let mut echo = [8, 0, 0, 0, 0, 1, 0, 1];
    let sum = checksum(&echo);
    echo[2..4].copy_from_slice(&sum);
    echo
}

pub fn is_echo_reply(packet: &[u8]) -> bool {
    matches!(packet, [0x45, _, _, _, _, _, _, _, _, ICMP, _, _, _, _, _, _, _, _, _, _, 0, ..])
}

pub fn syn(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    let mut tcp = [0; HEADER_LENGTH as usize];
    tcp[..2].copy_from_slice(&from.port().to_be_bytes());
    tcp[2..4].copy_from_slice(&to.port().to_be_bytes());
    tcp[12..14].copy_from_slice(&[(HEADER_LENGTH / 4) << 4, 0x02]);
    let covered = [&from.ip().octets()[..], &to.ip().octets(), &[0, TCP, 0, HEADER_LENGTH], &tcp].concat();
    tcp[16..18].copy_from_slice(&checksum(&covered));
    ipv4(*from.ip(), *to.ip(), TCP, tcp)
}

fn ipv4<const LENGTH: usize>(from: Ipv4Addr, to: Ipv4Addr, protocol: u8, payload: [u8; LENGTH]) -> Vec<u8> {
    let start = [0x45, 0, 0, HEADER_LENGTH + LENGTH as u8, 0, 0, 0, 0, 64, protocol, 0, 0];
    let mut packet = [&start[..], &from.octets(), &to.octets()].concat();
    let sum = checksum(&packet);
    packet[10..12].copy_from_slice(&sum);
    packet.extend(payload);
    packet
}

/// For an even number of bytes.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let add = |sum: u16, word: &[u8; 2]| {
        let (sum, carried) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carried)
    };
    (!bytes.as_chunks().0.iter().fold(0, add)).to_be_bytes()
}
