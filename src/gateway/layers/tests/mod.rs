//! Each step's own tests. They start no process: `rig` builds a gateway in this one.

mod admit;
mod answer_locally;
mod authenticate;
mod authorize;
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
mod relay;
mod rewrite;
mod rig;
mod route;
mod server;
mod site;
