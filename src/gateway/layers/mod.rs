//! One file for each step of a request. `stack` puts them in order, and `adapter` says how to
//! write one.

mod adapter;
mod admit;
mod answer_locally;
mod authenticate;
pub(super) mod authorize;
mod bind;
mod canonicalize;
mod deadline;
mod detach;
mod endpoint;
mod learn_schema;
mod limit;
mod parse;
mod prepare;
mod register;
mod rewrite;
mod route;
mod site;
pub(super) mod stack;
#[cfg(test)]
mod tests;
