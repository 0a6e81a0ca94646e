//! The controller between the fake and an API server, both of which outlive it.

mod checks;
mod objects;
mod outsider;

use std::sync::Arc;
use std::time::Duration;

use egress_controller::azure::{Arm, Config};
use egress_controller::provision::{Clock, ClusterIdentity, Settings};
use egress_controller::{Cluster, UNDO_PERIOD};
use egress_e2e::cloud::{SharedCloud, Switches, Unverified};
use egress_e2e::seed::{self, Pool, PoolKind};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::api_server::{ApiServer, Place, place};
use crate::backing::Backing;
use crate::nodes;
pub use crate::record::Record;

pub const SYSTEM: &str = "system";
pub const CYCLE: Duration = Duration::from_secs(40);
pub const ALL_KINDS: [PoolKind; 5] =
    [PoolKind::Uniform, PoolKind::Flex, PoolKind::Vms, PoolKind::AvailabilitySet, PoolKind::Standalone];

/// Every unverified behaviour, each decided by one bit.
pub fn unverified(bits: u32) -> Unverified {
    let names = json!(Unverified::default()).as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    serde_json::from_value(
        names.into_iter().enumerate().map(|(bit, name)| (name, bits >> bit & 1 == 1)).collect(),
    )
    .unwrap()
}

pub fn simulate(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test);
}

/// Runs a test with every unverified behaviour one way, and again with each the other way.
/// Operations take their recorded times, throttling is on, and listings come in pages.
pub fn both_ways(test: impl AsyncFn(&mut Rig)) {
    for bits in [0, u32::MAX] {
        simulate(async {
            let switches = Switches {
                duration_factor: 1.0,
                throttling: true,
                page_size: 3,
                unverified: unverified(bits),
                ..Switches::default()
            };
            test(&mut Rig::new(switches)).await;
        });
    }
}

pub fn for_each_kind(test: impl AsyncFn(&mut Rig, Pool)) {
    for kind in ALL_KINDS {
        println!("with a pool of the kind {kind:?}");
        both_ways(async |rig| {
            let pool = rig.add_pool(Pool::for_lab(kind, 2));
            test(rig, pool).await;
        });
    }
}

pub struct Rig {
    pub backing: Arc<Backing>,
    pub cloud: SharedCloud,
    pub api: ApiServer,
    pub nodes: watch::Sender<nodes::Behaviour>,
    /// Changes to the lab's `azure.json`.
    pub config: Value,
    pub policy: String,
    pub tags: Value,
    /// All but the policy and the tags.
    pub settings: Settings,
    controller: Option<JoinHandle<()>>,
}

impl Rig {
    pub fn new(switches: Switches) -> Self {
        let cloud = SharedCloud::default();
        seed::subscription(&mut cloud.lock()).unwrap();
        cloud.lock().switches = switches;
        Self::on(cloud)
    }

    /// A new cluster in this subscription.
    pub fn on(cloud: SharedCloud) -> Self {
        let backing = Arc::new(Backing::new(cloud.clone()));
        let nodes = watch::Sender::default();
        tokio::spawn(nodes::play(backing.api.clone(), nodes.subscribe()));
        let mut rig = Self {
            api: backing.api.clone(),
            nodes,
            backing,
            cloud,
            config: json!({}),
            policy: "[]".to_owned(),
            tags: json!({}),
            settings: Settings {
                probe_port: 8082,
                sync_interval: CYCLE,
                drain_deadline: Duration::from_secs(600),
                undo_period: UNDO_PERIOD,
                policy: Default::default(),
                tags: Default::default(),
                prefix_group: None,
                cluster: ClusterIdentity { id: "Blue".to_owned(), uid: "blue".to_owned(), node_group: None },
                clock: Clock::Since(Instant::now()),
            },
            controller: None,
        };
        rig.restart();
        rig
    }

    fn parsed_config(&self) -> Config {
        let mut file = seed::cloud_config();
        file["resourceManagerEndpoint"] = json!("https://arm.invalid");
        file.as_object_mut().unwrap().extend(self.config.as_object().unwrap().clone());
        Config::parse(file.to_string().as_bytes(), &Default::default()).unwrap()
    }

    pub fn arm(&self) -> Arm {
        Arm::new(self.parsed_config(), self.backing.clone(), self.backing.clone())
    }

    /// Also restarts by itself whenever the fuse runs out.
    pub fn restart(&mut self) {
        let config = self.parsed_config();
        let settings = Settings {
            policy: self.policy.parse().unwrap(),
            tags: self.tags.to_string().parse().unwrap(),
            ..self.settings.clone()
        };
        let backing = Arc::clone(&self.backing);
        let lives = async move {
            loop {
                let arm = Arm::new(config.clone(), backing.clone(), backing.clone());
                let cluster = Cluster::watch(backing.kubernetes(), SYSTEM, SYSTEM, settings.clone()).await;
                tokio::select! {
                    biased;
                    () = backing.died.notified() => {}
                    () = cluster.reconcile(arm) => {}
                }
                sleep(Duration::from_secs(2)).await;
                *backing.fuse.lock().unwrap() = None;
            }
        };
        self.stop();
        self.controller = Some(tokio::spawn(lives));
    }

    pub fn stop(&mut self) {
        self.controller.take().inspect(|running| running.abort());
    }
}

/// A gateway's namespace is its name up to the first dot.
pub fn place_of(plural: &str, name: &str) -> Place {
    place(plural, name.split('.').next().unwrap(), name)
}

pub fn managed_prefix(name: &str) -> String {
    seed::network_id("publicIPPrefixes", &format!("egressgateway-{name}"))
}

pub fn balancer() -> String {
    seed::network_id("loadBalancers", seed::BALANCER)
}

pub fn by_profile(pool: &Pool, size: u8) -> Value {
    json!({"gatewayVmssProfile": {"vmssResourceGroup": pool.group, "vmssName": pool.scale_set_name(), "publicIpPrefixSize": size}})
}

/// The ipConfigurations of a model, an instance or a NIC.
pub fn configurations(resource: &mut Value) -> &mut Vec<Value> {
    let nic = "networkInterfaceConfigurations/0/properties/ipConfigurations";
    let places = [
        format!("/properties/virtualMachineProfile/networkProfile/{nic}"),
        format!("/properties/networkProfileConfiguration/{nic}"),
        "/properties/ipConfigurations".to_owned(),
    ];
    let place = places.iter().find(|place| resource.pointer(place).is_some()).unwrap();
    resource.pointer_mut(place).unwrap().as_array_mut().unwrap()
}
