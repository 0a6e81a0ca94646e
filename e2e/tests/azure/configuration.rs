//! What the Azure configuration may leave out, and changes to it.

use egress_controller::provision::Stage;
use egress_e2e::cloud::{id_of, items};
use egress_e2e::seed::{self, Pool, PoolKind};
use serde_json::json;

use crate::rig::*;

#[test]
fn each_frontend_is_made_in_its_pools_subnet_unless_one_is_configured_and_never_moves() {
    both_ways(async |rig| {
        let second = seed::network_id("virtualNetworks", "aks-vnet/subnets/second");
        rig.put(&second, json!({"properties": {"addressPrefix": "10.225.0.0/24"}}));
        let pool_in_second = |rig: &Rig, name| {
            let pool = Pool::new(PoolKind::Uniform, name, 1);
            let mut set = pool.scale_set();
            configurations(&mut set)[0]["properties"]["subnet"]["id"] = json!(second);
            rig.put(&pool.scale_set_id(), set);
        };
        let subnet_of = async |rig: &Rig, name: &str| {
            rig.apply(name, json!({"gatewayNodepoolName": name}));
            let pool = rig.serving(name, 1).await.pool.unwrap();
            let balancer = rig.get(&balancer());
            let mut frontends = items(&balancer["properties"]["frontendIPConfigurations"]).iter();
            let frontend = frontends.find(|frontend| frontend["name"] == pool.id).unwrap();
            id_of(&frontend["properties"]["subnet"]).to_owned()
        };
        pool_in_second(rig, "configured");
        assert_eq!(subnet_of(rig, "configured").await, seed::subnet_id());

        rig.config = json!({"vnetName": null, "subnetName": null});
        rig.restart();
        pool_in_second(rig, "found");
        rig.add_pool(Pool::new(PoolKind::Vms, "vms", 1));
        assert_eq!(subnet_of(rig, "found").await, second);
        assert_eq!(subnet_of(rig, "vms").await, seed::subnet_id());
        assert_eq!(subnet_of(rig, "configured").await, seed::subnet_id());
    });
}

#[test]
fn no_change_of_a_resource_group_or_of_the_balancers_name_costs_a_gateway_its_addresses() {
    let moved = json!({"resourceGroup": "Other", "loadBalancerResourceGroup": seed::GROUP});
    for (kind, config, refusal) in [
        (PoolKind::Uniform, moved.clone(), None),
        (PoolKind::Flex, moved, Some("ResourceGroupChanged")),
        (PoolKind::Uniform, json!({"gatewayLoadBalancerName": "renamed"}), Some("LoadBalancerChanged")),
        (PoolKind::Uniform, json!({"loadBalancerResourceGroup": "Other"}), Some("LoadBalancerChanged")),
        (PoolKind::Vms, json!({}), None),
    ] {
        both_ways(async |rig| {
            let pool = rig.add_pool(Pool::for_lab(kind, 1));
            rig.put(&seed::group_id("Other"), json!({}));
            rig.apply("gw", if kind == PoolKind::Vms { json!({}) } else { by_profile(&pool, 30) });
            let before = rig.serving("gw", 1).await;
            (rig.config, rig.settings.prefix_group) = (config.clone(), Some("Other".to_owned()));
            rig.restart();
            rig.assert_idle().await;
            let now = rig.record("gw");
            assert_eq!((&now.addresses, &now.profiles), (&before.addresses, &before.profiles));
            assert_eq!(now.conditions[&Stage::Accepted].reason.to_string(), refusal.unwrap_or("Accepted"));

            rig.config = json!({});
            rig.restart();
            assert_eq!(rig.serving("gw", 1).await, before);
        });
    }
}
