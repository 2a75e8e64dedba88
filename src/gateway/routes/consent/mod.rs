//! The link at which a user lets the gateway use a server in their name.
//!
//! Anyone may come by a link, so the browser first proves whose it is. Each step then hands the
//! next an encrypted cookie, and a step that is opened in another browser leads nowhere.

mod cookies;
mod page;
pub(super) mod steps;
