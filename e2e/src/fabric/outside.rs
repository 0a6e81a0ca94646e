//! The hosts outside the cluster. Ports 80 and 53 answer with the caller's address, port 7 echoes,
//! and port 13 says hello after as many seconds as it is told.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::http::HeaderMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use crate::cloud::{Cloud, SharedCloud, text};

/// Reserved for documentation.
pub const ECHO_HOSTS: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 51, 100, 10), Ipv4Addr::new(203, 0, 113, 10)];
/// Their names in the cluster's DNS.
pub const ECHO_NAMES: [&str; 2] = ["api.bank.example", "pay.cards.test"];
/// The public address of the hub's firewall, which stands for any appliance that a route leads to.
pub const FIREWALL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);
/// In a peered network, so it sees private addresses as they are.
pub const PRIVATE_ECHO_HOST: Ipv4Addr = Ipv4Addr::new(10, 250, 0, 10);

/// A web request from a pod that named itself, by the gateway whose tags are on the prefix that it came from.
/// Both are `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Visit {
    pub pod: String,
    pub gateway: String,
}

pub type Visits = Arc<Mutex<BTreeSet<Visit>>>;

fn gateway_with(cloud: &Cloud, address: IpAddr) -> Option<String> {
    let holds = |prefix: &Value| {
        text(&prefix["properties"]["ipPrefix"]).parse::<IpNet>().is_ok_and(|range| range.contains(&address))
    };
    let tags = cloud.snapshot().into_values().find(holds)?["tags"].take();
    Some(format!("{}/{}", tags["static-egress-namespace"].as_str()?, tags["static-egress-name"].as_str()?))
}

/// `own` is the fabric's address.
pub async fn serve(own: Ipv4Addr, cloud: SharedCloud, visits: Visits) -> anyhow::Result<()> {
    let noted = Arc::new(Mutex::new(BTreeSet::new()));
    let tell = async move |ConnectInfo(caller): ConnectInfo<SocketAddr>, headers: HeaderMap| {
        let pod = headers.get("pod").and_then(|pod| pod.to_str().ok()).map(str::to_owned);
        let is_news =
            |pod: &String| noted.lock().is_ok_and(|mut noted| noted.insert((pod.clone(), caller.ip())));
        if let Some(pod) = pod.filter(is_news)
            && let Some(gateway) = gateway_with(&cloud.lock(), caller.ip())
            && let Ok(mut visits) = visits.lock()
        {
            visits.insert(Visit { pod, gateway });
        }
        caller.ip().to_string()
    };
    let web = Router::new().fallback(tell).into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).await?, web).into_future());
    let echo = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 7)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = echo.accept().await {
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });
    let patient = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 13)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = patient.accept().await {
            tokio::spawn(speak_later(BufReader::new(stream)));
        }
    });
    // A socket for each, or every answer would come from the fabric's address.
    for host in ECHO_HOSTS.into_iter().chain([PRIVATE_ECHO_HOST, own]) {
        tokio::spawn(answer_queries(UdpSocket::bind((host, 53)).await?));
    }
    Ok(())
}

async fn speak_later(mut stream: BufReader<TcpStream>) -> anyhow::Result<()> {
    let mut seconds = String::new();
    stream.read_line(&mut seconds).await?;
    tokio::time::sleep(Duration::from_secs(seconds.trim().parse()?)).await;
    Ok(stream.write_all(b"hello\n").await?)
}

/// Takes each query for one plain question about an IPv4 address.
async fn answer_queries(socket: UdpSocket) {
    const ONE_ANSWER: [u8; 10] = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    const ADDRESS_OF_THAT_NAME: [u8; 12] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4];
    let mut query = [0; 512];
    while let Ok((length, SocketAddr::V4(caller))) = socket.recv_from(&mut query).await {
        if let Some(question) = query.get(12..length) {
            let reply =
                [&query[..2], &ONE_ANSWER, question, &ADDRESS_OF_THAT_NAME, &caller.ip().octets()].concat();
            let _ = socket.send_to(&reply, caller).await;
        }
    }
}
