//! What a server has said of its tools and skills, learned from clients' lists and the gateway's own.

mod tools;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{sync::Mutex, time::Instant};

use self::tools::Tools;
use super::Schema;
use crate::{mcp::Value, secret::Digest};

/// Files past this many count as never listed.
const MAX_SKILL_FILES: usize = 100_000;
/// Past this many unlisted tools, each call of another costs a list.
const MAX_UNLISTED: usize = 1024;
/// A server may be upgraded behind the gateway's back.
const FRESH_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Catalog {
    tools: Arc<Tools>,
    /// The tools that the server has run though it did not list them, and when.
    unlisted: RwLock<HashMap<Digest, Instant>>,
    /// The hashes of the URIs in skills' manifests.
    skill_files: RwLock<HashSet<Digest>>,
    /// Held while the gateway lists the tools, so that calls which wait share one list.
    pub(crate) listing: Mutex<()>,
}

pub(crate) struct Listed {
    learned: Instant,
    /// What its schema and its mirrors hold on the heap.
    heap_bytes: usize,
    pub(crate) schema: Option<Schema>,
    pub(crate) read_only: bool,
    /// The name after `Mcp-Param-`, and the path to the argument that it mirrors.
    pub(crate) mirrors: Vec<(String, Vec<String>)>,
}

impl Catalog {
    pub(crate) fn learn(&self, name: &str, tool: Value<'_>) {
        self.tools.insert(name, Listed::new(tool).into());
    }

    /// Only a call that worked shows that a tool is unlisted, and not merely yet to come.
    pub(crate) fn has_run_unlisted(&self, name: &str) {
        let mut unlisted = self.unlisted.write();
        unlisted.retain(|_, at| at.elapsed() < FRESH_TIME);
        if unlisted.len() < MAX_UNLISTED {
            unlisted.insert(Digest::unkeyed(&name.into()), Instant::now());
        }
    }

    pub(crate) fn is_unlisted(&self, name: &str) -> bool {
        let name = Digest::unkeyed(&name.into());
        self.unlisted.read().get(&name).is_some_and(|at| at.elapsed() < FRESH_TIME)
    }

    pub(crate) fn learn_skill_file(&self, uri: &str) {
        let mut files = self.skill_files.write();
        if files.len() < MAX_SKILL_FILES {
            files.insert(Digest::unkeyed(&uri.into()));
        }
    }

    pub(crate) fn is_skill_file(&self, uri: &str) -> bool {
        self.skill_files.read().contains(&Digest::unkeyed(&uri.into()))
    }

    pub(super) fn forget_tools(&self) {
        self.tools.clear();
        self.unlisted.write().clear();
    }

    pub(super) fn inherit(&self, earlier: &Self) {
        earlier.tools.all().into_iter().for_each(|(name, tool)| self.tools.insert(&name, tool));
    }

    pub(super) fn all(&self) -> HashMap<Box<str>, Arc<Listed>> {
        self.tools.all()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<Listed>> {
        self.tools.get(name)
    }
}

impl Listed {
    fn new(tool: Value<'_>) -> Self {
        let hint = tool.at(&["annotations", "readOnlyHint"]).and_then(Value::as_bool);
        let (input, mut mirrors) = (tool.get("inputSchema"), Vec::new());
        if let Some(schema) = input {
            find_mirrors(schema, &mut Vec::new(), &mut mirrors);
        }
        let schema = input.map(Schema::new);
        let texts = mirrors.iter().flat_map(|(name, path)| path.iter().chain([name]));
        let heap_bytes = schema.as_ref().map_or(0, Schema::heap_bytes)
            + texts.map(|text| 2 * size_of::<String>() + text.len()).sum::<usize>();
        Self { learned: Instant::now(), heap_bytes, schema, read_only: hint == Some(true), mirrors }
    }

    /// About how much memory it takes, with its place in a catalog.
    fn bytes(&self, name: &str) -> usize {
        size_of::<Self>() + 80 + name.len() + self.heap_bytes
    }

    pub(crate) fn is_fresh(&self) -> bool {
        self.learned.elapsed() < FRESH_TIME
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
