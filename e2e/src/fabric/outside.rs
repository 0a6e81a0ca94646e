//! The hosts outside the cluster: port 80 answers with the caller's address, and port 7 echoes.

use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use axum::extract::ConnectInfo;
use tokio::net::TcpListener;

/// Reserved for documentation.
pub const ECHO_HOSTS: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 51, 100, 10), Ipv4Addr::new(203, 0, 113, 10)];
/// In a peered network, so it sees private addresses as they are.
pub const PRIVATE_ECHO_HOST: Ipv4Addr = Ipv4Addr::new(10, 250, 0, 10);

pub async fn serve() -> anyhow::Result<()> {
    let tell = async |ConnectInfo(caller): ConnectInfo<SocketAddr>| caller.ip().to_string();
    let web = Router::new().fallback(tell).into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).await?, web).into_future());
    let echo = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 7)).await?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = echo.accept().await {
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });
    Ok(())
}
