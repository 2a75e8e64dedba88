//! Each tenant's share of processes and of the store.
