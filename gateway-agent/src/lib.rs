//! What the gateway agent shares with `egress-gateway-probe` and with the generator of the docs.

pub mod metrics;
pub mod probe;
