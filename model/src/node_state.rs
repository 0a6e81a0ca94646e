//! What the cluster says about a gateway node.

/// What a gateway node is fit for, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeState {
    /// Its connections are over, and are to be reset.
    OutOfService,
    /// Its connections may finish, but new ones go elsewhere.
    Draining,
    /// Its agent or kubelet is away, which is no reason to move a pod that it still serves.
    Unconfirmed,
    Serving,
}
