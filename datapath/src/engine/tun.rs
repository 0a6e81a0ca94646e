//! A TUN link that keeps working in another namespace. gotatun's own looks its link up by name.

use std::io;
use std::sync::Arc;

use anyhow::Context;
use gotatun::packet::{Ip, Packet, PacketBufPool};
use gotatun::tun::{IpRecv, IpSend, MtuWatcher, tun};
use nix::errno::Errno;

/// Only bounds padding. The link's real MTU is the agent's to set.
const LARGEST_MTU: u16 = 1420;

#[derive(Clone)]
pub struct Tun(Arc<tun::AsyncDevice>);

impl Tun {
    pub fn create(name: &str) -> anyhow::Result<Self> {
        let mut configuration = tun::Configuration::default();
        configuration.tun_name(name);
        let device = tun::create_as_async(&configuration)
            .with_context(|| format!("cannot create the TUN link {name}"))?;
        Ok(Self(Arc::new(device)))
    }

    /// An empty write is invalid on a live link, but fails differently on a deleted one.
    pub fn is_deleted(&self) -> bool {
        let blocking: &tun::Device = &self.0;
        blocking.send(&[]).is_err_and(|error| is(&error, Errno::EBADFD))
    }
}

fn is(error: &io::Error, errno: Errno) -> bool {
    error.raw_os_error() == Some(errno as i32)
}

impl IpSend for Tun {
    async fn send(&mut self, packet: Packet<Ip>) -> io::Result<()> {
        match self.0.send(&packet.into_bytes()).await {
            // The link is deleted or down. That is only loss, and gotatun would log each packet.
            Err(error) if is(&error, Errno::EBADFD) || is(&error, Errno::EIO) => Ok(()),
            sent => sent.map(drop),
        }
    }
}

impl IpRecv for Tun {
    async fn recv<'a>(
        &'a mut self,
        pool: &mut PacketBufPool,
    ) -> io::Result<impl Iterator<Item = Packet<Ip>> + Send + 'a> {
        let mut packet = pool.get();
        let length = match self.0.recv(&mut packet).await {
            // This is how every device ends, and gotatun would log errors. The engine soon stops it.
            Err(error) if is(&error, Errno::EBADFD) => std::future::pending().await,
            received => received?,
        };
        packet.truncate(length);
        Ok(packet.try_into_ip().ok().into_iter())
    }

    fn mtu(&self) -> MtuWatcher {
        MtuWatcher::new(LARGEST_MTU)
    }
}
