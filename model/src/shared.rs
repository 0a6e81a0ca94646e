//! Lists that many pods have in common, and that may be long. A clone copies nothing.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list that is never changed.
#[derive(Debug, Eq)]
pub struct Shared<T>(Arc<[T]>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: PartialEq> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl<T: Hash> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<T> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> FromIterator<T> for Shared<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T: Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}

/// Address ranges in order, none of which overlaps another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<IpNet>")]
pub struct Ranges(Shared<IpNet>);

impl Ranges {
    /// These and one more.
    pub fn with(&self, range: impl Into<IpNet>) -> Self {
        self.iter().copied().chain([range.into()]).collect()
    }

    /// Whether one of them holds all of `range`.
    pub fn covers(&self, range: &IpNet) -> bool {
        self.covering(range).is_some()
    }

    /// The one that holds all of `range`.
    pub fn covering(&self, range: &IpNet) -> Option<&IpNet> {
        let after = self.partition_point(|own| own.network() <= range.network());
        self[..after].last().filter(|own| own.contains(range))
    }
}

impl Deref for Ranges {
    type Target = Shared<IpNet>;

    fn deref(&self) -> &Shared<IpNet> {
        &self.0
    }
}

impl From<Vec<IpNet>> for Ranges {
    fn from(ranges: Vec<IpNet>) -> Self {
        Self(IpNet::aggregate(&ranges).into_iter().collect())
    }
}

impl<R: Into<IpNet>> FromIterator<R> for Ranges {
    fn from_iter<I: IntoIterator<Item = R>>(ranges: I) -> Self {
        Vec::from_iter(ranges.into_iter().map(Into::into)).into()
    }
}
