//! Whether a plan stops traffic that flows now. It judges the writes themselves, not why they were planned.

use egress_common::api::{Reason, VmProfile};
use egress_common::conditions::Condition;
use egress_common::review::Finding;

use crate::azure::view::Interface;
use crate::provision::goal::Goal;
use crate::provision::placement::{Observed, Role};
use crate::provision::plan::{Action, Change};
use crate::provision::pool::{Member, NicConfig};
use crate::provision::snapshot::Snapshot;

const TRAFFIC: &str = "traffic";

/// Fails if a machine that carries the gateway would stop. `after` is what would be stored.
pub fn check(snapshot: &Snapshot, goal: &Goal, after: &Observed, changes: &[Change]) -> Option<Finding> {
    let name = goal.ip_configuration();
    let lists = |profiles: &[VmProfile], member: &Member| {
        profiles.iter().any(|profile| profile.node_name.eq_ignore_ascii_case(&member.profile_name))
    };
    let carries = |interface: &Interface| {
        interface.get(name).is_some() && interface.backend_pools().any(|id| *id == snapshot.backend_pool)
    };
    let is_stopped = |member: &&Member| {
        lists(&goal.placement.observed.profiles, member)
            && !member.primary_ip().is_some_and(|address| goal.placement.has_vacated(&address.to_string()))
            && carries(&member.nic_config)
            && (!lists(&after.profiles, member)
                || as_written(&member.nic_config, changes).is_some_and(|written| !carries(&written)))
    };
    let stopped: Vec<_> =
        snapshot.pool.members.iter().filter(is_stopped).map(|member| member.profile_name.as_str()).collect();
    if stopped.is_empty() || goal.placement.role != Role::Current {
        return None;
    }
    let message = format!("These machines carry its traffic now, and would stop: {}.", stopped.join(", "));
    Some(
        Finding::failed(TRAFFIC, Condition::no(Reason::TrafficWouldStop, message))
            .about(&goal.placement.owner),
    )
}

/// The NIC configuration as its planned write would leave it, if it has one.
fn as_written(nic_config: &NicConfig, changes: &[Change]) -> Option<Interface> {
    let change = changes.iter().find(|change| change.target == nic_config.id)?;
    let Action::Write(write) = &change.action else { return None };
    Interface::read(nic_config.shape, write.body.as_ref()?)
}
