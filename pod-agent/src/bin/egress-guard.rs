//! The first init container of a gateway's pod. It ends once the pod agent has seen to the pod's network, so
//! no other container sends anything before that, even on a node that lacks the CNI plugin.

use std::time::Duration;

use egress_datapath::pod::MAY_START;

const ALIAS: &str = "/sys/class/net/lo/ifalias";
const PAUSE: Duration = Duration::from_millis(100);

fn main() {
    let may_start = || std::fs::read_to_string(ALIAS).is_ok_and(|alias| alias.trim() == MAY_START);
    if !may_start() {
        println!(
            "Waiting for this node's static-egress pod agent to make the pod's tunnel. See kubectl egress explain."
        );
    }
    while !may_start() {
        std::thread::sleep(PAUSE);
    }
}
