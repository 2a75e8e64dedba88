//! Work that outlasts a message: tasks, jobs and permits.

pub(super) mod jobs;
pub(super) mod permits;
pub(super) mod record;
pub(super) mod tasks;
