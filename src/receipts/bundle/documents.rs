//! The signed files of a bundle: a statement for each replica, and the manifest.

use std::io;

use aws_lc_rs::signature::KeyPair;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::Field,
    secret::{Digest, Secret, sha256},
};

pub(super) const VERSION: u32 = 1;
pub(super) const MANIFEST: &str = "manifest";
/// The same key signs checkpoints and both of these, so each says what it is.
pub(super) const MANIFEST_FORMAT: &str = "leasegate bundle manifest";
pub(super) const STATEMENT_FORMAT: &str = "leasegate bundle statement";

const WHOLE: &str = "Each replica's file is an unbroken part of its chain, with the checkpoints that \
    it signed at the time. It may hold a few lines from outside the period.";
const EXTRACT: &str = "A tenant's bundle holds no other tenant's lines, so it cannot hold the chain. \
    Each replica checked its chain at the export, and signed that its file has all of the tenant's \
    lines in the period. The signature shows that the gateway said so then, and does not let you \
    check the chain yourself.";
const NO_TENANT: &str = "Events that name no tenant, such as changes of policy and revocations for \
    all tenants, are not in a tenant's bundle.";
const ALWAYS: [&str; 4] = [
    "People and resources appear only as keyed hashes. Their names and the facts are encrypted, and \
     only the gateway can reveal them.",
    "Outcomes and counts of repeats are written after their receipts, so those that came after the \
     period may be missing.",
    "Receipts do not show what a server did with a call, anything that bypassed the gateway, or what \
     a crash kept from being written. Their times are those of the replicas' clocks.",
    "Whoever has the gateway's secret can sign any bundle. Take the public key from a source that you \
     trust, and not from the bundle.",
];

/// What a bundle is to hold.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) id: Uuid,
    pub(crate) created_at: UnixMs,
    pub(crate) since: Option<UnixMs>,
    /// The first moment that does not count.
    pub(crate) until: Option<UnixMs>,
    pub(crate) tenant: Option<String>,
}

/// Text for one of the bundle's files.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "BundlePiece")]
pub(crate) struct Piece {
    /// The file's name, which has no folder in it.
    pub(crate) name: String,
    /// What to append to the file, byte for byte. The file is needed even if this is empty.
    pub(crate) text: String,
}

/// What the manifest needs of a chain that has been exported.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) replica: String,
    pub(crate) receipts: u64,
    pub(crate) problems: Vec<String>,
    statement_sha256: String,
    limits: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: String,
    v: u32,
    pub(super) id: Uuid,
    pub(super) created_at: String,
    pub(super) since: Option<String>,
    pub(super) until: Option<String>,
    pub(super) tenant: Option<String>,
    /// What the tenant's lines have in `subjects`.
    tenant_hash: Option<Digest>,
    public_key: String,
    pub(super) replicas: Vec<Listed>,
    pub(super) missing: Vec<String>,
    /// What the bundle cannot show, in sentences.
    pub(super) limits: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) statement_sha256: String,
}

/// What a replica says of the lines that it has exported.
#[derive(Serialize, Deserialize)]
pub(super) struct Statement {
    pub(super) format: String,
    pub(super) v: u32,
    pub(super) bundle: Uuid,
    pub(super) replica: String,
    pub(super) exported_by: String,
    /// The first and the last line of the chain that were checked.
    pub(super) checked: Option<[u64; 2]>,
    pub(super) lines: u64,
    /// The decisions and events in the period.
    pub(super) receipts: u64,
    #[serde(with = "hex")]
    pub(super) lines_hash: [u8; 32],
    /// What the check of the chain found.
    pub(super) problems: Vec<String>,
    pub(super) limits: Vec<String>,
}

impl Order {
    /// A line whose time cannot be read is kept, so that damage shows.
    pub(super) fn covers(&self, time: &str) -> bool {
        clock::parse(time).is_none_or(|time| {
            self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|end| time < end)
        })
    }

    pub(super) fn tenant_hash(&self, secret: &Secret) -> Option<Digest> {
        self.tenant.as_ref().map(|name| Field::Tenant.digest(name, secret))
    }
}

impl Statement {
    pub(super) fn sign(self, secret: &Secret) -> io::Result<(Part, [Piece; 2])> {
        let files = signed(&statement_stem(&self.replica), &self, secret)?;
        let statement_sha256 = hex::encode(sha256(files[0].text.as_bytes()));
        let Self { replica, receipts, problems, limits, .. } = self;
        Ok((Part { replica, receipts, problems, statement_sha256, limits }, files))
    }
}

/// `missing` are the replicas that were not reached, and `former` those that have left the fleet.
/// Returns the manifest's files and its limits.
pub(crate) fn manifest(
    order: &Order,
    parts: &[Part],
    missing: &[String],
    former: &[String],
    secret: &Secret,
) -> io::Result<([Piece; 2], Vec<String>)> {
    let created_at = clock::rfc3339(order.created_at);
    let mut limits = Vec::from_iter(missing.iter().map(|name| {
        format!(
            "Replica {name} was not reached, so the bundle is not whole: it lacks its receipts."
        )
    }));
    limits.extend(former.iter().map(|name| {
        format!("Replica {name} is no longer in the fleet. Its receipts, if the period has any, are not here.")
    }));
    limits.extend(parts.iter().flat_map(|part| part.limits.clone()));
    if order.until.is_none_or(|until| until > order.created_at) {
        limits.push(format!(
            "The period ends after the export, so the bundle is whole only up to {created_at}."
        ));
    }
    let meaning: &[_] = if order.tenant.is_some() { &[EXTRACT, NO_TENANT] } else { &[WHOLE] };
    limits.extend(meaning.iter().chain(&ALWAYS).map(|own| (*own).to_owned()));
    let listed = |part: &Part| Listed {
        name: part.replica.clone(),
        statement_sha256: part.statement_sha256.clone(),
    };
    let manifest = Manifest {
        format: MANIFEST_FORMAT.into(),
        v: VERSION,
        id: order.id,
        created_at,
        since: order.since.map(clock::rfc3339),
        until: order.until.map(clock::rfc3339),
        tenant: order.tenant.clone(),
        tenant_hash: order.tenant_hash(secret),
        public_key: hex::encode(secret.signer.public_key()),
        replicas: parts.iter().map(listed).collect(),
        missing: missing.into(),
        limits,
    };
    Ok((signed(MANIFEST, &manifest, secret)?, manifest.limits))
}

pub(crate) fn lines_file(replica: &str) -> String {
    format!("{replica}.receipts.jsonl")
}

pub(super) fn statement_stem(replica: &str) -> String {
    format!("{replica}.statement")
}

/// The hash of a file's lines so far, and one more. Unlike a plain hash, it can go on at another
/// request or replica.
pub(super) fn hash_with(so_far: [u8; 32], line: &[u8]) -> [u8; 32] {
    sha256(&[&so_far, line].concat())
}

/// The signature is of the file's exact bytes, so that nothing needs a canonical form.
fn signed(stem: &str, document: &impl Serialize, secret: &Secret) -> io::Result<[Piece; 2]> {
    let text = serde_json::to_string_pretty(document)? + "\n";
    let signature = hex::encode(secret.signer.sign(text.as_bytes())) + "\n";
    Ok([
        Piece { name: format!("{stem}.json"), text },
        Piece { name: format!("{stem}.sig"), text: signature },
    ])
}
