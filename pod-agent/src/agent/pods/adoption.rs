//! Adopts running pods: those that are given a gateway, that started without the plugin, whose record
//! was lost, or that kube-egress-gateway steered.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use egress_common::backoff::Backoff;
use egress_common::cache::Key;
use egress_common::coverage::Stage;
use egress_common::selection::write_reference;
use egress_common::tasks::TASKS;
use egress_datapath::Memory;
use egress_datapath::pod::{self, NetworkSpec};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{AFTERMATH, Pods};
use crate::agent::attachment::Attachment;
use crate::agent::desired_egress::DesiredEgress;
use crate::agent::local_pods::LocalPod;
use crate::agent::runtime;
use crate::protocol::Sandbox;

/// A pod that has no attachment, and needs something of us.
struct UnattachedPod {
    pod: Key,
    uid: String,
    sandbox_uid: String,
    desired: DesiredEgress,
    obstacle: Option<String>,
}

impl Pods {
    /// `records` is the runtime's folder of CNI results, and `leftovers` has the UIDs of the pods that had an
    /// endpoint when the agent started. `failures` is told what went wrong, by UID.
    pub async fn keep_adopting(
        self: Arc<Self>,
        records: PathBuf,
        mut leftovers: BTreeSet<String>,
        failures: watch::Sender<BTreeMap<String, String>>,
    ) {
        let (mut desired_egress, mut attachments) =
            (self.setup.desired_egress.clone(), self.setup.store.changes());
        let mut local_pods = self.setup.local_pods.clone();
        // Some pods can never be adopted.
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        loop {
            let mut unattached_pods = self.unattached_pods(&mut leftovers);
            let has_skipped =
                unattached_pods.extract_if(.., |unattached| self.has_just_ended(&unattached.uid)).count() > 0;
            let sandboxes =
                if unattached_pods.is_empty() { Vec::new() } else { runtime::sandboxes(&records) };
            let mut tasks = JoinSet::new();
            for unattached in unattached_pods {
                let is_its = |sandbox: &&Sandbox| {
                    sandbox.pod == unattached.pod
                        && sandbox.pod_uid.as_ref() == Some(&unattached.sandbox_uid)
                        && sandbox.netns.exists()
                };
                let (pods, sandbox) = (Arc::clone(&self), sandboxes.iter().find(is_its).cloned());
                tasks.spawn(async move { (pods.adopt(&unattached, sandbox).await, unattached.uid) });
            }
            let mut failed = BTreeMap::new();
            for (outcome, uid) in tasks.join_all().await {
                match outcome {
                    Ok(()) => drop(leftovers.remove(&uid)),
                    Err(error) => drop(failed.insert(uid, format!("{error:#}"))),
                }
            }
            let must_retry = !failed.is_empty();
            if failures.send_if_modified(|old| std::mem::replace(old, failed) != *old) {
                backoff.reset();
            }
            tokio::select! {
                () = sleep(backoff.next_pause()), if must_retry => {}
                // Its successor may have come up without the plugin meanwhile.
                () = sleep(AFTERMATH), if has_skipped => {}
                Ok(()) = desired_egress.changed() => {}
                () = local_pods.changed() => {}
                Ok(()) = attachments.changed(), if !must_retry => {}
            }
        }
    }

    fn unattached_pods(&self, leftovers: &mut BTreeSet<String>) -> Vec<UnattachedPod> {
        let attached = self.setup.store.all();
        let attached: BTreeSet<_> = attached.iter().map(|attachment| &attachment.pod_uid).collect();
        leftovers.retain(|uid| !attached.contains(uid));
        let (local_pods, desired_egress) = (self.setup.local_pods.read(), self.setup.desired_egress.borrow());
        let unattached = |(key, pod): (&Key, &LocalPod)| {
            let desired = desired_egress.get(&pod.uid)?;
            let needs_us = match pod.stage {
                Stage::Held => true,
                Stage::Started => desired.gateway().is_some() || leftovers.contains(&pod.uid),
                Stage::Starting | Stage::Ended => false,
            };
            (needs_us && !attached.contains(&pod.uid)).then(|| UnattachedPod {
                pod: key.clone(),
                uid: pod.uid.clone(),
                sandbox_uid: pod.sandbox_uid.clone(),
                desired: desired.clone(),
                obstacle: pod.obstacle.clone(),
            })
        };
        local_pods.valid.iter().filter_map(unattached).collect()
    }

    #[tracing::instrument(name = "pod", level = "warn", skip_all, fields(pod = %unattached.pod))]
    async fn adopt(
        self: &Arc<Self>,
        unattached: &UnattachedPod,
        sandbox: Option<Sandbox>,
    ) -> anyhow::Result<()> {
        let _step = TASKS.step("adoption");
        if let Some(obstacle) = &unattached.obstacle {
            bail!("{obstacle}");
        }
        let sandbox = sandbox.context("the container runtime keeps no record of its network. Restart it")?;
        let _turn = self.turns.take(&sandbox.sandbox_id).await;
        if self.has_just_ended(&unattached.uid) {
            return Ok(());
        }
        if let Some(attached) = self.setup.store.get(&sandbox.sandbox_id) {
            // A static pod's mirror gets a new UID each time that it is deleted.
            self.setup.store.save(&Attachment { pod_uid: unattached.uid.clone(), ..(*attached).clone() });
            self.start_reconciler(sandbox.sandbox_id.clone(), Memory::default());
            return Ok(());
        }
        let address = sandbox.address.context("it has no IPv4 address")?;
        let mut attachment = Attachment::new(
            &sandbox,
            unattached.uid.clone(),
            None,
            NetworkSpec::new(address, self.setup.mtu),
        );
        let network = self.open(&attachment).await?.context("its network namespace is gone")?;
        match (
            self.recover(&network, &mut attachment, unattached.desired.gateway()).await?,
            unattached.desired.gateway(),
        ) {
            (true, _) => {}
            (false, None) => {
                let confirmed = self.setup.confirmer.confirms(&unattached.pod, &unattached.uid, None).await?;
                ensure!(confirmed, "the pod agent has yet to catch up with the pod's gateway");
                return network.let_start().await;
            }
            (false, Some(wanted)) => {
                self.setup.routing.ranges_or_everything(wanted).map_err(|why| anyhow!(why))?;
                attachment.gateway = match self.upstreams_tunnel(&network, &attachment).await? {
                    Some((gateway, spec)) => {
                        (attachment.spec, attachment.is_upstreams) = (spec, true);
                        Some(gateway)
                    }
                    // It moves to its gateway as any other pod does.
                    None if network.keep_open_connections().await? => None,
                    // It has lost its tunnel too, and its leak guard must stay.
                    None => Some(wanted.clone()),
                };
            }
        }
        if let Some(gateway) = &attachment.gateway {
            let spec = &mut attachment.spec;
            (spec.tunnelled, spec.direct) =
                self.setup.routing.ranges_or_everything(gateway).map_err(|why| anyhow!(why))?;
            spec.permits = unattached.desired.permits(Some(Vec::new()));
        }
        self.setup.store.save(&attachment);
        self.start_reconciler(attachment.sandbox_id, Memory::default());
        Ok(())
    }

    /// Fills the attachment in from the pod's own tunnel, and says whether it has one.
    async fn recover(
        &self,
        network: &pod::PodNetns,
        attachment: &mut Attachment,
        wanted: Option<&Key>,
    ) -> anyhow::Result<bool> {
        let (routing, namespace) = (&self.setup.routing, &attachment.pod.namespace);
        let name_of = |key| Some(write_reference(namespace, &routing.gateway_with_key(key)?));
        let Some(mut spec) = network.recover(attachment.spec.address, name_of).await? else {
            return Ok(false);
        };
        let by_key = spec.gateway.and_then(|gateway| routing.gateway_with_key(gateway.public_key));
        if by_key.is_none() {
            // Its peer may be any gateway's.
            (spec.gateway, spec.draining_tunnels) = Default::default();
        }
        attachment.gateway = by_key.or(wanted.cloned());
        if attachment.gateway.is_none() {
            // Without a gateway its leak guard would be lifted.
            let confirmed = self.setup.confirmer.confirms(&attachment.pod, &attachment.pod_uid, None).await?;
            ensure!(confirmed, "the pod agent has yet to catch up with the pod's gateway");
        } else {
            spec.other_gateway_tunnels.remove(&spec.tunnel);
        }
        spec.standby_tunnel.take_if(|standby| *standby == spec.tunnel);
        tracing::info!(pod = %attachment.pod, "read a pod's tunnel back from the kernel");
        attachment.spec = spec;
        Ok(true)
    }

    /// The tunnel that kube-egress-gateway made in the pod, with the gateway that it leads to.
    async fn upstreams_tunnel(
        &self,
        network: &pod::PodNetns,
        attachment: &Attachment,
    ) -> anyhow::Result<Option<(Key, NetworkSpec)>> {
        let foreign = format!("it has a link {} that other software made", pod::LINK);
        let found = network.foreign_tunnel(&attachment.sandbox_id, attachment.spec.address).await;
        let Some(spec) = found.with_context(|| foreign.clone())? else { return Ok(None) };
        let gateway =
            self.setup.pod_endpoints.gateway_that_knows(&attachment.pod, spec.key.public_key()).await?;
        Ok(Some((gateway.context(foreign)?, spec)))
    }
}
