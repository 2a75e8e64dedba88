//! What rewriting a request did and found, which the new message does not show.

use http::HeaderMap;

use crate::{
    lease::{Changed, Flaw, PathFlaw, Resource},
    mcp::Message,
};

#[derive(Default)]
pub(crate) struct Changes {
    /// The call reaches these besides the resources that it names.
    pub(crate) resources: Vec<Resource>,
    pub(crate) flaw: Option<Flaw>,
    /// The sentence about `flaw` that its receipt gets.
    pub(crate) fault: Option<Box<str>>,
    pub(crate) path_flaw: Option<PathFlaw>,
    pub(crate) changed: Changed,
    /// The message and its headers as they came, if they were rewritten before the tool's effect
    /// was known.
    pub(crate) original: Option<Box<(Message, HeaderMap)>>,
    /// Each string that was replaced is here as it was and as it is.
    pub(crate) texts: Vec<(String, String)>,
}
