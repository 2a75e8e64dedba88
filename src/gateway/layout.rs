//! Tests of this folder's shape, which the compiler does not mind.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

/// Each module's path below `gateway`, with its source.
fn modules() -> BTreeMap<String, String> {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/gateway/");
    let files = walkdir::WalkDir::new(root).into_iter().map(Result::unwrap);
    let files = files.filter(|file| file.file_type().is_file());
    let module = |file: walkdir::DirEntry| {
        let path = file.path().to_str().unwrap().strip_prefix(root).unwrap();
        let name = format!("gateway/{path}").replace("/mod.rs", "").replace(".rs", "");
        (name.replace('/', "::"), std::fs::read_to_string(file.path()).unwrap())
    };
    files.map(module).collect()
}

/// The paths that `source` imports, with each `a::{b, c}` written out as `a::b` and `a::c`.
fn imports(source: &str) -> Vec<String> {
    let statement = Regex::new(r"(?m)^(?:pub\S* )?use ([^;]+);").unwrap();
    let innermost = Regex::new(r"([\w:]+::)\{([^{}]*)\}").unwrap();
    let mut paths = Vec::new();
    for found in statement.captures_iter(source) {
        let mut tree = found[1].split_whitespace().collect::<String>();
        while tree.contains('{') {
            let spread = |group: &regex::Captures<'_>| {
                let items = group[2].split(',').filter(|item| !item.is_empty());
                Vec::from_iter(items.map(|item| format!("{}{item}", &group[1]))).join(",")
            };
            tree = innermost.replace_all(&tree, spread).into_owned();
        }
        paths.extend(tree.split(',').map(String::from));
    }
    paths
}

/// The modules that are part of a circle, or import one that is.
fn in_circles(modules: &BTreeMap<String, String>) -> Vec<&String> {
    let imported = |name: &String, path: String| {
        let parent = name.rsplit_once("::").map_or("", |(parent, _)| parent);
        let path = path.replace("crate::", "").replace("super::", &format!("{parent}::"));
        let path =
            path.strip_prefix("self::").map_or(path.clone(), |rest| format!("{name}::{rest}"));
        modules.keys().rfind(|module| format!("{path}::").starts_with(&format!("{module}::")))
    };
    let mut left = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, source) in modules {
        left.insert(name, imports(source).into_iter().filter_map(|p| imported(name, p)).collect());
    }
    while let Some((&leaf, _)) =
        left.iter().find(|(_, imports)| !imports.iter().any(|other| left.contains_key(other)))
    {
        left.remove(leaf);
    }
    left.into_keys().collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut modules = modules();
    assert_eq!(in_circles(&modules), Vec::<&String>::new());
    let upward = "use crate::{\n    gateway::{layers::{site::Received}},\n};";
    modules.get_mut("gateway::fault").unwrap().insert_str(0, &format!("{upward}\n"));
    assert!(in_circles(&modules).iter().any(|name| *name == "gateway::fault"));
}

#[test]
fn a_types_methods_are_in_the_file_that_defines_it() {
    let (methods, mut seen) =
        (Regex::new(r"(?m)^impl(?:<[^>]*>)? (\w+)(?:<[^>]*>)? \{").unwrap(), 0);
    for (name, source) in modules() {
        for found in methods.captures_iter(&source) {
            let defines = Regex::new(&format!(r"\b(struct|enum) {}\b", &found[1])).unwrap();
            assert!(defines.is_match(&source), "{name} has methods of {}", &found[1]);
            seen += 1;
        }
    }
    assert!(seen > 0);
}
