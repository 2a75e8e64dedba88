//! A damaged store, and background jobs that die.
