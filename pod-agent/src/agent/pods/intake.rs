//! Taking in running pods: those that are given a gateway, that started without the plugin, or that
//! kube-egress-gateway steered.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use egress_common::cache::{Cache, Key};
use egress_datapath::Memory;
use egress_datapath::pod::{self, Steering};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Pods;
use crate::agent::attachment::Attachment;
use crate::agent::residents::Resident;
use crate::agent::runtime;
use crate::protocol::Sandbox;

/// It doubles from the first to the second: some pods can never be taken in.
const RETRY_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// A pod that should have a gateway, and has no attachment.
struct Stray {
    uid: String,
    gateway: Key,
    obstacle: Option<String>,
}

impl Pods {
    /// `records` is the runtime's folder of CNI results. `failures` is told what went wrong, by UID.
    pub async fn take_in_strays(
        self: Arc<Self>,
        mut residents: Cache<Resident>,
        records: PathBuf,
        failures: watch::Sender<BTreeMap<String, String>>,
    ) {
        let (mut wishes, mut attachments) = (self.setup.wishes.clone(), self.setup.store.changes());
        let mut pause = RETRY_INTERVALS.0;
        loop {
            let strays = self.strays(&residents);
            let sandboxes = if strays.is_empty() { Vec::new() } else { runtime::sandboxes(&records) };
            let mut tasks = JoinSet::new();
            for stray in strays {
                let is_its = |sandbox: &&Sandbox| {
                    sandbox.pod_uid.as_ref() == Some(&stray.uid) && sandbox.netns.exists()
                };
                let (pods, sandbox) = (Arc::clone(&self), sandboxes.iter().find(is_its).cloned());
                tasks.spawn(async move {
                    let error = pods.take_in(&stray, sandbox).await.err()?;
                    Some((stray.uid, format!("{error:#}")))
                });
            }
            let failed: BTreeMap<_, _> = tasks.join_all().await.into_iter().flatten().collect();
            let must_retry = !failed.is_empty();
            let is_news = failures.send_if_modified(|old| std::mem::replace(old, failed) != *old);
            pause = if is_news { RETRY_INTERVALS.0 } else { RETRY_INTERVALS.1.min(pause * 2) };
            tokio::select! {
                () = sleep(pause), if must_retry => {}
                Ok(()) = wishes.changed() => {}
                () = residents.changed() => {}
                Ok(()) = attachments.changed(), if !must_retry => {}
            }
        }
    }

    fn strays(&self, residents: &Cache<Resident>) -> Vec<Stray> {
        let attached = self.setup.store.all();
        let attached: BTreeSet<_> = attached.iter().map(|attachment| &attachment.pod_uid).collect();
        let (residents, wishes) = (residents.read(), self.setup.wishes.borrow());
        let stray = |pod: &Resident| {
            let gateway = wishes.get(&pod.uid)?.gateway()?.clone();
            Some(Stray { uid: pod.uid.clone(), gateway, obstacle: pod.obstacle.clone() })
        };
        let may_be = |pod: &&Resident| {
            pod.has_address && !attached.contains(&pod.uid) && !self.has_just_ended(&pod.uid)
        };
        residents.valid.values().filter(may_be).filter_map(stray).collect()
    }

    async fn take_in(self: &Arc<Self>, stray: &Stray, sandbox: Option<Sandbox>) -> anyhow::Result<()> {
        if let Some(obstacle) = &stray.obstacle {
            bail!("{obstacle}");
        }
        let sandbox = sandbox.context("the container runtime keeps no record of its network. Restart it")?;
        let _turn = self.lock(&sandbox.sandbox_id).lock_owned().await;
        if self.has_just_ended(&stray.uid)
            || self.setup.store.load(&sandbox.sandbox_id).is_ok_and(|found| found.is_some())
        {
            return Ok(());
        }
        let address = sandbox.address.context("it has no IPv4 address")?;
        let mut attachment =
            Attachment::new(&sandbox, stray.uid.clone(), None, Steering::new(address, self.setup.mtu));
        let network = self.open(&attachment).await?.context("its network namespace is gone")?;
        self.setup.routing.ranges_or_everything(&stray.gateway).map_err(|why| anyhow!(why))?;
        attachment.gateway = match self.upstreams_tunnel(&network, &attachment).await? {
            Some((gateway, steering)) => {
                (attachment.steering, attachment.is_upstreams) = (steering, true);
                Some(gateway)
            }
            // It moves to its gateway as any other pod does.
            None if network.keep_open_connections().await? => None,
            // Its file was lost, and its block must stay.
            None => Some(stray.gateway.clone()),
        };
        if let Some(gateway) = &attachment.gateway {
            let steering = &mut attachment.steering;
            (steering.tunnelled, steering.direct) =
                self.setup.routing.ranges_or_everything(gateway).map_err(|why| anyhow!(why))?;
        }
        self.setup.store.save(&attachment)?;
        self.tend(attachment.sandbox_id, Memory::default());
        Ok(())
    }

    /// With the gateway that it leads to.
    async fn upstreams_tunnel(
        &self,
        network: &pod::Sandbox,
        attachment: &Attachment,
    ) -> anyhow::Result<Option<(Key, Steering)>> {
        let foreign = format!("it has a link {} that other software made", pod::LINK);
        let found = network.foreign_tunnel(&attachment.sandbox_id, attachment.steering.address).await;
        let Some(steering) = found.with_context(|| foreign.clone())? else { return Ok(None) };
        let gateway =
            self.setup.endpoints.gateway_that_knows(&attachment.pod, steering.key.public_key()).await?;
        Ok(Some((gateway.context(foreign)?, steering)))
    }
}
