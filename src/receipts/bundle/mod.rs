//! Bundles: the receipts of a period, which verify with the public key alone.
//! `docs/reference/bundles.md` has the format.

mod check;
mod documents;
mod recent;
mod walk;

pub(crate) use check::{is_bundle, verify_bundle};
pub(crate) use documents::{Order, Part, Piece, lines_file, manifest};
pub(crate) use walk::Walk;
