//! The format of a pod's state file, and its migration from earlier versions.
//!
//! | Version | Written by |
//! |---|---|
//! | 1 | 5286c29. It has no `version` field |
//! | 2 | This release |

use anyhow::{Context, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::attachment::Attachment;

const VERSION: u64 = 2;
/// Stands for the parser's own error, which would quote the offending value. That may be the key.
const DAMAGED: &str = "it is damaged";

#[derive(Serialize)]
struct File<'a> {
    version: u64,
    #[serde(flatten)]
    attachment: &'a Attachment,
}

pub fn encode(attachment: &Attachment) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&File { version: VERSION, attachment })
}

pub fn decode(bytes: &[u8]) -> anyhow::Result<Attachment> {
    let mut file: Map<String, Value> = serde_json::from_slice(bytes).ok().context(DAMAGED)?;
    match file.get("version").map_or(Some(1), Value::as_u64).context(DAMAGED)? {
        1 => migrate_from_1(&mut file).context(DAMAGED)?,
        VERSION => {}
        other => bail!("its version is {other}, and this release reads up to {VERSION}"),
    }
    serde_json::from_value(file.into()).ok().context(DAMAGED)
}

/// Version 1 has other names, no Services' ports, and one run of ports in each permit. `None` if it lacks a field.
fn migrate_from_1(file: &mut Map<String, Value>) -> Option<()> {
    let Value::Object(mut spec) = file.remove("steering")? else { return None };
    for (old, new) in [
        ("lane", "tunnel"),
        ("oldLanes", "drainingTunnels"),
        ("otherLanes", "otherGatewayTunnels"),
        ("spareLane", "standbyTunnel"),
    ] {
        let value = spec.remove(old)?;
        spec.insert(new.to_owned(), value);
    }
    spec.insert("services".to_owned(), json!([]));
    for permit in spec.get_mut("permits")?.as_array_mut().into_iter().flatten() {
        let ports = permit.get_mut("ports")?;
        if !ports.is_null() {
            *ports = json!([ports.take()]);
        }
    }
    file.insert("spec".to_owned(), spec.into());
    Some(())
}

#[cfg(test)]
pub(super) mod tests {
    use egress_common::cache::Key;
    use egress_datapath::pod::TunnelId;

    use super::*;

    const KEY: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

    /// A pod in the middle of a drain and of a change of gateway, so that no field is empty.
    pub const VERSION_1: &str = r#"{"sandboxId": "abc", "netns": "/var/run/netns/cni-1", "podUid": "u",
        "pod": {"namespace": "team", "name": "web"}, "gateway": {"namespace": "team", "name": "gw"},
        "network": "azure", "isUpstreams": false,
        "steering": {"address": "10.244.0.5", "key": "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
            "mtu": 1340, "tunnelled": ["0.0.0.0/0"], "direct": ["10.0.0.0/8"],
            "gateway": {"publicKey": "CQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQkJCQk=", "endpoint": "10.0.0.4:6000"},
            "lane": 1, "oldLanes": {"0": "10.0.0.5:6000"}, "spareLane": 3,
            "otherLanes": {"2": {"name": "old", "gateway":
                {"publicKey": "CAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg=", "endpoint": "10.0.0.4:6001"}}},
            "permits": [{"destinations": ["192.0.2.0/24"], "ports": [6, {"start": 80, "end": 90}]},
                {"destinations": ["198.51.100.0/24"], "ports": null}]}}"#;

    #[test]
    fn version_1_opens_whole() {
        let attachment = decode(VERSION_1.as_bytes()).unwrap();
        let (spec, [first, second, third, fourth, ..]) = (&attachment.spec, TunnelId::ALL);
        assert_eq!((&attachment.gateway, &*attachment.network), (&Some(Key::new("team", "gw")), "azure"));
        assert_eq!(spec.key, KEY.parse().unwrap());
        let tunnels = [(second, "10.0.0.4:6000".parse().unwrap()), (first, "10.0.0.5:6000".parse().unwrap())];
        assert_eq!(Vec::from_iter(spec.tunnels()), tunnels);
        assert_eq!((&*spec.other_gateway_tunnels[&third].name, spec.standby_tunnel), ("old", Some(fourth)));
        let ports = spec.permits.iter().flatten().map(|permit| permit.ports.as_deref());
        assert_eq!(Vec::from_iter(ports), [Some(&[(6, 80..=90)][..]), None]);
    }

    #[test]
    fn a_refusal_names_its_cause_and_never_the_key() {
        let current = String::from_utf8(encode(&decode(VERSION_1.as_bytes()).unwrap()).unwrap()).unwrap();
        for (file, cause) in [
            (current.replace(r#""version":2"#, r#""version":3"#), "its version is 3"),
            (current.replace("1340", &format!("{KEY:?}")), DAMAGED),
            (current[..current.len() / 2].to_owned(), DAMAGED),
            (VERSION_1.replace("oldLanes", "other"), DAMAGED),
        ] {
            let message = format!("{:?}", decode(file.as_bytes()).unwrap_err());
            assert!(message.contains(cause) && !message.contains(KEY), "{message}");
        }
    }
}
