//! The agents' client of the API server, which does not wait for kube-proxy after an outage.
//!
//! An API server that stops takes itself out of the Service `kubernetes`, and kube-proxy then refuses connections to
//! that. It hears of the return up to a minute late, because its own watch has backed off.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use egress_model::backoff::Backoff;
use http::{Request, Response, Uri};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::client::Body;
use kube::{Api, Client, Config};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::tasks::TASKS;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const REFRESH_INTERVAL: Duration = Duration::from_secs(600);
/// An endpoint that has gone for good must not keep a request from trying the Service again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A client that goes to the Service's last known endpoints whenever it cannot connect to the Service.
pub fn connect(config: Config) -> kube::Result<Client> {
    let by_service = Client::try_from(config.clone())?;
    // A name or a proxy does not lead through the Service.
    let address = config.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
    let Some(address) = address.filter(|_| config.proxy_url.is_none()) else { return Ok(by_service) };

    let (sender, endpoints) = watch::channel(Vec::new());
    let namespace = config.default_namespace.clone();
    TASKS.spawn_finite("API server endpoints", follow_endpoints(by_service.clone(), config, address, sender));
    let send = move |request| send(request, by_service.clone(), endpoints.borrow().clone());
    Ok(Client::new(tower::service_fn(send), namespace))
}

/// Only a request that was never sent is repeated, so a write is not made twice.
async fn send(
    request: Request<Body>,
    by_service: Client,
    endpoints: Vec<Client>,
) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let mut client = by_service;
    for next in endpoints {
        let Some(copy) = body.try_clone() else { break };
        match client.send(Request::from_parts(head.clone(), copy)).await {
            Err(error) if is_unsent(&error) => client = next,
            result => return result,
        }
    }
    client.send(Request::from_parts(head, body)).await
}

fn is_unsent(error: &kube::Error) -> bool {
    let kube::Error::Service(cause) = error else { return false };
    cause.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
}

async fn follow_endpoints(
    client: Client,
    config: Config,
    service: IpAddr,
    clients: watch::Sender<Vec<Client>>,
) {
    let api = Api::<EndpointSlice>::namespaced(client, "default");
    let mut backoff = Backoff::new(FIRST_PAUSE, REFRESH_INTERVAL);
    loop {
        let endpoints = api.get("kubernetes").await.map(|slice| endpoints_of(&slice)).unwrap_or_default();
        // None is no news: that is how the Service looks in the outage.
        if endpoints.is_empty() {
            sleep(backoff.next_pause()).await;
        } else {
            let connect = |endpoint| client_of(endpoint, service, &config);
            clients.send_replace(endpoints.into_iter().filter_map(connect).collect());
            backoff.reset();
            sleep(REFRESH_INTERVAL).await;
        }
    }
}

fn endpoints_of(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
    let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    addresses.filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, port?))).collect()
}

/// The endpoint must show the Service's certificate, so an EndpointSlice cannot lead the token elsewhere.
fn client_of(endpoint: SocketAddr, service: IpAddr, config: &Config) -> Option<Client> {
    let mut url = config.cluster_url.clone().into_parts();
    url.authority = Some(endpoint.to_string().parse().ok()?);
    let mut config = config.clone();
    config.cluster_url = Uri::from_parts(url).ok()?;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    config.tls_server_name.get_or_insert_with(|| service.to_string());
    Client::try_from(config).ok()
}

#[cfg(test)]
mod tests {
    use axum::routing::{get, post};
    use axum::{Json, Router};
    use serde_json::json;
    use tokio::net::TcpListener;
    use tokio::task::JoinHandle;
    use tokio::time::timeout;

    use super::*;

    async fn serve(routes: Router) -> (SocketAddr, JoinHandle<std::io::Result<()>>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        (listener.local_addr().unwrap(), tokio::spawn(axum::serve(listener, routes).into_future()))
    }

    #[tokio::test]
    async fn a_request_that_the_service_refuses_goes_to_its_endpoint() {
        crate::process::install_crypto();
        let close = [("connection", "close")];
        let echo = |name| {
            Router::new().route("/", post(async move |body: String| (close, format!("{name} {body}"))))
        };
        let (endpoint, _running) = serve(echo("endpoint")).await;
        let slice = json!({
            "metadata": {}, "addressType": "IPv4",
            "endpoints": [{"addresses": [endpoint.ip()]}], "ports": [{"port": endpoint.port()}],
        });
        let (asked, mut was_asked) = watch::channel(());
        let give_slice = async move || {
            asked.send_replace(());
            (close, Json(slice))
        };
        let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
        let (service, running) = serve(echo("service").route(path, get(give_slice))).await;
        let client = connect(Config::new(format!("http://{service}").parse().unwrap())).unwrap();
        let write = || client.request_text(Request::post("/").body(b"hello".to_vec()).unwrap());

        was_asked.changed().await.unwrap();
        assert_eq!(write().await.unwrap(), "service hello");
        running.abort();
        running.await.unwrap_err();
        let answer = async {
            loop {
                if let Ok(answer) = write().await {
                    break answer;
                }
            }
        };
        assert_eq!(timeout(Duration::from_secs(30), answer).await.unwrap(), "endpoint hello");
    }
}
