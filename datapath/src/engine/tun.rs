//! A TUN link that keeps working in another namespace. gotatun's own looks its link up by name.
//!
//! The kernel hands over up to 64 KiB of a flow as one packet, and gets it back so. Routing and
//! rules then cost once for all its segments, as with kernel WireGuard.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::Context;
use gotatun::packet::{Ip, Packet, PacketBufPool};
use gotatun::tun::{IpRecv, IpSend, MtuWatcher};
use nix::errno::Errno;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tun_rs::{AsyncDevice, DeviceBuilder, ExpandBuffer, GROTable, VIRTIO_NET_HDR_LEN};

/// Only bounds padding. The link's real MTU is the agent's to set.
const LARGEST_MTU: u16 = 1420;
const LARGEST_PACKET: usize = u16::MAX as usize;
const LARGEST_SEGMENT: usize = 2048;
/// A packet with more is lost, and TCP answers that with smaller ones.
const MOST_SEGMENTS: usize = 256;
/// The first waits for the last, so this bounds its delay to a few milliseconds of decryption.
const LARGEST_BATCH: usize = 512;

thread_local! {
    // Together they take 2 MiB, and a worker has hundreds of links.
    static SCRATCH: RefCell<(Vec<u8>, Vec<[u8; LARGEST_SEGMENT]>)> =
        RefCell::new((vec![0; VIRTIO_NET_HDR_LEN + LARGEST_PACKET], vec![[0; LARGEST_SEGMENT]; MOST_SEGMENTS]));
    static FLOWS: RefCell<GROTable> = RefCell::new(GROTable::new());
}

#[derive(Clone)]
pub struct Tun {
    link: Arc<AsyncDevice>,
    writer: mpsc::Sender<Packet<Ip>>,
}

impl Tun {
    /// The link lasts until this and the task have gone.
    pub fn create(name: &str) -> anyhow::Result<(Self, JoinHandle<()>)> {
        let built = DeviceBuilder::new().name(name).offload(true).inherit_enable_state().build_async();
        let link = Arc::new(built.with_context(|| format!("cannot create the TUN link {name}"))?);
        let (writer, packets) = mpsc::channel(LARGEST_BATCH);
        let writing = tokio::spawn(write_merged(Arc::clone(&link), packets));
        Ok((Self { link, writer }, writing))
    }

    /// An empty write is invalid on a live link, but fails differently on a deleted one.
    pub fn is_deleted(&self) -> bool {
        nix::unistd::write(&**self.link, &[]) == Err(Errno::EBADFD)
    }

    fn read_segments(&self) -> io::Result<Vec<Packet<Ip>>> {
        SCRATCH.with_borrow_mut(|(whole, segments)| {
            let mut sizes = [0; MOST_SEGMENTS];
            let count = self.link.try_recv_multiple(whole, segments, &mut sizes, 0)?;
            let packet = |(bytes, size): (&[u8; LARGEST_SEGMENT], usize)| {
                Packet::<[u8]>::copy_from(bytes.get(..size)?).try_into_ip().ok()
            };
            Ok(segments.iter().zip(sizes).take(count).filter_map(packet).collect())
        })
    }
}

/// gotatun sends one packet at a time, so only a queue shows which ones are ready together.
async fn write_merged(link: Arc<AsyncDevice>, mut packets: mpsc::Receiver<Packet<Ip>>) {
    while let Some(batch) = next_batch(&mut packets).await {
        let mut frames = Vec::from_iter(batch.into_iter().map(Frame::new));
        let written = match &frames[..] {
            [only] => link.send(&only.0).await,
            // Writing to a TUN link never has to wait.
            _ => {
                FLOWS.with_borrow_mut(|flows| (**link).send_multiple(flows, &mut frames, VIRTIO_NET_HDR_LEN))
            }
        };
        // Such as on a link that is deleted or down. It is only loss.
        if let Err(error) = written {
            tracing::debug!(%error, "cannot deliver");
        }
    }
}

/// Tokio pauses gotatun every few dozen packets, so a burst is only whole once gotatun has had
/// another turn and added nothing. It waits for no timer, and not at all with a lone packet.
async fn next_batch<T>(packets: &mut mpsc::Receiver<T>) -> Option<Vec<T>> {
    let mut batch = Vec::new();
    let mut added = packets.recv_many(&mut batch, LARGEST_BATCH).await;
    while added > 1 && batch.len() < LARGEST_BATCH {
        // Twice, because tasks that paused together go on in any order.
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        let before = batch.len();
        batch.extend(std::iter::from_fn(|| packets.try_recv().ok()).take(LARGEST_BATCH - before));
        added = batch.len() - before;
    }
    (!batch.is_empty()).then_some(batch)
}

/// A packet behind room for the kernel's header. It grows only if others are merged into it.
struct Frame(Vec<u8>);

impl Frame {
    fn new(packet: Packet<Ip>) -> Self {
        Self([&[0; VIRTIO_NET_HDR_LEN], &packet.into_bytes()[..]].concat())
    }
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Frame {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl ExpandBuffer for Frame {
    fn buf_capacity(&self) -> usize {
        LARGEST_PACKET
    }

    fn buf_resize(&mut self, length: usize, value: u8) {
        self.0.resize(length, value);
    }

    fn buf_extend_from_slice(&mut self, more: &[u8]) {
        // At once, because each step of growth may copy all that is there.
        self.0.reserve_exact(LARGEST_PACKET.saturating_sub(self.0.len()));
        self.0.extend_from_slice(more);
    }
}

impl IpSend for Tun {
    async fn send(&mut self, packet: Packet<Ip>) -> io::Result<()> {
        self.writer.send(packet).await.map_err(|_| ErrorKind::BrokenPipe.into())
    }
}

impl IpRecv for Tun {
    async fn recv<'a>(
        &'a mut self,
        _: &mut PacketBufPool,
    ) -> io::Result<impl Iterator<Item = Packet<Ip>> + Send + 'a> {
        self.link.readable().await?;
        match self.read_segments() {
            Ok(packets) => return Ok(packets.into_iter()),
            Err(error) => match error.raw_os_error().map(Errno::from_raw) {
                // This is how every device ends, and gotatun would log errors. The engine soon stops it.
                Some(Errno::EBADFD) => std::future::pending().await,
                // Nothing was there, or it could not be split. gotatun would end the device for that.
                None | Some(Errno::EAGAIN) => tokio::task::consume_budget().await,
                Some(_) => return Err(error),
            },
        }
        Ok(Vec::new().into_iter())
    }

    fn mtu(&self) -> MtuWatcher {
        MtuWatcher::new(LARGEST_MTU)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Of one flow, and valid but for a few bytes of the headers and perhaps its length.
    fn spoilt_frame() -> impl Strategy<Value = Vec<u8>> {
        (prop_oneof![Just(6), Just(17)], 20u8..60, vec((0usize..40, any::<u8>()), 0..3)).prop_map(
            |(protocol, length, damage)| {
                let mut packet = [0; 60];
                (packet[0], packet[3], packet[9], packet[32], packet[33]) =
                    (0x45, length, protocol, 0x50, 0x10);
                damage.into_iter().for_each(|(index, byte)| packet[index] = byte);
                [&[0; VIRTIO_NET_HDR_LEN], &packet[..length.into()]].concat()
            },
        )
    }

    #[tokio::test]
    async fn a_burst_is_cut_by_the_limit_and_not_by_its_senders_pauses() {
        let (sender, mut receiver) = mpsc::channel(LARGEST_BATCH);
        let batches = tokio::spawn(async move {
            let mut batches = Vec::new();
            while let Some(batch) = next_batch(&mut receiver).await {
                batches.push(batch);
            }
            batches
        });
        tokio::spawn(async move {
            for number in 0..LARGEST_BATCH + 200 {
                sender.send(number).await.unwrap();
            }
        });
        let batches = batches.await.unwrap();
        assert_eq!(Vec::from_iter(batches.iter().map(Vec::len)), [LARGEST_BATCH, 200]);
        assert!(batches.concat().is_sorted());
    }

    proptest! {
        #![proptest_config(crate::testing::config())]

        /// Any pod can send anything, and a panic would silence its gateway for all the others.
        #[test]
        fn merging_survives_any_packets(frames in vec(spoilt_frame(), 2..32)) {
            let mut frames = Vec::from_iter(frames.into_iter().map(Frame));
            prop_assert!(GROTable::new().apply_gro(&mut frames, VIRTIO_NET_HDR_LEN, true).is_ok());
        }
    }
}
