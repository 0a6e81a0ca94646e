//! What the gateway agent and `egress-gateway-probe` share.

pub mod probe;
