//! Reading objects of which there may be many, or that may be large, a few at a time.

use std::fmt::Debug;

use anyhow::Context;
use kube::api::ListParams;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// For kinds that tenants write. Each object can be 1.5 MB, and a whole page is in memory at once.
pub const SMALL_PAGE: u32 = 25;

/// Stops at the first error. Pages are small unless `params` has a limit.
pub async fn for_each<K>(
    api: &Api<K>,
    mut params: ListParams,
    mut take: impl FnMut(K) -> anyhow::Result<()>,
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    params.limit.get_or_insert(SMALL_PAGE);
    loop {
        let page = api.list(&params).await.map_err(brief);
        let page = page.with_context(|| format!("cannot list {}", K::plural(&())))?;
        page.items.into_iter().try_for_each(&mut take)?;
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// The API server's own words, without the rest of its reply.
pub fn brief(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message.trim()),
        other => other.into(),
    }
}
