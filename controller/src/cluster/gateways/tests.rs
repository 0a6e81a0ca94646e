use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A cluster with one live gateway. Its key is a number, which is new each time one is made.
struct World {
    family: Family,
    key: Option<u32>,
    made: u32,
}

impl World {
    fn new() -> Self {
        let mut gateway = StaticGatewayConfiguration::new("gw", Default::default());
        gateway.metadata.uid = Some("gateway".to_owned());
        let key = Key::new("team", "gw");
        Self {
            family: Family { key, gateway: Some(gateway), malformed: None, balancer: None, machines: None },
            key: None,
            made: 0,
        }
    }

    fn plan(&self) -> Vec<Step> {
        let key = self.key.map(|key| keys::Stored { public_key: Some(key.to_string()), labelled: true });
        plan(&self.family, key.as_ref(), None)
    }

    fn apply(&mut self, step: Step) {
        self.made += 1;
        let with_uid =
            |metadata: &mut ObjectMeta| metadata.uid = metadata.uid.take().or(Some(self.made.to_string()));
        match step {
            Step::AddFinalizer(held) => self.family.gateway = Some(held),
            Step::CreateKey => self.key = Some(self.made),
            Step::WriteBalancer(child) => with_uid(self.family.balancer.insert(child).meta_mut()),
            Step::WriteMachines(child) => with_uid(self.family.machines.insert(child).meta_mut()),
            Step::Finish => self.key = None,
            Step::DeleteOrphans => panic!("the children of a live gateway were deleted"),
            Step::LabelKey | Step::WriteStatus(_) => {}
        }
    }

    fn disturb(&mut self, how: u8) {
        let now = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(Timestamp::UNIX_EPOCH);
        match (how, &mut self.family) {
            (0, family) => family.balancer = None,
            (1, family) => family.machines = None,
            (2, Family { machines: Some(child), .. }) => child.metadata.deletion_timestamp = Some(now),
            (3, Family { balancer: Some(child), .. }) => child.metadata.owner_references = None,
            (4, Family { gateway: Some(gateway), .. }) => gateway.metadata.finalizers = None,
            (5, Family { gateway: Some(gateway), .. }) => gateway.spec.egress.gateway_nodepool_name.push('x'),
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The controller dies after `lives_for` steps of each pass.
    #[test]
    fn a_live_gateway_keeps_its_key_and_is_never_released(passes in prop::collection::vec((0u8..9, 0usize..3), 0..30)) {
        let mut world = World::new();
        for (disturbance, lives_for) in passes.into_iter().chain([(u8::MAX, usize::MAX); 4]) {
            let key = world.key;
            world.disturb(disturbance);
            world.plan().into_iter().take(lives_for).for_each(|step| world.apply(step));
            prop_assert!(key.is_none() || world.key == key);
            prop_assert!(world.family.to_provision().is_none_or(|gateway| !gateway.deleting));
        }
        prop_assert!(world.plan().is_empty() && world.key.is_some() && world.family.is_complete());
    }
}
