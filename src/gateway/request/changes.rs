//! What rewriting a request did and found, which the new message does not show.

use crate::lease::{Changed, Flaw, PathFlaw, Resource};

#[derive(Default)]
pub(crate) struct Changes {
    /// The call reaches these besides the resources that it names.
    pub(crate) resources: Vec<Resource>,
    pub(crate) flaw: Option<Flaw>,
    pub(crate) path_flaw: Option<PathFlaw>,
    pub(crate) changed: Changed,
    /// Each string that was replaced is here as it was and as it is.
    pub(crate) texts: Vec<(String, String)>,
}
