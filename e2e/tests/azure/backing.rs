//! All that the provisioner reaches out to: the fake, its tokens, and a store of records.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use egress_controller::azure::{Error, Tokens, Transport};
use egress_controller::provision::{Gateway, Intent, Record, Records};
use egress_e2e::cloud::SharedCloud;
use egress_e2e::seed;
use http::Method;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

const LATENCY: Duration = Duration::from_millis(20);

type Inspector = fn(&str, &Value, &Value);

pub struct Backing {
    pub cloud: SharedCloud,
    pub records: Mutex<BTreeMap<String, Record>>,
    pub intent: watch::Sender<Intent>,
    /// How many more halves of a call the controller lives to see.
    pub fuse: Mutex<Option<u32>>,
    /// Sees each of the controller's writes, with its target before and after.
    pub inspect: Mutex<Option<Inspector>>,
    pub died: Notify,
    inspecting: AtomicBool,
    token: Mutex<Option<String>>,
}

impl Backing {
    pub fn new(cloud: SharedCloud) -> Self {
        Self {
            cloud,
            records: Mutex::default(),
            intent: watch::Sender::default(),
            fuse: Mutex::default(),
            inspect: Mutex::default(),
            died: Notify::new(),
            inspecting: AtomicBool::new(false),
            token: Mutex::default(),
        }
    }

    /// A panic in one of the controller's tasks does not fail the test by itself.
    pub fn inspection_failed(&self) -> bool {
        self.inspecting.load(Ordering::Relaxed)
    }

    /// Before and after each call, the controller may die.
    async fn step(&self) {
        let is_over = self
            .fuse
            .lock()
            .unwrap()
            .as_mut()
            .is_some_and(|left| std::mem::replace(left, left.saturating_sub(1)) == 0);
        if is_over {
            self.died.notify_one();
            std::future::pending::<()>().await;
        }
    }
}

#[async_trait]
impl Transport for Backing {
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<http::Response<Vec<u8>>, Error> {
        sleep(LATENCY).await;
        self.step().await;
        let response = {
            let mut cloud = self.cloud.lock();
            let path = request.uri().path();
            let inspect = self.inspect.lock().unwrap().filter(|_| request.method() != Method::GET);
            let body = |cloud: &egress_e2e::cloud::Cloud| {
                cloud
                    .store
                    .get(path)
                    .filter(|_| inspect.is_some())
                    .map_or(Value::Null, |found| found.body.clone())
            };
            let before = body(&cloud);
            let response = cloud.handle(&request);
            if let Some(inspect) = inspect {
                // A deletion counts however Azure answers, unless its own condition stopped it.
                let was_stopped = cloud.log.last().is_some_and(|call| call.status == 412);
                let deletes = request.method() == Method::DELETE && !was_stopped;
                assert!(!self.inspecting.swap(true, Ordering::Relaxed));
                inspect(path, &before, &if deletes { Value::Null } else { body(&cloud) });
                self.inspecting.store(false, Ordering::Relaxed);
            }
            response
        };
        self.step().await;
        response.ok_or_else(|| Error::new("AzureUnreachable", "the connection was lost"))
    }
}

#[async_trait]
impl Tokens for Backing {
    async fn token(&self) -> Result<String, Error> {
        Ok(self
            .token
            .lock()
            .unwrap()
            .get_or_insert_with(|| self.cloud.lock().directory.token_for(seed::CLIENT_ID))
            .clone())
    }

    fn discard(&self) {
        *self.token.lock().unwrap() = None;
    }

    fn identity(&self) -> String {
        "the test identity".to_owned()
    }
}

#[async_trait]
impl Records for Backing {
    fn load(&self, gateway: &Gateway) -> Record {
        self.records.lock().unwrap().get(&gateway.uid).cloned().unwrap_or_default()
    }

    /// In two parts, as in a cluster, where the load balancer's part is in another object.
    async fn save(&self, gateway: &Gateway, record: &Record, changed: bool) -> anyhow::Result<()> {
        if changed {
            self.step().await;
            let old = self.load(gateway);
            self.records.lock().unwrap().insert(
                gateway.uid.clone(),
                Record { frontend: old.frontend, port: old.port, ..record.clone() },
            );
            self.step().await;
            self.records.lock().unwrap().insert(gateway.uid.clone(), record.clone());
        }
        Ok(())
    }

    async fn finish(&self, gateway: &Gateway) -> anyhow::Result<()> {
        self.step().await;
        self.records.lock().unwrap().remove(&gateway.uid);
        self.intent.send_modify(|intent| intent.gateways.retain(|other| other.uid != gateway.uid));
        Ok(())
    }
}
