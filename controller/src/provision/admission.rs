//! Whether a pool can serve each of its placements. A refusal comes before any write for that
//! placement, and leaves what it already has.

use egress_common::api::Reason;
use egress_common::conditions::Verdict;
use serde_json::Value;

use super::balancer::PORTS;
use super::placement::{Placement, Prefix, Role, Site};
use super::pool::{Carrier, PREFIX_SIZE_TAG};
use super::world::World;
use super::{Node, balancer, outbound};
use crate::azure::Config;
use crate::azure::json::{self, items, says, text};

/// Keeps a node out of the cloud provider's load balancers. It has no effect on ours.
const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

const MAX_ADDRESSES_PER_NIC: usize = 256;
const MAX_RULES_PER_NIC: usize = 300;
const MAX_RULES_PER_BALANCER: usize = 1500;

/// What a pool is to do for a placement.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Serve,
    /// It is retained: leave its machines and its rule as they are.
    Keep,
    /// Remove it from the pool.
    Release,
    /// Write nothing for it, for the reason given.
    Hold(Verdict),
}

pub fn admit(config: &Config, world: &World, nodes: &[Node], placement: &Placement, room: &mut Room) -> Fate {
    let Some(site) = placement.site.as_ref().filter(|_| !placement.is_leaving()) else {
        return Fate::Release;
    };
    if placement.role == Role::Retained {
        return Fate::Keep;
    }
    let mut check = || {
        check_pool(world, nodes, site)?;
        check_balancers(world)?;
        if let Some(prefix) = &placement.prefix {
            check_outbound(world, placement)?;
            check_prefix(config, world, placement, prefix)?;
        }
        room.take(world, site)
    };
    check().map_or_else(Fate::Hold, |()| Fate::Serve)
}

fn check_pool(world: &World, nodes: &[Node], site: &Site) -> Result<(), Verdict> {
    let pool = &world.pool;
    if !pool.exists {
        return Err(Verdict::no(
            Reason::PoolNotFound,
            "The gateway's pool has been deleted. Create it again, or choose another.",
        ));
    }
    let is_gateway_pool = pool.tagged_for_gateways
        || pool.members.iter().any(|member| member.node(nodes).is_some())
        || !pool.unclear.is_empty()
        || has_rule(world, site);
    if !is_gateway_pool {
        let message = format!(
            "None of the pool's nodes is labelled kubeegressgateway.azure.com/mode=true, and it has no {PREFIX_SIZE_TAG} tag. Label the pool and give it a node, or choose a gateway pool."
        );
        return Err(Verdict::no(Reason::NotAGatewayPool, message));
    }
    Ok(())
}

pub fn check_balancers(world: &World) -> Result<(), Verdict> {
    let ours = world.backend_pool.root();
    for (id, balancer) in &world.balancers {
        let name = id.name();
        let frontends = items(&balancer["properties"]["frontendIPConfigurations"]);
        let internal = frontends.iter().any(|frontend| frontend["properties"]["subnet"].is_object());
        let (reason, message) = if !says(&balancer["sku"]["name"], "Standard") {
            (
                Reason::BasicLoadBalancer,
                format!(
                    "The load balancer {name} is not Standard, and gateways need a Standard one on all their machines. Upgrade it."
                ),
            )
        } else if *id == ours && !internal && !frontends.is_empty() {
            (
                Reason::PublicLoadBalancer,
                format!(
                    "The load balancer {name} is public. Give gatewayLoadBalancerName a name of its own."
                ),
            )
        } else if *id != ours && internal {
            (
                Reason::AnotherInternalLoadBalancer,
                format!(
                    "The pool is in the internal load balancer {name}, and Azure allows only one. Give the pool the node label {EXCLUDE_LABEL}=true, so that the cloud provider leaves it out. If it stays in, replace it with a pool that has the label from the start."
                ),
            )
        } else {
            continue;
        };
        return Err(Verdict::no(reason, message));
    }
    Ok(())
}

/// An unreadable route table stops no gateway that has a prefix here, since its traffic may be flowing.
fn check_outbound(world: &World, placement: &Placement) -> Result<(), Verdict> {
    let is_established = !placement.is_tentative() && placement.range().is_some();
    let unknown = || outbound::unreadable_table(world).filter(|_| !is_established);
    outbound::obstacle(world, &placement.observed).or_else(unknown).map_or(Ok(()), Err)
}

fn check_prefix(
    config: &Config,
    world: &World,
    placement: &Placement,
    prefix: &Prefix,
) -> Result<(), Verdict> {
    let id = &prefix.id;
    if let Some(error) = world.forbidden_prefixes.get(id) {
        return Err(error.verdict());
    }
    let Some(found) = world.prefixes.get(id) else {
        let message = match placement.range() {
            _ if prefix.named && !prefix.managed => {
                format!("There is no prefix {id}. Check publicIpPrefixId.")
            }
            None if prefix.managed => return Ok(()),
            _ => format!(
                "The prefix {id} ({}) has been deleted or moved. If it was moved, set publicIpPrefixId to its new id. For other addresses, delete the gateway and apply it again.",
                placement.addresses
            ),
        };
        return Err(Verdict::no(Reason::PrefixNotFound, message));
    };
    let unusable =
        |why: String| Err(Verdict::no(Reason::PrefixUnusable, format!("The prefix {} {why}.", id.name())));
    let length = found["properties"]["prefixLength"].as_u64().unwrap_or_default();
    let asked = prefix.asked_size.filter(|size| *size != 0 && prefix.named && placement.is_tentative());
    let (sku, tier) = (text(&found["sku"]["name"]), text(&found["sku"]["tier"]));
    if !sku.eq_ignore_ascii_case("Standard") {
        unusable(format!("has the SKU {sku}, but machines can use only Standard"))
    } else if tier.eq_ignore_ascii_case("Global") {
        unusable("has the tier Global, but machines can use only Regional".to_owned())
    } else if !says(&found["location"], &config.location) {
        unusable(format!("is in {}, but the pool is in {}", text(&found["location"]), config.location))
    } else if says(&found["properties"]["publicIPAddressVersion"], "IPv6") {
        unusable("must be IPv4".to_owned())
    } else if let Some(asked) = asked.filter(|asked| u64::from(*asked) < length) {
        unusable(format!(
            "is a /{length}, which is smaller than the /{asked} that publicIpPrefixSize asks for"
        ))
    } else {
        Ok(())
    }
}

fn rules(world: &World) -> &[Value] {
    world.balancer().map_or(&[], |found| items(&found["properties"]["loadBalancingRules"]))
}

pub fn has_rule(world: &World, site: &Site) -> bool {
    json::named(rules(world), &site.names.load_balancer_rule)
        .is_some_and(|rule| balancer::rule_uses(rule, &world.backend_pool))
}

/// How much more Azure's limits allow. What a gateway already has, it keeps.
pub struct Room {
    /// For each of the pool's carriers.
    addresses: Vec<usize>,
    pool_rules: usize,
    balancer_rules: usize,
    ports: usize,
}

impl Room {
    pub fn measure(world: &World) -> Self {
        let free =
            |carrier: &Carrier| MAX_ADDRESSES_PER_NIC.saturating_sub(carrier.ip_configurations().len());
        let pool_rules =
            rules(world).iter().filter(|rule| balancer::rule_uses(rule, &world.backend_pool)).count();
        let frontend = world.backend_pool.root().child("frontendIPConfigurations", world.backend_pool.name());
        let on_frontend =
            |rule: &&Value| json::refers_to(&rule["properties"]["frontendIPConfiguration"], &frontend);
        let ports = rules(world)
            .iter()
            .filter(on_frontend)
            .filter_map(balancer::port_of)
            .filter(|port| PORTS.contains(port));
        Self {
            ports: PORTS.len().saturating_sub(ports.count()),
            addresses: world.pool.carriers().map(free).collect(),
            pool_rules: MAX_RULES_PER_NIC.saturating_sub(pool_rules),
            balancer_rules: MAX_RULES_PER_BALANCER.saturating_sub(rules(world).len()),
        }
    }

    fn take(&mut self, world: &World, site: &Site) -> Result<(), Verdict> {
        let needed =
            world.pool.carriers().map(|carrier| usize::from(!carrier.has(&site.names.ip_configuration)));
        let left: Option<Vec<_>> =
            self.addresses.iter().zip(needed).map(|(free, needed)| free.checked_sub(needed)).collect();
        let rule = usize::from(!has_rule(world, site));
        if self.balancer_rules < rule {
            let message = format!(
                "The load balancer, which all pools share, has reached its limit of {MAX_RULES_PER_BALANCER} rules. Delete a gateway."
            );
            return Err(Verdict::no(Reason::LimitReached, message));
        }
        let limits = [
            (left.is_none(), format!("{MAX_ADDRESSES_PER_NIC} addresses on a NIC")),
            (self.pool_rules < rule, format!("{MAX_RULES_PER_NIC} load balancer rules for a NIC")),
            (self.ports < rule, format!("the ports {} to {}", PORTS.start(), PORTS.end())),
        ];
        if let Some((_, limit)) = limits.iter().find(|(reached, _)| *reached) {
            return Err(Verdict::no(
                Reason::LimitReached,
                format!("The pool has reached its limit of {limit}. Delete a gateway, or use another pool."),
            ));
        }
        self.addresses = left.unwrap_or_default();
        self.pool_rules -= rule;
        self.ports -= rule;
        self.balancer_rules -= rule;
        Ok(())
    }
}
