//! What we use of each kind of ARM resource, read once from its reply.
//!
//! Reading is lenient: a field that is missing or has another shape is `None` or empty, and fails nothing else.
//! Each [`Resource`] keeps its document, since a write must send back the fields that we do not know.

mod addresses;
mod balancer;
mod compute;
mod document;
mod interface;
mod subnet;

use std::ops::Deref;

pub use addresses::{PublicIp, PublicIpPrefix};
pub use balancer::{LoadBalancer, Probe, Rule};
pub use compute::{InstanceView, Machine, ScaleSet};
pub use document::Document;
pub use interface::{Interface, IpConfiguration, Nic, Shape};
use serde_json::Value;
pub use subnet::{NatGateway, RouteTable, Subnet};

use super::ResourceId;
use super::json::{self, State, items, text};

/// The fields of one kind of resource.
pub trait View: Sized {
    fn read(document: &Value) -> Self;
}

/// For a resource of which only its existence matters.
impl View for () {
    fn read(_: &Value) {}
}

/// A resource with the fields that all kinds have. It dereferences to those of its own kind.
#[derive(Clone, Debug)]
pub struct Resource<V> {
    pub id: ResourceId,
    pub state: State,
    pub zones: Vec<String>,
    pub document: Document,
    tags: Vec<(String, String)>,
    view: V,
}

impl<V: View> Resource<V> {
    /// `None` if the document has no id.
    pub fn read(document: Value) -> Option<Self> {
        let tags = document["tags"].as_object().into_iter().flatten();
        Some(Self {
            id: json::id_of(&document)?,
            state: json::state(&document),
            zones: items(&document["zones"]).iter().map(|zone| text(zone).to_owned()).collect(),
            view: V::read(&document),
            document: Document::new(&document),
            tags: tags.map(|(name, value)| (name.clone(), text(value).to_owned())).collect(),
        })
    }
}

impl<V> Resource<V> {
    /// The value of the tag that has this name, in any case.
    pub fn tag(&self, name: &str) -> Option<&str> {
        self.tags.iter().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

impl<V> Deref for Resource<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.view
    }
}

/// A child of a resource, known by its name.
pub trait Named {
    fn name(&self) -> &str;
}

/// The child with this name, in any case.
pub fn named<'a, T: Named>(children: &'a [T], name: &str) -> Option<&'a T> {
    children.iter().find(|child| child.name().eq_ignore_ascii_case(name))
}

/// The ids in a list of references.
fn ids(references: &Value) -> Vec<ResourceId> {
    items(references).iter().filter_map(json::id_of).collect()
}

/// The place of the entry that is marked primary. A lone one often has no mark.
fn primary(list: &[Value]) -> Option<usize> {
    let mark = |entry: &Value| entry["properties"]["primary"].as_bool();
    let marked = list.iter().position(|entry| mark(entry) == Some(true));
    marked.or_else(|| list.iter().position(|entry| mark(entry).is_none())).or((!list.is_empty()).then_some(0))
}
