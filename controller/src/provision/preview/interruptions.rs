//! Whether a plan stops traffic that flows now. It judges the writes themselves, not why they were planned.

use egress_common::api::{Reason, VmProfile};
use egress_common::conditions::Verdict;
use egress_common::review::Finding;
use serde_json::json;

use crate::azure::json;
use crate::provision::placement::{Observed, Role};
use crate::provision::plan::{Action, Change};
use crate::provision::pool::{Carrier, Member};
use crate::provision::tenant::Tenant;
use crate::provision::world::World;

const TRAFFIC: &str = "traffic";

/// Fails if a machine that carries the gateway would stop. `after` is what would be stored.
pub fn check(world: &World, tenant: &Tenant, after: &Observed, changes: &[Change]) -> Option<Finding> {
    let name = tenant.ip_configuration();
    let lists = |profiles: &[VmProfile], member: &Member| {
        profiles.iter().any(|profile| profile.node_name.eq_ignore_ascii_case(&member.profile_name))
    };
    let carries =
        |carrier: &Carrier| carrier.has(name) && carrier.backend_pools().any(|id| id == world.backend_pool);
    let is_stopped = |member: &&Member| {
        lists(&tenant.placement.observed.profiles, member)
            && !member.primary_ip().is_some_and(|address| tenant.placement.has_vacated(&address.to_string()))
            && carries(&member.carrier)
            && (!lists(&after.profiles, member)
                || as_written(&member.carrier, changes).is_some_and(|written| !carries(&written)))
    };
    let stopped: Vec<_> =
        world.pool.members.iter().filter(is_stopped).map(|member| member.profile_name.as_str()).collect();
    if stopped.is_empty() || tenant.placement.role != Role::Current {
        return None;
    }
    let message = format!("These machines carry its traffic now, and would stop: {}.", stopped.join(", "));
    Some(
        Finding::failed(TRAFFIC, Verdict::no(Reason::TrafficWouldStop, message))
            .about(&tenant.placement.owner),
    )
}

/// The carrier as its planned write would leave it, if it has one.
fn as_written(carrier: &Carrier, changes: &[Change]) -> Option<Carrier> {
    let change = changes.iter().find(|change| change.target == carrier.id)?;
    let Action::Write(write) = &change.action else { return None };
    let mut document = write.body.clone()?;
    json::set(&mut document, &["id"], json!(carrier.id.as_str()));
    Carrier::new(carrier.shape, &document)
}
