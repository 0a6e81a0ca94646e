//! Rules that need no Kubernetes, kernel or clock. Time is an argument.
//!
//! A worker knows two things about a gateway node: the [`NodeState`] that the gateway's status gives it, and
//! the [`liveness`] that its own probes measure. Together they decide where a pod's new connections go.

pub mod liveness;
mod lookup;
mod node_state;

pub use lookup::Lookup;
pub use node_state::NodeState;
