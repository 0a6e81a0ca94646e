//! The answer to a question that may have none yet.

/// What a search has found. Unknown is not absent: whatever was made for it must be left alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    Unknown,
    Absent,
    Found(T),
}

impl<T> Lookup<T> {
    pub fn as_ref(&self) -> Lookup<&T> {
        match self {
            Self::Unknown => Lookup::Unknown,
            Self::Absent => Lookup::Absent,
            Self::Found(value) => Lookup::Found(value),
        }
    }

    /// The value. A caller that would act on its absence must rule out `Unknown` first.
    pub fn found(self) -> Option<T> {
        match self {
            Self::Found(value) => Some(value),
            Self::Unknown | Self::Absent => None,
        }
    }
}

/// From a search that was complete.
impl<T> From<Option<T>> for Lookup<T> {
    fn from(found: Option<T>) -> Self {
        found.map_or(Self::Absent, Self::Found)
    }
}
