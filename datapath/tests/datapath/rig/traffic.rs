//! Servers and clients.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use egress_datapath::Netns;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::{OUTSIDE, PATIENCE, Pod, Rig, eventually};

/// Port 80 tells the caller its address, and port 7 echoes.
pub async fn serve(netns: &Netns) {
    let (tell, echo) =
        netns.run(|| Ok((TcpListener::bind("[::]:80")?, TcpListener::bind("[::]:7")?))).await.unwrap();
    std::thread::spawn(move || {
        while let Ok((mut stream, caller)) = tell.accept() {
            let _ = write!(stream, "{}", caller.ip().to_canonical());
        }
    });
    std::thread::spawn(move || {
        while let Ok((stream, _)) = echo.accept() {
            std::thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}

pub async fn connect(
    from: &Netns,
    to: IpAddr,
    port: u16,
    patience: Duration,
) -> io::Result<tokio::net::TcpStream> {
    let stream =
        from.run(move || Ok(TcpStream::connect_timeout(&(to, port).into(), patience))).await.unwrap()?;
    stream.set_nonblocking(true)?;
    tokio::net::TcpStream::from_std(stream)
}

pub async fn seen_from(from: &Netns, to: IpAddr) -> io::Result<IpAddr> {
    seen_at_port(from, to, 80).await
}

pub async fn seen_at_port(from: &Netns, to: IpAddr, port: u16) -> io::Result<IpAddr> {
    let mut reply = String::new();
    connect(from, to, port, PATIENCE).await?.read_to_string(&mut reply).await?;
    Ok(reply.parse().unwrap())
}

pub async fn echo(stream: &mut tokio::net::TcpStream, length: usize) {
    let sent: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; length];
    let (mut reader, mut writer) = stream.split();
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap();
    assert!(sent == received);
}

pub async fn udp(netns: &Netns, address: Ipv4Addr) -> UdpSocket {
    let socket = netns.run(move || Ok(std::net::UdpSocket::bind((address, 0))?)).await.unwrap();
    socket.set_nonblocking(true).unwrap();
    UdpSocket::from_std(socket).unwrap()
}

/// Repeats the datagram until it arrives, and returns where it came from.
pub async fn deliver(datagram: &[u8], from: &UdpSocket, address: SocketAddr, to: &UdpSocket) -> SocketAddr {
    let mut buffer = vec![0; 1 << 16];
    let mut sender = None;
    let mut receive = async || loop {
        let (length, source) = to.recv_from(&mut buffer).await.unwrap();
        // Anything else is a repeat of an earlier one.
        if buffer[..length] == *datagram {
            return source;
        }
    };
    eventually("a datagram arrives", async || {
        from.send_to(datagram, address).await.unwrap();
        sender = timeout(Duration::from_millis(500), receive()).await.ok();
        sender.is_some()
    })
    .await;
    sender.unwrap()
}

/// A UDP exchange that a pod began. The server can speak only while the gateway remembers it.
pub struct Flow {
    pub client: UdpSocket,
    pub server: UdpSocket,
    /// The client, as the server sees it.
    pub seen_as: SocketAddr,
}

impl Flow {
    pub async fn open(rig: &Rig, pod: &Pod) -> Self {
        Self::between(&pod.netns, &rig.network, OUTSIDE).await
    }

    pub async fn between(client: &Netns, server: &Netns, address: Ipv4Addr) -> Self {
        let (client, server) = (udp(client, Ipv4Addr::UNSPECIFIED).await, udp(server, address).await);
        let seen_as = deliver(b"hello", &client, server.local_addr().unwrap(), &server).await;
        Self { client, server, seen_as }
    }

    pub async fn client_says(&self, datagram: &[u8]) -> SocketAddr {
        deliver(datagram, &self.client, self.server.local_addr().unwrap(), &self.server).await
    }

    pub async fn server_says(&self, datagram: &[u8]) {
        deliver(datagram, &self.server, self.seen_as, &self.client).await;
    }
}
