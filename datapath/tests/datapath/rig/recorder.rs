//! The gateway agent's records of connections, on the rig's gateway node. A pod is named after its key.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use egress_common::flows::{Answer, Matches, Record};
use egress_datapath::Netns;
use egress_gateway_agent::flows::{self, Exit, Flows, Holder, Notice, Settings};
use egress_model::wireguard::PublicKey;
use serde_json::Value;
use tokio::sync::mpsc;

use super::{Pod, Rig, eventually};

/// What Azure would translate each gateway's address to.
pub const PUBLIC: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

pub struct Recorder {
    flows: Flows,
    pub notices: mpsc::Receiver<Notice>,
}

impl Pod {
    pub fn name(&self) -> Option<String> {
        Some(self.spec.key.public_key().to_string())
    }
}

impl Recorder {
    /// Its history is in this folder of `/run`.
    pub async fn start(rig: &Rig, folder: &str) -> Self {
        let (flows, notices) = Flows::start(Settings {
            node: "node".to_owned(),
            history_folder: format!("/run/{folder}").into(),
            history_bytes: 1 << 24,
            logs: false,
            is_fair: true,
            pod_agent_port: 0,
        });
        rig.intent.borrow_mut().controls.is_fair = true;
        rig.intent.borrow_mut().controls.is_tracked = true;
        let recorder = Self { flows, notices };
        assert_eq!(recorder.converge(rig).await, None);
        recorder
    }

    /// As the agent does. Returns why some limit is not in force.
    pub async fn converge(&self, rig: &Rig) -> Option<String> {
        let intent = rig.intent.borrow().clone();
        let exit = |port: u16, private_address| Exit {
            gateway: format!("team/{port}"),
            private_address,
            public: vec![PUBLIC.into()],
            is_behind_nat_gateway: false,
            has_names: false,
        };
        let exits = BTreeMap::from_iter(
            intent.tunnels.iter().map(|(port, tunnel)| (*port, exit(*port, tunnel.secondary))),
        );
        let holder = |key: PublicKey, _| {
            let pod =
                flows::Pod { namespace: "team".to_owned(), name: key.to_string(), ..Default::default() };
            Some(Holder { key, pod: Arc::new(pod), worker: None, is_checked: true })
        };
        let name_pods = async |namespace: &Netns| {
            let peers = intent.tunnels.values().flat_map(|tunnel| tunnel.pods.clone());
            self.flows.assign(peers, holder, &exits, true).await;
            self.flows.follow(Some(namespace)).await;
        };
        let outcome = rig.gateway.converge_with(&intent, &name_pods).await.unwrap();
        assert!(outcome.failed.is_empty(), "{outcome:?}");
        outcome.lacking
    }

    pub async fn steered_pod(&self, rig: &Rig, port: u16) -> Pod {
        let pod = rig.pod(port).await;
        rig.enrol(&pod);
        self.converge(rig).await;
        pod.converge().await;
        pod
    }

    pub async fn search(&self, mut query: Value) -> Answer<Matches> {
        query["limit"] = 1000.into();
        self.flows.search(serde_json::from_value(query).unwrap()).await.unwrap()
    }

    /// Waits until so many match.
    pub async fn await_records<const COUNT: usize>(&self, query: Value) -> [Record; COUNT] {
        let mut records = Vec::new();
        eventually(&format!("{COUNT} records match {query}"), async || {
            records = self.search(query.clone()).await.found.records;
            records.len() >= COUNT
        })
        .await;
        records.try_into().unwrap()
    }
}
