//! A pod has one tunnel, a WireGuard link of its own, to each gateway node that it has connections on.
//!
//! A connection is marked with its tunnel when its first reply comes, and stays there. All else takes
//! the current tunnel, so a SYN that a dead node swallowed is sent again to a live one.

use serde::{Deserialize, Serialize};

use super::LINK;
use crate::state::{Rule, Step, TunnelName};

/// Holds a tunnel's number in a connection's mark. Service meshes use the low bits.
pub const MARK_MASK: u32 = 0x01c0_0000;
/// In place of a tunnel's mark: the connection's node has been given up.
pub const ABANDONED: u32 = MARK_MASK;

const FIRST_TABLE: u32 = 8740;
/// Just before the rule for the current tunnel.
const RULE_PRIORITY: u32 = 32764;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TunnelId(u8);

impl TunnelId {
    pub const ALL: [Self; 6] = [Self(0), Self(1), Self(2), Self(3), Self(4), Self(5)];

    pub fn link(self) -> String {
        if self.0 == 0 { LINK.to_owned() } else { format!("wg-egress{}", self.0) }
    }

    /// Its names on the host and in the pod, given the first tunnel's.
    pub(super) fn name(self, first: &TunnelName) -> TunnelName {
        let prefix = if self.0 == 0 { "wg".to_owned() } else { format!("w{}", self.0) };
        TunnelName { on_host: first.on_host.replacen("wg", &prefix, 1), link: self.link() }
    }

    pub(super) fn mark(self) -> u32 {
        (u32::from(self.0) + 1) << MARK_MASK.trailing_zeros()
    }

    /// Its TCP connections become [`ABANDONED`]. Other flows take the current tunnel.
    pub(super) fn reset(self) -> Step {
        Step::Reset { mark: self.mark(), mask: MARK_MASK }
    }

    pub(super) fn rule(self) -> Rule {
        let table = FIRST_TABLE + u32::from(self.0);
        Rule {
            priority: RULE_PRIORITY,
            table,
            mark: self.mark(),
            mask: MARK_MASK,
            inverted: false,
            ipv6: false,
        }
    }
}
