use std::sync::Arc;

use egress_common::api::{GatewayNode, Reason};
use egress_common::key::Key;
use k8s_openapi::jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A cluster with one live gateway. Its key is a number, which is new each time one is made.
struct Snapshot {
    objects: GatewayObjects,
    key: Option<u32>,
    /// The request that the key's Secret records.
    rotation: Option<String>,
    agent_running: bool,
    made: u32,
    requests: u32,
}

impl Snapshot {
    fn new() -> Self {
        let mut gateway = StaticGatewayConfiguration::new("gw", Default::default());
        gateway.metadata.uid = Some("gateway".to_owned());
        let key = Key::new("team", "gw");
        Self {
            objects: GatewayObjects {
                key,
                gateway: Some(gateway.into()),
                malformed: None,
                balancer: None,
                machines: None,
            },
            key: None,
            rotation: None,
            agent_running: true,
            made: 0,
            requests: 0,
        }
    }

    fn plan(&self) -> Vec<Step> {
        let key = self.key.map(|key| keys::Stored {
            private_key: None,
            public_key: Some(key.to_string()),
            labelled: true,
            rotation: self.rotation.clone(),
            resource_version: key.to_string(),
        });
        let reason = if self.agent_running { Reason::Serving } else { Reason::AgentNotRunning };
        let nodes = vec![GatewayNode { reason, ..Default::default() }];
        plan(
            &self.objects,
            key.as_ref(),
            Some(StaticGatewayConfigurationStatus { nodes, ..Default::default() }),
        )
    }

    fn awaits_rotation(&self) -> bool {
        let wanted = self.objects.gateway.as_ref().unwrap().annotations().get(names::ROTATE_KEY_ANNOTATION);
        wanted.is_some() && wanted != self.rotation.as_ref()
    }

    fn apply(&mut self, step: Step) {
        self.made += 1;
        let with_uid =
            |metadata: &mut ObjectMeta| metadata.uid = metadata.uid.take().or(Some(self.made.to_string()));
        match step {
            Step::AddFinalizer(held) => self.objects.gateway = Some(held.into()),
            Step::CreateKey { rotation } => (self.key, self.rotation) = (Some(self.made), rotation),
            Step::RotateKey { rotation, resource_version } => {
                assert_eq!(self.key.unwrap().to_string(), resource_version);
                (self.key, self.rotation) = (Some(self.made), Some(rotation));
            }
            Step::WriteBalancer(child) => {
                with_uid(Arc::make_mut(self.objects.balancer.insert(child.into())).meta_mut())
            }
            Step::WriteMachines(child) => {
                with_uid(Arc::make_mut(self.objects.machines.insert(child.into())).meta_mut())
            }
            Step::Finish => self.key = None,
            Step::DeleteOrphans => panic!("the children of a live gateway were deleted"),
            Step::WriteStatus(status) => {
                Arc::make_mut(self.objects.gateway.as_mut().unwrap()).status = Some(status)
            }
            Step::LabelKey => {}
        }
    }

    fn disturb(&mut self, how: u8) {
        let now = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(Timestamp::UNIX_EPOCH);
        match (how, &mut self.objects) {
            (0, objects) => objects.balancer = None,
            (1, objects) => objects.machines = None,
            (2, GatewayObjects { machines: Some(child), .. }) => {
                Arc::make_mut(child).metadata.deletion_timestamp = Some(now)
            }
            (3, GatewayObjects { balancer: Some(child), .. }) => {
                Arc::make_mut(child).metadata.owner_references = None
            }
            (4, GatewayObjects { gateway: Some(gateway), .. }) => {
                Arc::make_mut(gateway).metadata.finalizers = None
            }
            (5, GatewayObjects { gateway: Some(gateway), .. }) => {
                Arc::make_mut(gateway).spec.egress.gateway_nodepool_name.push('x')
            }
            (6, GatewayObjects { gateway: Some(gateway), .. }) => {
                self.requests += 1;
                Arc::make_mut(gateway)
                    .annotations_mut()
                    .insert(names::ROTATE_KEY_ANNOTATION.to_owned(), self.requests.to_string());
            }
            (7, GatewayObjects { gateway: Some(gateway), .. }) => {
                Arc::make_mut(gateway).metadata.annotations = None
            }
            (8, _) => self.agent_running = false,
            (9, _) => self.key = None,
            (10 | u8::MAX, _) => self.agent_running = true,
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The controller dies after `lives_for` steps of each pass.
    #[test]
    fn a_live_gateway_changes_its_key_only_on_request_and_is_never_released(passes in prop::collection::vec((0u8..14, 0usize..3), 0..30)) {
        let mut snapshot = Snapshot::new();
        for (disturbance, lives_for) in passes.into_iter().chain([(u8::MAX, usize::MAX); 4]) {
            snapshot.disturb(disturbance);
            let (key, may_rotate) = (snapshot.key, snapshot.awaits_rotation() && snapshot.agent_running);
            snapshot.plan().into_iter().take(lives_for).for_each(|step| snapshot.apply(step));
            prop_assert!(key.is_none() || snapshot.key == key || may_rotate);
            // Whatever made the new key, no request is left to make another.
            prop_assert!(snapshot.key == key || snapshot.key.is_some() && !snapshot.awaits_rotation());
            prop_assert!(snapshot.objects.to_provision().is_none_or(|gateway| !gateway.deleting));
        }
        prop_assert!(snapshot.plan().is_empty() && snapshot.key.is_some() && snapshot.objects.is_complete());
        prop_assert!(!snapshot.awaits_rotation());
    }
}
