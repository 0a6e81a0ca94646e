//! Keeps each flow's packets in order on the veth.
//!
//! Kernel WireGuard hands a peer's packets over on whichever CPU decrypted the last, and a veth has
//! a queue for each CPU. So later packets overtake, and TCP sends the earlier ones again. Receive
//! packet steering gives each flow one CPU. The userspace engine writes in turn, and needs none.

use std::fs;

use anyhow::Context;

use crate::Netns;
use crate::firewall::HOST_VETH;

/// Every CPU that has not been set aside from the kernel's work, as a mask.
const USABLE_CPUS: &str = "/sys/devices/virtual/workqueue/cpumask";

/// Only speed depends on it, so a failure fails no tunnel. CPUs that an operator has chosen stay.
pub async fn keep(host: &Netns) {
    let steer = || {
        let path = format!("/sys/class/net/{HOST_VETH}/queues/rx-0/rps_cpus");
        let read = |path: &str| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
        if read(&path)?.trim_matches(['0', ',', '\n']).is_empty() {
            fs::write(&path, read(USABLE_CPUS)?).with_context(|| format!("cannot write {path}"))?;
        }
        Ok(())
    };
    if let Err(error) = host.run_with_sysfs(steer).await {
        tracing::warn!("packets may be reordered, which slows TCP: {error:#}");
    }
}
