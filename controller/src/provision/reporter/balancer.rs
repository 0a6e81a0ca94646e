//! Whether a placement's rule on the load balancer works.

use std::net::Ipv4Addr;

use egress_common::api::Reason;
use egress_common::conditions::Condition;

use super::Reporter;
use crate::azure::Kind;
use crate::azure::json::State;
use crate::azure::view::named;
use crate::provision::Stage;
use crate::provision::goal::Goal;

impl Reporter<'_> {
    /// The frontend and the port, or why they do not work.
    pub(super) fn balancer(&self, goal: &Goal) -> Result<(Ipv4Addr, u16), Condition> {
        let snapshot = self.planner.snapshot;
        let is_balancer = |kind| kind == Some(Kind::LoadBalancer);
        let frontend =
            snapshot.balancer().and_then(|found| named(&found.frontends, self.planner.pool_id)?.private_ip);
        let port = named(snapshot.rules(), goal.rule()).and_then(|rule| rule.port);
        let is_pending = self.changes_for(goal).any(|change| is_balancer(change.target.kind()));
        // Another gateway's write, even a failed one, leaves a rule that was working as it is.
        let was_working = goal.placement.holds(Stage::LoadBalancer)
            && (goal.site.frontend, goal.site.port) == (frontend, port);
        let is_applied = match snapshot.balancer().map(|found| found.state) {
            Some(State::Succeeded) => !is_pending,
            Some(State::Changing) => was_working && !is_pending,
            Some(State::Failed) => was_working,
            _ => false,
        };
        frontend.zip(port).filter(|_| is_applied).ok_or_else(|| {
            self.failure(goal, is_balancer).unwrap_or(Condition::no(
                Reason::Provisioning,
                "Waiting for Azure to update the load balancer.",
            ))
        })
    }
}
