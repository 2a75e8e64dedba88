//! What a server has said of its tools, learned from the lists that pass through.

use std::sync::Arc;

use dashmap::DashMap;

use crate::mcp::Value;

/// Tools past this many count as never listed, which allows less.
const MAX_TOOLS: usize = 100_000;

#[derive(Default)]
pub(crate) struct Catalog(DashMap<String, Arc<Listed>>);

#[derive(Default)]
pub(crate) struct Listed {
    pub(crate) read_only: bool,
    /// The name after `Mcp-Param-`, and the path to the argument that it mirrors.
    pub(crate) mirrors: Vec<(String, Vec<String>)>,
}

impl Catalog {
    pub(crate) fn learn(&self, name: &str, tool: Value<'_>) {
        let hint = tool.at(&["annotations", "readOnlyHint"]).and_then(Value::as_bool);
        let mut listed = Listed { read_only: hint == Some(true), mirrors: Vec::new() };
        if let Some(schema) = tool.get("inputSchema") {
            find_mirrors(schema, &mut Vec::new(), &mut listed.mirrors);
        }
        if self.0.contains_key(name) || self.0.len() < MAX_TOOLS {
            self.0.insert(name.to_owned(), Arc::new(listed));
        }
    }

    pub(super) fn inherit(&self, earlier: &Self) {
        earlier
            .0
            .iter()
            .for_each(|tool| _ = self.0.insert(tool.key().clone(), tool.value().clone()));
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Listed>> {
        self.0.get(name).map(|listed| listed.clone())
    }
}

fn find_mirrors(schema: Value<'_>, path: &mut Vec<String>, found: &mut Vec<(String, Vec<String>)>) {
    found.extend(schema.text("x-mcp-header").map(|name| (name.to_ascii_lowercase(), path.clone())));
    for (name, property) in schema.get("properties").into_iter().flat_map(Value::members) {
        path.push(name.into_owned());
        find_mirrors(property, path, found);
        path.pop();
    }
}
