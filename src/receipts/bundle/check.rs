//! Verifying a bundle, with nothing but its files and a public key.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::documents::{
    Listed, MANIFEST, MANIFEST_FORMAT, Manifest, STATEMENT_FORMAT, Statement, VERSION, hash_with,
    lines_file, statement_stem,
};
use crate::{
    receipts::{
        Report,
        segment::MAX_LINE_BYTES,
        verify::{Expected, Links, Progress, is_signed},
    },
    secret::sha256,
};

/// A manifest of a thousand replicas takes less.
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;

struct Check<'a> {
    folder: &'a Path,
    public_keys: &'a [Vec<u8>],
    report: Report,
    progress: &'a dyn Fn(u64),
    done: u64,
}

/// A bundle that has lost its manifest is still one.
pub(crate) fn is_bundle(folder: &Path) -> bool {
    let is_own = |name: &String| {
        name.starts_with("manifest.")
            || name.contains(".statement.")
            || name.ends_with(&lines_file(""))
    };
    names(folder).is_ok_and(|names| names.iter().any(is_own))
}

pub(crate) fn verify_bundle(
    folder: &Path,
    public_keys: &[Vec<u8>],
    progress: Progress<'_>,
) -> io::Result<Report> {
    let mut unlisted = names(folder)?;
    let sizes = unlisted.iter().flat_map(|name| fs::metadata(folder.join(name)));
    let total = sizes.map(|file| file.len()).sum();
    let progress = &|done| progress(done, total);
    let mut check = Check { folder, public_keys, report: Report::default(), progress, done: 0 };
    let Some((manifest, _)) = check.document::<Manifest>(MANIFEST, MANIFEST_FORMAT) else {
        return Ok(check.report);
    };
    let mut stems = vec![MANIFEST.to_owned()];
    let parts = Vec::from_iter(manifest.replicas.iter().filter_map(|listed| {
        unlisted.remove(&lines_file(&listed.name));
        stems.push(statement_stem(&listed.name));
        check.replica(listed, &manifest)
    }));
    for name in stems.iter().flat_map(|stem| [format!("{stem}.json"), format!("{stem}.sig")]) {
        unlisted.remove(&name);
    }
    let mut report = check.report;
    // File managers leave hidden files behind.
    for name in unlisted.iter().filter(|name| !name.starts_with('.')) {
        let problem = "this file is not part of the bundle; move it elsewhere";
        report.problem(folder.join(name).display(), problem);
    }
    let Manifest { id, created_at, since, until, tenant, missing, limits, .. } = manifest;
    report.notes.push(format!(
        "This is bundle {id}, exported at {created_at}, for {}, from {} until {}.",
        tenant.map_or("all tenants".into(), |name| format!("the tenant {name}")),
        since.as_deref().unwrap_or("the oldest receipt"),
        until.as_deref().unwrap_or("the export"),
    ));
    // A signature vouches for nothing in a bundle that has been altered.
    if report.problems.is_empty() {
        report.notes.extend(parts);
    }
    report.notes.extend(limits);
    Ok(Report { missing, ..report })
}

impl Check<'_> {
    /// Returns a sentence on what its file holds.
    fn replica(&mut self, listed: &Listed, manifest: &Manifest) -> Option<String> {
        let (name, stem) = (&listed.name, statement_stem(&listed.name));
        let (statement, hash) = self.document::<Statement>(&stem, STATEMENT_FORMAT)?;
        if hex::encode(hash) != listed.statement_sha256 || statement.bundle != manifest.id {
            let file = self.folder.join(stem + ".json");
            self.report
                .problem(file.display(), "this is not the statement that the manifest lists");
            return None;
        }
        for problem in &statement.problems {
            let place = format_args!("replica {name} found its own chain damaged at the export");
            self.report.problem(place, problem);
        }
        let file = self.folder.join(lines_file(name));
        let links = self.lines(&file, &statement, manifest.tenant.is_none());
        let links =
            links.map_err(|error| self.report.problem(file.display(), unread(&error))).ok()?;
        let Statement { receipts, checked, .. } = statement;
        self.report.receipts += receipts;
        let extent = match (links.start, checked) {
            (Some(start), _) if links.signed == links.end() => {
                self.report.signed.insert(name.clone(), links.signed);
                format!(", in lines {start} to {} of its chain", links.end())
            }
            (Some(start), _) => format!(
                ", in lines {start} to {} of its chain, of which the last were signed only at the export",
                links.end()
            ),
            (None, Some([first, last])) => {
                format!(", and checked lines {first} to {last} of its chain")
            }
            (None, None) => String::new(),
        };
        Some(format!("Replica {name} has {receipts} receipts in the period{extent}."))
    }

    fn lines(&mut self, file: &Path, statement: &Statement, is_chain: bool) -> io::Result<Links> {
        let (mut reader, mut line) = (BufReader::new(open(file)?), Vec::new());
        let (mut links, mut count, mut hash) = (Links::default(), 0, [0; 32]);
        let expected =
            Expected { replica: &statement.replica, public_keys: self.public_keys, head: None };
        while (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
            (count, self.done) = (count + 1, self.done + line.len() as u64);
            let mut problem = |text: &dyn Display| {
                self.report.problem(format_args!("{}:{count}", file.display()), text);
            };
            if line.pop_if(|last| *last == b'\n').is_none() {
                problem(&"this line has no end, or is too long to be a receipt");
                break;
            }
            hash = hash_with(hash, &line);
            if is_chain {
                links.check(&line, expected, &mut problem);
            }
            (self.progress)(self.done);
            line.clear();
        }
        if count != statement.lines {
            let problem =
                format!("it has {count} lines, and its replica signed {}", statement.lines);
            self.report.problem(file.display(), problem + ": lines were removed or added");
        } else if hash != statement.lines_hash {
            let problem =
                "these are not the lines that its replica signed: one was edited or moved";
            self.report.problem(file.display(), problem);
        }
        Ok(links)
    }

    /// Returns a file whose signature holds, with its hash.
    fn document<T: DeserializeOwned>(&mut self, stem: &str, format: &str) -> Option<(T, [u8; 32])> {
        let [file, signature] =
            ["json", "sig"].map(|end| self.folder.join(format!("{stem}.{end}")));
        let mut read = |file: &Path| {
            let mut bytes = Vec::new();
            let read =
                open(file).and_then(|own| own.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes));
            read.map_err(|error| self.report.problem(file.display(), unread(&error))).ok()?;
            Some(bytes)
        };
        let (bytes, signature) = (read(&file)?, read(&signature)?);
        let document: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let problem =
            if !is_signed(&bytes, String::from_utf8_lossy(&signature).trim(), self.public_keys) {
                "this file was edited, or is not signed by this key"
            } else if document.get("format").is_none_or(|own| own != format) {
                "this is another kind of file than its name says"
            } else if let Ok(own) = T::deserialize(&document)
                && document.get("v").is_some_and(|own| own == VERSION)
            {
                return Some((own, sha256(&bytes)));
            } else {
                "this version of the format needs a newer leasegate"
            };
        self.report.problem(file.display(), problem);
        None
    }
}

/// Opening a pipe would wait for ever.
fn open(file: &Path) -> io::Result<File> {
    if fs::metadata(file)?.is_file() {
        File::open(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

fn unread(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "this file of the bundle is missing".into(),
        _ => format!("it cannot be read: {error}"),
    }
}

fn names(folder: &Path) -> io::Result<BTreeSet<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}
