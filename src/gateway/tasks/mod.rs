//! The `tasks/*` methods, and the record of a new task. What a server says of a task passes the
//! gate in `release/task.rs`.

pub(crate) mod authorize;
pub(crate) mod bound;
pub(crate) mod cancel;
pub(crate) mod create;
pub(crate) mod input;
pub(crate) mod kept;
pub(crate) mod list;
pub(crate) mod status;
