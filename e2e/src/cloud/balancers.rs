//! Load balancers.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::nics::{backend_pools, ip_configurations};
use super::wire::{
    Refusal, ancestor, children_mut, id_of, is_within, items, last_name, named, references, remove, same,
    text,
};
use super::{Cloud, Kind};

const FRONTENDS: &str = "frontendIPConfigurations";
const BACKENDS: &str = "backendAddressPools";
const RULES: &str = "loadBalancingRules";
const CHILDREN: [&str; 7] =
    [FRONTENDS, BACKENDS, RULES, "probes", "inboundNatRules", "outboundRules", "inboundNatPools"];
const MAX_RULES_PER_NIC: usize = 300;

pub fn is_internal(balancer: &Value) -> bool {
    items(&balancer["properties"][FRONTENDS])
        .iter()
        .any(|frontend| frontend["properties"]["subnet"].is_object())
}

impl Cloud {
    pub(super) fn prepare_balancer(&self, id: &str, old: &Value, body: &mut Value) -> Result<(), Refusal> {
        if body["sku"].is_null() {
            body["sku"] = json!({"name": "Basic", "tier": "Regional"});
        }
        if !old.is_null() && !same(text(&old["sku"]["name"]), text(&body["sku"]["name"])) {
            return Err(Refusal::new(400, "LoadBalancerSkuCannotBeChanged", "The sku cannot be changed."));
        }
        for kind in CHILDREN {
            let mut names = BTreeSet::new();
            for child in children_mut(body, kind) {
                let name = text(&child["name"]).to_owned();
                if name.is_empty() || !names.insert(name.to_lowercase()) {
                    return Err(Refusal::new(
                        400,
                        "InvalidRequestFormat",
                        format!("Each of {kind} needs a name of its own."),
                    ));
                }
                let mut properties =
                    child["properties"].as_object().cloned().map_or(json!({}), Value::Object);
                ["backendIPConfigurations", RULES, "provisioningState"]
                    .iter()
                    .for_each(|derived| remove(&mut properties, derived));
                child["properties"] = properties;
                child["id"] = json!(format!("{id}/{kind}/{name}"));
                child["type"] = json!(format!("Microsoft.Network/loadBalancers/{kind}"));
                remove(child, "etag");
            }
        }
        let count = |kind: &str| items(&body["properties"][kind]).len();
        if count(FRONTENDS) == 0 && CHILDREN.iter().any(|kind| count(kind) > 0) {
            let code = "LoadBalancerWithoutFrontendIPCantHaveChildResources";
            return Err(Refusal::new(
                self.switches.conflict_status(),
                code,
                "The load balancer needs a frontend.",
            ));
        }
        if count(FRONTENDS) > 600 || count(RULES) > 1500 {
            return Err(Refusal::new(
                400,
                "LoadBalancerLimitReached",
                "At most 600 frontends and 1500 rules are allowed.",
            ));
        }
        self.address_frontends(old, body)?;
        fill_defaults(body)?;
        self.check_rules(id, body)?;
        self.check_pools_are_free(id, body)
    }

    fn address_frontends(&self, old: &Value, body: &mut Value) -> Result<(), Refusal> {
        let mut taken = self.private_addresses();
        for frontend in children_mut(body, FRONTENDS) {
            let previous = named(&old["properties"][FRONTENDS], text(&frontend["name"]));
            if previous.is_some_and(|previous| previous["zones"] != frontend["zones"]) {
                return Err(Refusal::new(
                    400,
                    "ResourceAvailabilityZonesCannotBeModified",
                    "A frontend's zones cannot be changed.",
                ));
            }
            let properties = &mut frontend["properties"];
            if properties["subnet"].is_object() {
                self.assign_private_address(
                    properties,
                    previous.map(|previous| &previous["properties"]),
                    &mut taken,
                )?;
            } else if self.store.get(id_of(&properties["publicIPAddress"])).is_none() {
                return Err(Refusal::dangling(id_of(&properties["publicIPAddress"])));
            }
        }
        Ok(())
    }

    fn check_rules(&self, id: &str, body: &Value) -> Result<(), Refusal> {
        let children: Vec<_> = CHILDREN.iter().flat_map(|kind| items(&body["properties"][kind])).collect();
        let known: BTreeSet<_> = children.iter().map(|child| id_of(child).to_lowercase()).collect();
        let mut linked = children.iter().flat_map(|child| references(child));
        if let Some(missing) =
            linked.find(|link| is_within(link, id) && !known.contains(&link.to_lowercase()))
        {
            let refusal = Refusal::dangling(missing);
            let is_frontend = is_within(missing, &format!("{id}/{FRONTENDS}"));
            return Err(if is_frontend { self.switches.guessed(refusal) } else { refusal });
        }
        let refuse =
            |code: &str, message: &str| Err(Refusal::new(self.switches.conflict_status(), code, message));
        let rules = items(&body["properties"][RULES]);
        let (mut fronts, mut backs) = (BTreeSet::new(), BTreeSet::new());
        for rule in rules.iter().map(|rule| &rule["properties"]) {
            let (protocol, frontend) =
                (text(&rule["protocol"]).to_lowercase(), id_of(&rule["frontendIPConfiguration"]));
            if !matches!(protocol.as_str(), "tcp" | "udp" | "all")
                || !is_within(frontend, id)
                || !rule["frontendPort"].is_u64()
            {
                return Err(Refusal::invalid("A rule needs a protocol, a frontend and a port."));
            }
            let scope = if self.switches.unverified.ports_unique_per_balancer { "" } else { frontend };
            if !fronts.insert((scope.to_lowercase(), protocol.clone(), rule["frontendPort"].as_u64())) {
                return refuse(
                    "RulesUseSameFrontendPortProtocolAndIPConfig",
                    "Two rules use the same frontend port.",
                );
            }
            let backend = id_of(&rule["backendAddressPool"]).to_lowercase();
            if rule["enableFloatingIP"] != true
                && !backs.insert((backend, protocol, rule["backendPort"].as_u64()))
            {
                return refuse(
                    "RulesOfSameLoadBalancerTypeUseSameBackendPortProtocolAndIPConfig",
                    "Two rules use the same backend port.",
                );
            }
        }
        for pool in items(&body["properties"][BACKENDS]) {
            if rules
                .iter()
                .filter(|rule| same(id_of(&rule["properties"]["backendAddressPool"]), id_of(pool)))
                .count()
                > MAX_RULES_PER_NIC
            {
                return refuse(
                    "LoadBalancerRuleCountLimitReachedForNic",
                    "At most 300 rules may reach a NIC.",
                );
            }
        }
        Ok(())
    }

    /// For every backend pool that `body` would remove.
    pub(super) fn check_pools_are_free(&self, id: &str, body: &Value) -> Result<(), Refusal> {
        let is_removed = |pool: &str| {
            is_within(pool, id) && named(&body["properties"][BACKENDS], last_name(pool)).is_none()
        };
        for user in self.store.iter() {
            let code = match user.kind {
                Kind::ScaleSet | Kind::Instance | Kind::InstanceNic => {
                    "LoadBalancerInUseByVirtualMachineScaleSet"
                }
                Kind::Nic if self.switches.unverified.nics_hold_their_pool => {
                    "InUseBackendAddressPoolCannotBeDeleted"
                }
                _ => continue,
            };
            if let Some(pool) = references(&user.body).into_iter().find(|pool| is_removed(pool)) {
                let message = format!("{pool} is in use by {}.", user.id());
                let refusal = Refusal::new(self.switches.conflict_status(), code, message);
                return Err(if user.kind == Kind::Nic { self.switches.guessed(refusal) } else { refusal });
            }
        }
        Ok(())
    }

    pub(super) fn backend_pool_exists(&self, id: &str) -> bool {
        let balancer = self.store.get(ancestor(id, 8));
        balancer.is_some_and(|balancer| {
            items(&balancer.properties()[BACKENDS]).iter().any(|pool| same(id_of(pool), id))
        })
    }

    pub(super) fn drop_dangling_memberships(&mut self) {
        let is_dangling =
            |configuration: &Value| backend_pools(configuration).any(|pool| !self.backend_pool_exists(pool));
        let nics =
            self.store.all(Kind::Nic).filter(|nic| ip_configurations(&nic.body).iter().any(is_dangling));
        for mut nic in nics.map(|nic| nic.body.clone()).collect::<Vec<_>>() {
            for configuration in children_mut(&mut nic, "ipConfigurations") {
                if let Some(pools) =
                    configuration["properties"]["loadBalancerBackendAddressPools"].as_array_mut()
                {
                    pools.retain(|pool| self.backend_pool_exists(id_of(pool)));
                }
            }
            self.store.put_applied(id_of(&nic), Kind::Nic, nic.clone());
        }
    }

    pub(super) fn render_balancer(&self, body: &mut Value) {
        let (etag, state) = (body["etag"].clone(), body["properties"]["provisioningState"].clone());
        let mut users: BTreeMap<(String, &str), Vec<Value>> = BTreeMap::new();
        let mut note = |used: &str, field, user: &Value| {
            users.entry((used.to_lowercase(), field)).or_default().push(json!({"id": user["id"]}))
        };
        for rule in items(&body["properties"][RULES]) {
            for link in ["frontendIPConfiguration", "backendAddressPool", "probe"] {
                note(id_of(&rule["properties"][link]), RULES, rule);
            }
        }
        for member in self.store.nics().flat_map(|nic| ip_configurations(&nic.applied)) {
            backend_pools(member).for_each(|pool| note(pool, "backendIPConfigurations", member));
        }
        for kind in CHILDREN {
            for child in children_mut(body, kind) {
                child["etag"] = etag.clone();
                child["properties"]["provisioningState"] = state.clone();
                for field in [RULES, "backendIPConfigurations"] {
                    if let Some(list) = users.remove(&(id_of(child).to_lowercase(), field)) {
                        child["properties"][field] = list.into();
                    }
                }
            }
        }
    }
}

fn fill_defaults(body: &mut Value) -> Result<(), Refusal> {
    let fill = |child: &mut Value, defaults: Value| {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if child["properties"][key].is_null() {
                child["properties"][key] = value.clone();
            }
        }
    };
    for rule in children_mut(body, RULES) {
        fill(
            rule,
            json!({
                "enableFloatingIP": false, "idleTimeoutInMinutes": 4, "enableDestinationServiceEndpoint": false, "enableTcpReset": false,
                "allowBackendPortConflict": false, "loadDistribution": "Default", "disableOutboundSnat": false,
            }),
        );
    }
    for probe in children_mut(body, "probes") {
        fill(probe, json!({"intervalInSeconds": 15, "numberOfProbes": 1, "probeThreshold": 1}));
        let properties = &probe["properties"];
        let lacks_path =
            same(text(&properties["protocol"]), "Http") && !text(&properties["requestPath"]).starts_with('/');
        if lacks_path || !properties["port"].is_u64() || properties["intervalInSeconds"].as_u64() < Some(5) {
            return Err(Refusal::invalid(
                "A probe needs a port, a path if it is HTTP, and an interval of at least 5 seconds.",
            ));
        }
    }
    Ok(())
}
