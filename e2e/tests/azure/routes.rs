//! Route tables on the pool's subnet.

use egress_controller::provision::Stage;
use egress_e2e::seed::{Pool, PoolKind};
use serde_json::json;

use crate::rig::*;

const FIREWALL: (&str, &str) = ("0.0.0.0/0", "VirtualAppliance");
const PODS: (&str, &str) = ("10.244.0.0/24", "VirtualAppliance");

#[test]
fn a_default_route_stops_public_gateways_until_it_goes_and_leaves_private_ones() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        rig.set_routes(&[PODS]);
        rig.apply("public", json!({}));
        rig.apply("private", json!({"provisionPublicIps": false}));
        let (public, private) = (rig.serving("public", 2).await, rig.serving("private", 2).await);
        assert_eq!(public.conditions[&Stage::Addresses].reason.to_string(), "Allocated");
        let writes = rig.writes().len();

        rig.set_routes(&[PODS, FIREWALL]);
        rig.apply("new", json!({}));
        for name in ["public", "new"] {
            let message = rig.reason(name, Stage::Accepted, "SubnetHasDefaultRoute").await;
            assert!(message.contains("user-routes") && message.contains("0.0.0.0/0"), "{message}");
            assert_eq!(rig.record(name).profiles, []);
        }
        rig.assert_idle().await;
        assert_eq!((rig.writes().len(), rig.record("private")), (writes, private));

        rig.set_routes(&[PODS, ("0.0.0.0/0", "Internet")]);
        assert_eq!(rig.serving("public", 2).await, public);
    });
}

#[test]
fn a_narrower_public_route_is_reported_and_stops_nothing() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.set_routes(&[PODS, ("203.0.113.0/24", "VirtualAppliance")]);
        rig.apply("gw", json!({}));
        rig.serving("gw", 1).await;
        let message = rig.reason("gw", Stage::Addresses, "RoutedElsewhere").await;
        assert!(message.contains("203.0.113.0/24") && !message.contains(PODS.0), "{message}");
    });
}

#[test]
fn an_unreadable_table_neither_stops_a_gateway_nor_starts_one() {
    both_ways(async |rig| {
        let pool = rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.set_routes(&[PODS]);
        rig.apply("old", json!({}));
        rig.serving("old", 1).await;

        rig.withhold(&["routeTables/read"]);
        rig.restart();
        let message = rig.reason("old", Stage::Addresses, "RouteTableUnreadable").await;
        assert!(message.contains("Microsoft.Network/routeTables/read"), "{message}");
        rig.resize(&pool, 2);
        rig.until("old", |record| record.profiles.len() == 2).await;
        rig.apply("new", json!({}));
        rig.reason("new", Stage::Accepted, "RouteTableUnreadable").await;

        rig.withhold(&[]);
        rig.set_routes(&[FIREWALL]);
        rig.reason("old", Stage::Accepted, "SubnetHasDefaultRoute").await;
        rig.withhold(&["routeTables/read"]);
        rig.restart();
        rig.assert_idle().await;
        assert_eq!(rig.record("old").profiles, []);
    });
}
