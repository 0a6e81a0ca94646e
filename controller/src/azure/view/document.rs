//! A resource as Azure sent it.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

/// It is kept as text until a write is planned. A tree is many times larger, and all pools may be reading at once.
#[derive(Clone, Debug)]
pub struct Document(Arc<Forms>);

#[derive(Debug)]
struct Forms {
    text: Box<str>,
    tree: OnceLock<Value>,
}

impl Document {
    pub(super) fn new(tree: &Value) -> Self {
        Self(Arc::new(Forms { text: tree.to_string().into(), tree: OnceLock::new() }))
    }

    pub fn tree(&self) -> &Value {
        // The text came from a tree, so it parses. A null would have no etag, and so allow no write.
        self.0.tree.get_or_init(|| serde_json::from_str(&self.0.text).unwrap_or_default())
    }
}
