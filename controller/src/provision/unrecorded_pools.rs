//! Finds the pools that the load balancer has notes for, but that no placement is in since the records were lost.
//!
//! With no worker, what is left in such a pool would stay for ever, and could hold a prefix that a gateway needs.

use std::collections::BTreeSet;
use std::time::Duration;

use egress_common::api::PoolReference;
use tokio::time::Instant;

use super::discovery::FRESH_FOR;
use super::pool::{self, POOL_NAME_TAG};
use crate::azure::{Arm, Collection, Error};

/// A pool that was not listed has probably been deleted, and its notes stay.
const PAUSE_AFTER_LISTING: Duration = Duration::from_secs(600);

/// The pools of the cluster's resource group, as last listed.
#[derive(Default)]
pub struct PoolListing {
    pools: Vec<PoolReference>,
    not_before: Option<Instant>,
}

impl PoolListing {
    /// Those with these ids. Azure is asked only if one is not known.
    pub async fn find(&mut self, arm: &Arm, ids: &BTreeSet<String>) -> Vec<PoolReference> {
        let are_known = ids.iter().all(|id| self.pools.iter().any(|pool| pool.id == *id));
        if !are_known && self.not_before.is_none_or(|time| time <= Instant::now()) {
            let pause = match list(arm).await {
                Ok(pools) => {
                    self.pools = pools;
                    PAUSE_AFTER_LISTING
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot look for the pools whose records were lost");
                    error.retry_after.unwrap_or_default().max(FRESH_FOR)
                }
            };
            self.not_before = Some(Instant::now() + pause);
        }
        self.pools.iter().filter(|pool| ids.contains(&pool.id)).cloned().collect()
    }
}

async fn list(arm: &Arm) -> Result<Vec<PoolReference>, Error> {
    let group = &arm.config.group;
    let (sets, vms, nics) = tokio::try_join!(
        arm.list(Collection::ScaleSets(group.clone())),
        arm.list::<()>(Collection::Vms(group.clone())),
        arm.list(Collection::Nics(group.clone()))
    )?;
    let tags = vms.iter().chain(&nics).filter_map(|resource| resource.tag(POOL_NAME_TAG));
    // The id comes from the name as its gateway spelt it.
    let names = BTreeSet::from_iter(tags.flat_map(|tag| [tag.trim().to_owned(), tag.trim().to_lowercase()]));
    let of_vms = names.iter().map(|name| pool::vm_pool_reference(name));
    Ok(sets.iter().map(pool::scale_set_reference).chain(of_vms).collect())
}
