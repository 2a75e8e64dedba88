//! Long lists and many resources.
