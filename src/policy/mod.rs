//! Policy: embedded Cedar, whose set is replaced while the gateway runs, and an outside engine.

mod analysis;
mod archive;
mod authzen;
mod cedar;
mod changes;
mod compile;
mod draft;
mod engine;
mod entities;
mod evaluations;
mod grounds;
mod groups;
mod lint;
mod loader;
mod names;
mod people;
mod prepared;
mod principal;
mod reach;
mod shifts;
mod slices;
mod sources;
mod syntax;
mod unrecorded;
mod vocabulary;

pub(crate) use analysis::{Analysis, Bearing, Level, Mask, OPEN, Probe, Range, Trait, Unknown};
pub(crate) use archive::Archive;
pub(crate) use authzen::Authzen;
pub(crate) use changes::{Edit, Loaded, PolicyTexts};
pub(crate) use compile::Compiled;
pub(crate) use draft::{Checked, Covered, Fate, Present, Standing};
pub(crate) use engine::Engine;
pub(crate) use grounds::{Grounds, Rule};
pub(crate) use people::People;
pub(crate) use sources::Sources;
pub(crate) use unrecorded::Unrecorded;

#[cfg(test)]
mod tests;
