//! Whether each pool is fit for gateways, also before it has any.

use std::collections::BTreeSet;

use egress_common::api::{PoolReference, Reason};
use egress_common::conditions::Verdict;
use egress_common::review::Finding;

use super::roles::Needs;
use crate::azure::{Arm, Collection, Error, Kind, ResourceId, json};
use crate::provision::discovery::{Discovery, Found};
use crate::provision::intent::Selector;
use crate::provision::pool::POOL_NAME_TAG;
use crate::provision::tenant::Tenant;
use crate::provision::world::World;
use crate::provision::{Node, Settings, admission, outbound};

const POOL: &str = "pool";
const BALANCER: &str = "load balancer";
const NAT: &str = "NAT gateway";
const ROUTES: &str = "routes";
const SIZE: &str = "prefix size";

pub fn check(pool: &PoolReference, world: &World, nodes: &[Node], tenants: &[Tenant]) -> Vec<Finding> {
    if !world.pool.exists {
        return Vec::new();
    }
    let mut findings = vec![labels(world, nodes)];
    findings.push(match admission::check_balancers(world) {
        Ok(()) => Finding::ok(BALANCER, "It is in no load balancer that conflicts with ours."),
        Err(why) => Finding::failed(BALANCER, why),
    });
    if tenants.is_empty() || tenants.iter().any(|tenant| tenant.prefix().is_some()) {
        findings.push(match outbound::nat_gateway(world) {
            None => Finding::ok(NAT, "Its subnet has none."),
            Some(why) => Finding::failed(NAT, why),
        });
        findings.push(routes(world));
        findings.push(prefix_size(world, tenants));
    }
    let name = pool.scale_set_id.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or(&pool.name);
    findings.into_iter().map(|finding| finding.about(name)).collect()
}

fn labels(world: &World, nodes: &[Node]) -> Finding {
    let running = || world.pool.members.iter().filter(|member| member.is_running());
    let strangers = running().filter(|member| member.node(nodes).is_none());
    let names: Vec<_> =
        strangers.filter_map(|member| Some(member.vm.as_ref()?.machine.name.as_str())).collect();
    let why = Verdict::no(
        Reason::NodeNotFound,
        format!("These machines have not joined the cluster as gateway nodes: {}.", names.join(", ")),
    );
    match (running().count(), names.len()) {
        (0, _) => Finding::failed(POOL, Verdict::no(Reason::NoMachines, "It has no running machine.")),
        (all, 0) => Finding::ok(POOL, format!("Each running machine is a gateway node ({all}).")),
        (all, missing) if missing < all => Finding::warning(POOL, why),
        _ => Finding::failed(POOL, why),
    }
}

fn routes(world: &World) -> Finding {
    if let Some(why) = outbound::default_route(world).or_else(|| outbound::unreadable_table(world)) {
        Finding::failed(ROUTES, why)
    } else if let Some(why) = outbound::narrower_routes(world) {
        Finding::warning(ROUTES, why)
    } else {
        Finding::ok(ROUTES, "No route table keeps its public traffic from the internet.")
    }
}

/// Judges the smallest prefix that the pool has or would get.
fn prefix_size(world: &World, tenants: &[Tenant]) -> Finding {
    let fitting = world.pool.fitting_prefix_length();
    let length = |tenant: &Tenant| {
        let existing = world.range(tenant.prefix_id()?).map(|range| range.prefix_len());
        existing.or(tenant.asked_length()).or(world.pool.prefix_length).or(Some(fitting))
    };
    let length = tenants
        .iter()
        .filter(|tenant| tenant.placement.is_live())
        .filter_map(length)
        .max()
        .or(world.pool.prefix_length)
        .unwrap_or(fitting);
    let (addresses, machines) = (1u64 << 32u8.saturating_sub(length), world.pool.members.len() as u64);
    let message = format!("A /{length} has {addresses} addresses, and the pool needs {machines}.");
    match addresses.cmp(&machines) {
        std::cmp::Ordering::Less => Finding::failed(SIZE, Verdict::no(Reason::PrefixTooSmall, message)),
        std::cmp::Ordering::Equal => Finding::warning(SIZE, Verdict::no(Reason::PrefixFull, message)),
        std::cmp::Ordering::Greater => Finding::ok(SIZE, message),
    }
}

/// The pools of the gateway nodes that are in none of `used`.
pub async fn check_unused(
    arm: &Arm,
    settings: &Settings,
    nodes: &[Node],
    used: &[&World],
    needs: &mut Needs,
) -> Vec<Finding> {
    let members = || used.iter().flat_map(|world| &world.pool.members);
    let is_unused = |node: &&Node| members().all(|member| member.node(std::slice::from_ref(*node)).is_none());
    let mut findings = Vec::new();
    let selectors = match select(arm, nodes.iter().filter(is_unused), &mut findings).await {
        Ok(selectors) => selectors,
        Err(error) => return vec![Finding::failed(POOL, error.verdict())],
    };
    for found in Discovery::default().find(arm, selectors).await.into_values() {
        match found {
            Found::Pool(pool) => match World::read(arm, &pool, BTreeSet::new(), &BTreeSet::new()).await {
                Ok(world) => {
                    needs.add(&arm.config, settings, &world, &[]);
                    findings.extend(check(&pool, &world, nodes, &[]));
                }
                Err(error) => findings.push(Finding::failed(POOL, error.verdict())),
            },
            Found::Nothing(why) => findings.push(Finding::failed(POOL, why)),
            Found::Unknown(error) => findings.push(Finding::failed(POOL, error.verdict())),
        }
    }
    findings
}

/// How a gateway would choose each node's pool.
async fn select(
    arm: &Arm,
    nodes: impl Iterator<Item = &Node>,
    findings: &mut Vec<Finding>,
) -> Result<BTreeSet<Selector>, Error> {
    let (mut selectors, mut vms) = (BTreeSet::new(), None);
    for node in nodes {
        let id = ResourceId::from_provider_id(&node.provider_id);
        let selector = match id {
            Some(id) if id.kind() == Some(Kind::Instance) => Some(Selector::ScaleSet(id.root())),
            Some(id) => {
                if vms.is_none() {
                    vms = Some(arm.list(Collection::Vms(arm.config.group.clone())).await?);
                }
                vms.iter().flatten().find(|vm| json::refers_to(vm, &id)).and_then(|vm| {
                    let set =
                        json::id_of(&vm["properties"]["virtualMachineScaleSet"]).map(Selector::ScaleSet);
                    set.or(json::tag(vm, POOL_NAME_TAG).map(|name| Selector::Name(name.trim().to_owned())))
                })
            }
            None => None,
        };
        if selector.is_none() {
            let message =
                format!("Its providerID leads to no scale set, and to no VM tagged {POOL_NAME_TAG}.");
            findings.push(Finding::unknown(POOL, message).about(&node.name));
        }
        selectors.extend(selector);
    }
    Ok(selectors)
}
