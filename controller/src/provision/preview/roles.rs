//! Whether the identity can sign in, and may do what these pools and gateways will need.

use std::collections::{BTreeMap, BTreeSet};

use egress_common::api::Reason;
use egress_common::conditions::Condition;
use egress_common::review::Finding;
use serde_json::Value;

use super::lockdown;
use crate::azure::{Arm, Config, Error, Permissions, ResourceId, json};
use crate::provision::Settings;
use crate::provision::goal::Goal;
use crate::provision::pool::{NicConfig, Shape};
use crate::provision::snapshot::Snapshot;

const IDENTITY: &str = "identity";
const SUBNET: &str = "subnet";
const ROLES: &str = "roles";

const SETS: &str = "Microsoft.Compute/virtualMachineScaleSets";
const BALANCERS: &str = "Microsoft.Network/loadBalancers";
const PREFIXES: &str = "Microsoft.Network/publicIPPrefixes";
const SUBNETS: &str = "Microsoft.Network/virtualNetworks/subnets";
const OWN: [&str; 4] = ["read", "write", "delete", JOIN];
const JOIN: &str = "join/action";
/// A write needs a right on each of these that its body names, even if that part is unchanged.
const JOINED: [(&str, &str, &str); 7] = [
    ("subnet", SUBNETS, JOIN),
    ("networkSecurityGroup", "Microsoft.Network/networkSecurityGroups", JOIN),
    (
        "applicationSecurityGroups",
        "Microsoft.Network/applicationSecurityGroups",
        "joinIpConfiguration/action",
    ),
    ("loadBalancerBackendAddressPools", BALANCERS, "backendAddressPools/join/action"),
    ("loadBalancerInboundNatRules", BALANCERS, "inboundNatRules/join/action"),
    ("loadBalancerInboundNatPools", BALANCERS, "inboundNatPools/join/action"),
    ("healthProbe", BALANCERS, "probes/join/action"),
];

/// Actions, by the narrowest scope on which they can be granted.
#[derive(Default)]
pub struct Needs {
    actions: BTreeMap<ResourceId, BTreeSet<String>>,
    has_balancer: bool,
    frontend_subnets: BTreeSet<ResourceId>,
}

impl Needs {
    fn need(&mut self, scope: &ResourceId, kind: &str, verbs: &[&str]) {
        self.actions
            .entry(scope.clone())
            .or_default()
            .extend(verbs.iter().map(|verb| format!("{kind}/{verb}")));
    }

    /// A pool without gateways is taken to get one with a prefix of ours.
    pub fn add(&mut self, config: &Config, settings: &Settings, snapshot: &Snapshot, goals: &[Goal]) {
        self.has_balancer |= snapshot.balancer().is_some();
        self.frontend_subnets.extend(config.frontend_subnet(snapshot.pool.subnet().as_ref()));
        snapshot.pool.nic_configs().for_each(|nic_config| self.add_nic_config(nic_config));
        let prefixes: Vec<_> = goals.iter().filter_map(Goal::prefix).collect();
        if goals.is_empty() || prefixes.iter().any(|prefix| prefix.managed) {
            self.need(&settings.prefix_group(config), PREFIXES, &OWN);
        }
        for prefix in &prefixes {
            match prefix.managed {
                true => self.need(&prefix.id.group(), PREFIXES, &OWN),
                false => self.need(&prefix.id, PREFIXES, &["read", JOIN]),
            }
        }
        let has_nics = snapshot.pool.nic_configs().any(|nic_config| nic_config.shape == Shape::Nic);
        if has_nics && (goals.is_empty() || !prefixes.is_empty()) {
            self.need(&config.group, "Microsoft.Network/publicIPAddresses", &OWN);
        }
    }

    /// What is read is left out: the pool has just been read.
    fn add_nic_config(&mut self, nic_config: &NicConfig) {
        match nic_config.shape {
            Shape::UniformModel | Shape::FlexibleModel => {
                self.need(&nic_config.id, SETS, &["write"]);
                self.need(&nic_config.id, "Microsoft.Compute/locations", &["operations/read"]);
            }
            Shape::Instance => self.need(&nic_config.id.root(), SETS, &["virtualMachines/write"]),
            Shape::Nic => {
                self.need(&nic_config.id.group(), "Microsoft.Network/networkInterfaces", &["write"])
            }
        }
        self.add_references(&nic_config.unchanged_body().unwrap_or_default());
    }

    fn add_references(&mut self, document: &Value) {
        for (field, kind, verb) in JOINED {
            let value = &document[field];
            for id in json::items(value).iter().chain([value]).filter_map(json::id_of) {
                self.need(&if kind == SUBNETS { id } else { id.root() }, kind, &[verb]);
            }
        }
        let fields = document.as_object().into_iter().flat_map(|fields| fields.values());
        fields.chain(json::items(document)).for_each(|inner| self.add_references(inner));
    }
}

pub async fn check(arm: &Arm, mut needs: Needs) -> Vec<Finding> {
    let (config, identity) = (&arm.config, arm.identity());
    // Any answer about the load balancer, a refusal too, shows that the token was accepted.
    if let Some(error) = arm.get::<()>(&config.balancer).await.err().filter(|error| error.status != Some(403))
    {
        let skipped = Finding::unknown(ROLES, "Not checked, because Azure cannot be read.");
        return vec![Finding::failed(IDENTITY, error.condition()), skipped];
    }
    let mut findings = vec![Finding::ok(IDENTITY, format!("Signed in as {identity}."))];

    let mut subnets = std::mem::take(&mut needs.frontend_subnets);
    if subnets.is_empty() {
        subnets.extend(config.frontend_subnet(None));
    }
    for subnet in subnets {
        findings.push(match arm.get::<()>(&subnet).await {
            Ok(Some(_)) => Finding::ok(SUBNET, format!("{} exists.", subnet.name())),
            Ok(None) => Finding::failed(
                SUBNET,
                Condition::no(Reason::SubnetNotFound, format!("There is no {subnet}.")),
            ),
            Err(error) => Finding::failed(SUBNET, error.condition()),
        });
        needs.need(&subnet, SUBNETS, &[JOIN]);
    }

    let balancer = if needs.has_balancer { config.balancer.clone() } else { config.balancer.group() };
    needs.need(&balancer, BALANCERS, &["read", "write", "delete", "backendAddressPools/join/action"]);
    needs.need(&balancer, "Microsoft.Network/locations", &["operations/read"]);
    findings.extend(lockdown::check(arm, &needs.actions).await);
    let mut known = BTreeMap::new();
    let before = findings.len();
    for (scope, actions) in needs.actions {
        match missing(arm, &mut known, &scope, actions).await {
            Ok(missing) if missing.is_empty() => {}
            Ok(missing) => {
                let message = format!("On {scope}, {identity} lacks {}.", Vec::from_iter(missing).join(", "));
                findings.push(Finding::failed(ROLES, Condition::no(Reason::AuthorizationFailed, message)));
            }
            Err(error) => findings.push(Finding::unknown(ROLES, error.to_string()).about(scope)),
        }
    }
    if findings.len() == before {
        findings
            .push(Finding::ok(ROLES, "The identity has every action that the pools which were read need."));
    }
    findings
}

/// Roles are mostly given on groups, so a resource itself is asked about only if its group falls short.
async fn missing(
    arm: &Arm,
    known: &mut BTreeMap<ResourceId, Result<Permissions, Error>>,
    scope: &ResourceId,
    mut actions: BTreeSet<String>,
) -> Result<BTreeSet<String>, Error> {
    for position in [scope.group(), scope.clone()] {
        if !actions.is_empty() && !known.contains_key(&position) {
            known.insert(position.clone(), Permissions::read(arm, &position).await);
        }
        match known.get(&position) {
            Some(Ok(permissions)) => actions.retain(|action| !permissions.allow(action)),
            Some(Err(error)) if position == *scope && !actions.is_empty() => return Err(error.clone()),
            _ => {}
        }
    }
    Ok(actions)
}
