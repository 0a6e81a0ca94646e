//! An address outlives its gateway, and its cluster.

use std::time::Duration;

use egress_controller::UNDO_PERIOD;
use egress_controller::provision::Stage;
use egress_e2e::cloud::{Kind, Switches};
use egress_e2e::seed::{self, Pool, PoolKind};
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::api_server::{BALANCERS, GATEWAYS, MACHINES};
use crate::rig::*;

const CONSENT: &str = "kube-egress-gateway-allowed-namespaces";

fn private() -> Value {
    json!({"provisionPublicIps": false})
}

/// A gateway of each kind of source, and what each has once it serves.
async fn three_gateways(rig: &Rig, own: &str) -> Vec<Record> {
    let specs = [
        ("team.managed", json!({})),
        ("team.own", json!({"publicIpPrefixId": own})),
        ("team.private", private()),
    ];
    specs.iter().for_each(|(name, spec)| rig.apply(name, spec.clone()));
    let mut records = Vec::new();
    for (name, _) in specs {
        records.push(rig.serving(name, 2).await);
    }
    records
}

async fn prune_all(rig: &Rig) {
    for name in ["team.managed", "team.own", "team.private"] {
        rig.prune(name).await;
    }
}

/// Another cluster in the same subscription, with a pool and a load balancer of its own.
fn another_cluster(old: &Rig, id: &str, size: usize) -> Rig {
    let mut new = Rig::on(old.cloud.clone());
    new.put(&seed::group_id("Green"), json!({}));
    new.add_pool(Pool { group: "Green".to_owned(), ..Pool::for_lab(PoolKind::Uniform, size) });
    new.config = json!({"resourceGroup": "Green", "vnetName": null, "subnetName": null});
    new.settings.prefix_group.clone_from(&old.settings.prefix_group);
    (new.settings.cluster.id, new.settings.cluster.uid) = (id.to_owned(), "green".to_owned());
    new.restart();
    new
}

fn with_lasting_group(rig: &mut Rig) {
    rig.settings.prefix_group = Some(seed::PREFIX_GROUP.to_owned());
    rig.restart();
}

#[test]
fn a_prune_is_undone_within_the_hour_in_seconds_and_without_a_write() {
    for_each_kind(async |rig, _| {
        let own = rig.own_prefix(seed::GROUP, "mine");
        let before = three_gateways(rig, &own).await;
        let writes = rig.writes().len();
        prune_all(rig).await;
        assert_eq!(rig.retained().len(), 3);
        rig.restart();
        sleep(UNDO_PERIOD - CYCLE * 2).await;

        let applied = Instant::now();
        assert_eq!(three_gateways(rig, &own).await, before);
        assert!(applied.elapsed() < Duration::from_secs(5), "{:?}", applied.elapsed());
        rig.assert_idle().await;
        assert_eq!((rig.writes_since(writes), rig.retained()), (vec![], vec![]));
    });
}

#[test]
fn after_the_hour_only_private_addresses_stay_on_the_machines_and_all_come_back() {
    for_each_kind(async |rig, _| {
        let own = rig.own_prefix(seed::GROUP, "mine");
        let before = three_gateways(rig, &own).await;
        prune_all(rig).await;
        sleep(UNDO_PERIOD + CYCLE * 15).await;
        let holders = Vec::from_iter(
            rig.retained().into_iter().map(|(_, summary)| (summary.owner.name, summary.holders.len())),
        );
        assert!(
            holders.len() == 3
                && holders.contains(&("team.managed".into(), 0))
                && holders.contains(&("team.private".into(), 2)),
            "{holders:?}"
        );
        assert_eq!(rig.ids(Kind::PublicIp).len() + rig.ids(Kind::InstancePublicIp).len(), 1);

        rig.apply("other.gw", json!({"publicIpPrefixId": own}));
        rig.reason("other.gw", Stage::Accepted, "PrefixNotAllowed").await;

        let after = three_gateways(rig, &own).await;
        assert!(before.iter().zip(&after).all(|(before, after)| before.addresses == after.addresses));
    });
}

#[test]
fn after_the_loss_of_every_object_the_same_manifests_get_the_same_addresses_without_a_write() {
    for_each_kind(async |rig, _| {
        let own = rig.own_prefix(seed::GROUP, "mine");
        let before = three_gateways(rig, &own).await;
        let writes = rig.writes().len();
        for restarts in [false, true] {
            rig.lose_objects();
            if restarts {
                rig.restart();
            }
            assert_eq!(three_gateways(rig, &own).await, before);
        }
        rig.assert_idle().await;
        assert_eq!(rig.writes_since(writes), [""; 0]);
    });
}

#[test]
fn a_gateway_that_vanishes_is_retained_whatever_its_policy() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.apply("gw", json!({"publicIpPrefixReclaimPolicy": "Delete"}));
        rig.serving("gw", 1).await;
        rig.api.lock().remove_all(&[GATEWAYS]);
        rig.assert_idle().await;
        assert_eq!((rig.retained().len(), rig.api.lock().list(MACHINES).count()), (1, 0));
    });
}

#[test]
fn with_either_child_or_the_records_lost_the_gateways_status_never_changes() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        rig.apply("gw", json!({}));
        rig.serving("gw", 2).await;
        rig.assert_idle().await;
        let before = rig.gateway("gw").unwrap();
        for plural in [BALANCERS, MACHINES, "configmaps"] {
            rig.api.lock().remove_all(&[plural]);
            rig.assert_idle().await;
            assert_eq!((rig.gateway("gw").unwrap(), rig.summaries().len()), (before.clone(), 1), "{plural}");
        }
    });
}

#[test]
fn a_rebuilt_cluster_lists_the_prefixes_and_each_gateway_gets_the_one_that_it_had_last() {
    both_ways(async |rig| {
        with_lasting_group(rig);
        let pool = rig.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        let mut addresses = String::new();
        for size in [30, 29, 31, 29] {
            rig.apply("gw", json!({"publicIpPrefixSize": size}));
            addresses = rig.serving("gw", 2).await.addresses;
        }
        rig.assert_idle().await;
        rig.stop();
        rig.outsider(Method::DELETE, &pool.scale_set_id(), Value::Null);

        let mut new = another_cluster(rig, "blue", 2);
        new.until("gw", |_| new.retained().len() == 3).await;
        new.stop();
        new.lose_objects();
        // Not even another prefix group hides them from an identity that may look there.
        new.settings.prefix_group = None;
        new.restart();
        new.apply("gw", json!({}));
        assert_eq!(new.serving("gw", 2).await.addresses, addresses);
        assert_eq!(new.ids(Kind::Prefix).len(), 3);
    });
}

#[test]
fn no_prefix_is_made_while_the_old_one_might_be_hidden() {
    both_ways(async |rig| {
        with_lasting_group(rig);
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.withhold(&["publicIPPrefixes/read"]);
        rig.apply("gw", json!({}));
        rig.reason("gw", Stage::AzureSynced, "AuthorizationFailed").await;
        rig.assert_idle().await;
        assert!(rig.writes().is_empty());
    });
}

#[test]
fn clusters_that_share_a_group_keep_to_their_own_prefixes_even_from_a_restored_backup() {
    both_ways(async |rig| {
        with_lasting_group(rig);
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        rig.apply("gw", json!({}));
        let blue = rig.serving("gw", 2).await;
        let prefix = &blue.claimed_prefixes[0];

        let mut green = another_cluster(rig, "green", 2);
        green.stop();
        let records =
            Vec::from_iter(rig.api.lock().list("configmaps").map(|(at, map)| (at.clone(), map.clone())));
        records.into_iter().for_each(|(at, map)| green.api.lock().put(at, map));
        green.restart();
        // The fake API server would give it the UID of the other cluster's.
        green.apply("gw", json!({"gatewayNodepoolName": "none"}));
        green.reason("gw", Stage::Accepted, "PoolNotFound").await;
        green.prune("gw").await;
        green.apply("gw", json!({}));
        assert_ne!(green.serving("gw", 2).await.addresses, blue.addresses);
        green.apply("gw.thief", json!({"publicIpPrefixId": prefix}));
        assert!(green.reason("gw.thief", Stage::Accepted, "PrefixNotAllowed").await.contains("cluster blue"));
        sleep(UNDO_PERIOD + CYCLE * 3).await;
        assert_eq!((rig.record("gw"), green.retained()), (blue.clone(), vec![]));
    });
}

#[test]
fn clusters_with_one_id_share_a_prefix_name_each_other_when_it_is_full_and_release_none_in_use() {
    simulate(async {
        let mut blue = Rig::new(Switches::default());
        with_lasting_group(&mut blue);
        let pool = blue.add_pool(Pool::for_lab(PoolKind::Uniform, 4));
        blue.apply("gw", json!({"publicIpPrefixReclaimPolicy": "Delete"}));
        let addresses = blue.serving("gw", 4).await.addresses;

        let green = another_cluster(&blue, "BLUE", 2);
        green.until("gw", |_| green.retained().len() == 1).await;
        assert!(green.release(&green.retained()[0].0).await.unwrap().contains("aks-gwpool"));
        green.apply("gw", json!({}));
        for stage in [Stage::Addresses, Stage::Machines] {
            let message = green.reason("gw", stage, "PrefixShared").await;
            let parts = ["4 of the 4", &pool.scale_set_name().unwrap(), seed::GROUP, "2 machines"];
            assert!(
                parts.iter().all(|part| message.to_lowercase().contains(&part.to_lowercase())),
                "{message}"
            );
        }
        blue.resize(&pool, 2);
        assert_eq!(green.serving("gw", 2).await.addresses, addresses);
        green.assert_idle().await;

        blue.prune("gw").await;
        assert_eq!((blue.retained().len(), green.serving("gw", 2).await.addresses), (1, addresses));
    });
}

#[test]
fn a_rename_takes_seconds_and_another_namespace_needs_consent() {
    for_each_kind(async |rig, _| {
        rig.apply("team.old", json!({}));
        let before = rig.serving("team.old", 2).await;
        let (prefix, writes) = (managed_prefix("team.old"), rig.writes().len());
        let heir = json!({"publicIpPrefixId": prefix});
        rig.apply("team.new", heir.clone());
        assert!(rig.reason("team.new", Stage::Accepted, "PrefixInUse").await.contains("team/team.old"));
        let pruned = Instant::now();
        rig.prune("team.old").await;
        assert_eq!(rig.serving("team.new", 2).await, before);
        assert!(pruned.elapsed() < Duration::from_secs(5));

        rig.apply("other.gw", heir);
        rig.prune("team.new").await;
        assert!(rig.reason("other.gw", Stage::Accepted, "PrefixNotAllowed").await.contains(CONSENT));
        rig.outsider(Method::PATCH, &prefix, json!({"tags": {CONSENT: "first; Other ,last"}}));
        assert_eq!(rig.serving("other.gw", 2).await, before);
        rig.assert_idle_soon().await;
        assert_eq!(rig.writes_since(writes), ["PUT publicIPPrefixes"; 2]);

        // It is the heir's own now, and no longer the first owner's.
        rig.lose_objects();
        rig.restart();
        ["team.old", "other.gw"].iter().for_each(|name| rig.apply(name, json!({})));
        assert_eq!(rig.serving("other.gw", 2).await.addresses, before.addresses);
        assert_ne!(rig.serving("team.old", 2).await.addresses, before.addresses);
    });
}

#[test]
fn private_addresses_are_inherited_by_annotation_and_the_claim_policy_consents_to_another_namespace() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        let inherit = |rig: &Rig, name: &str, from: &str| {
            rig.apply(name, private());
            rig.annotate(name, "static-egress.io/inherit-from", from);
        };
        rig.apply("team.old", private());
        let before = rig.serving("team.old", 2).await;
        inherit(rig, "team.new", "team.typo");
        rig.reason("team.new", Stage::Accepted, "NothingToInherit").await;
        inherit(rig, "team.new", " team.old ");
        rig.reason("team.new", Stage::Accepted, "AddressesInUse").await;
        rig.prune("team.old").await;
        assert_eq!(rig.serving("team.new", 2).await, before);

        rig.prune("team.new").await;
        inherit(rig, "other.gw", "team/team.new");
        rig.reason("other.gw", Stage::Accepted, "NotAllowed").await;
        rig.policy =
            json!([{"namespaces": ["other"], "pools": ["*"], "prefixes": ["team/team.new"]}]).to_string();
        rig.restart();
        assert_eq!(rig.serving("other.gw", 2).await, before);

        rig.assert_idle_soon().await;
        rig.lose_objects();
        rig.restart();
        rig.apply("other.gw", private());
        assert_eq!(rig.serving("other.gw", 2).await, before);
    });
}

#[test]
fn a_release_is_refused_for_an_address_in_use_and_does_not_take_effect_later() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.apply("gw", json!({}));
        rig.serving("gw", 1).await;
        let record = rig.summaries().pop_first().unwrap().0;
        assert!(rig.release(&record).await.unwrap().contains("gw/gw"));
        rig.prune("gw").await;
        rig.restart();
        rig.assert_idle().await;

        // The gateway comes back while no controller runs.
        rig.stop();
        rig.ask_to_release(&record);
        rig.apply("gw", json!({}));
        rig.restart();
        rig.serving("gw", 1).await;
        rig.prune("gw").await;
        rig.assert_idle().await;
        assert_eq!(rig.release(&record).await, None);
        rig.until("gw", |_| rig.summaries().is_empty() && rig.ids(Kind::Prefix).is_empty()).await;
    });
}

#[test]
fn a_prefix_that_is_moved_to_another_group_is_followed_and_one_that_is_deleted_is_not_replaced() {
    both_ways(async |rig| {
        let pool = rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        rig.apply("gw", json!({}));
        let addresses = rig.serving("gw", 1).await.addresses;
        rig.stop();
        let moved = managed_prefix("gw").replace(seed::GROUP, seed::PREFIX_GROUP);
        rig.cloud.lock().store.move_resource(&managed_prefix("gw"), &moved);
        let writes = rig.writes().len();
        with_lasting_group(rig);
        let record = rig
            .until("gw", |record| record.claimed_prefixes == [moved.clone()] && record.holds(Stage::Machines))
            .await;
        assert_eq!((record.addresses, record.profiles.len(), rig.writes().len()), (addresses, 1, writes));

        rig.stop();
        rig.outsider(Method::DELETE, &pool.scale_set_id(), Value::Null);
        rig.outsider(Method::DELETE, &moved, Value::Null);
        rig.add_pool(pool);
        rig.restart();
        rig.reason("gw", Stage::Accepted, "PrefixNotFound").await;
        assert!(rig.ids(Kind::Prefix).is_empty());
        rig.prune("gw").await;
        rig.apply("gw", json!({}));
        rig.serving("gw", 1).await;
    });
}

#[test]
fn the_prefix_that_served_last_comes_back_after_an_edit_was_called_off_or_a_larger_one_was_taken() {
    both_ways(async |rig| {
        rig.add_pool(Pool::for_lab(PoolKind::Uniform, 1));
        let after_a_prune = async |spec: Value| {
            rig.prune("team.gw").await;
            rig.apply("team.gw", spec);
            rig.until("team.gw", |record| record.holds(Stage::Machines)).await.addresses
        };
        rig.apply("team.gw", json!({}));
        rig.apply("team.next", json!({"publicIpPrefixSize": 29}));
        let [old, new] = [rig.serving("team.gw", 1).await, rig.serving("team.next", 1).await];
        rig.prune("team.next").await;
        rig.nodes.send_modify(|nodes| nodes.absent = Some("gwpool"));
        rig.apply("team.gw", json!({"publicIpPrefixId": managed_prefix("team.next")}));
        rig.assert_idle_soon().await;
        rig.apply("team.gw", json!({}));
        rig.assert_idle_soon().await;
        rig.nodes.send_modify(|nodes| nodes.absent = None);
        assert_eq!(after_a_prune(json!({})).await, old.addresses);

        let size = old.addresses.parse::<ipnet::Ipv4Net>().unwrap().prefix_len();
        rig.apply(
            "team.gw",
            json!({"publicIpPrefixId": managed_prefix("team.next"), "publicIpPrefixSize": size}),
        );
        rig.serving("team.gw", 1).await;
        assert_eq!(after_a_prune(json!({"publicIpPrefixSize": size})).await, new.addresses);
    });
}

#[test]
fn a_new_cluster_id_is_put_only_on_prefixes_that_are_this_clusters_alone() {
    simulate(async {
        let blue = Rig::new(Switches::default());
        blue.add_pool(Pool::for_lab(PoolKind::Uniform, 2));
        for name in ["shared", "unused"] {
            blue.apply(name, json!({}));
            blue.serving(name, 2).await;
        }
        blue.prune("unused").await;
        sleep(UNDO_PERIOD + CYCLE * 5).await;
        let mut green = another_cluster(&blue, "blue", 1);
        for name in ["shared", "alone"] {
            green.apply(name, json!({}));
            green.serving(name, 1).await;
        }
        green.assert_idle_soon().await;

        "green".clone_into(&mut green.settings.cluster.id);
        green.restart();
        green.assert_idle_soon().await;
        let tag = |id: String| blue.get(&id)["tags"]["static-egress-cluster"].clone();
        let alone = green.record("alone").claimed_prefixes.remove(0);
        assert_eq!(
            [managed_prefix("shared"), managed_prefix("unused"), alone].map(tag),
            ["blue", "blue", "green"]
        );
        assert_eq!(green.retained(), []);
    });
}

#[test]
fn after_losing_its_records_a_gateway_gets_its_prefix_out_of_a_pool_that_has_no_gateway_any_more() {
    for kind in [PoolKind::Uniform, PoolKind::Flex, PoolKind::Vms] {
        both_ways(async |rig| {
            rig.add_pool(Pool::for_lab(kind, 4));
            rig.add_pool(Pool::new(PoolKind::Uniform, "other", 4));
            rig.apply("gw", json!({}));
            let addresses = rig.serving("gw", 4).await.addresses;

            rig.stop();
            rig.lose_objects();
            rig.apply("gw", json!({"gatewayNodepoolName": "other"}));
            rig.restart();
            let moved = rig.serving("gw", 4).await;
            assert!(moved.machines.iter().all(|machine| machine.name.contains("other")));
            assert_eq!(moved.addresses, addresses);
            rig.assert_idle_soon().await;
        });
    }
}
