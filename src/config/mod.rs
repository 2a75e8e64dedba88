//! `leasegate.toml`, turned into checked settings.

mod approvals;
mod auth;
mod changes;
mod container;
mod content;
mod cut;
mod destination;
mod egress;
mod exposure;
mod form;
mod issuer;
mod limits;
mod load;
mod named;
mod operators;
mod own_files;
mod policy;
mod processes;
mod provider;
mod proxy;
mod reach;
mod receipts;
mod registration;
mod reload;
mod schema;
mod served;
mod settings;
mod shares;
mod signals;
mod sinks;
mod store;
mod telemetry;
mod template;
mod tenancy;
mod tool;
mod upstream;
mod value;

pub(crate) use approvals::{Approvals, Quarantine, Webhook};
pub(crate) use auth::{Auth, AuthKind};
pub(crate) use changes::SettingValues;
pub(crate) use content::{
    Bounds, Classifier, Content, Optional, Projection, Redact, Screening, Secrets,
    credential_candidates, names_credential,
};
pub(crate) use cut::is_cut_to;
pub(crate) use destination::{ClientTls, Destination, Program, Transport};
pub(crate) use egress::{Egress, HostRule, host_of};
pub(crate) use exposure::overreach;
pub(crate) use issuer::{Introspection, Issuer};
pub(crate) use limits::Limits;
pub(crate) use load::{FileError, parse_toml, read_config, read_text};
pub(crate) use operators::{KeyLimits, Login, Operator, Role};
pub(crate) use own_files::{OwnFiles, own_files, spellings};
pub(crate) use policy::{Authzen, Policy, PolicyFiles, Spot};
pub(crate) use processes::{Isolation, Processes};
pub(crate) use provider::Provider;
pub(crate) use proxy::{Proxies, Proxy};
pub(crate) use reach::Reach;
pub(crate) use receipts::{Receipts, Sync, WhenFull};
pub(crate) use registration::{ClientAuth, Registration};
pub(crate) use schema::json_schema;
pub(crate) use served::{PolicyLinks, Served};
pub(crate) use settings::{Settings, Tls};
pub(crate) use shares::{Rate, Share};
pub(crate) use signals::{Delivery, Signals};
pub(crate) use sinks::{Sink, SinkFormat, SinkStart, SinkUrl};
pub(crate) use store::{RedisUrl, Store};
pub(crate) use telemetry::Telemetry;
pub(crate) use template::{Slot, Template};
pub(crate) use tenancy::{mixes_tenants, shares_names};
pub(crate) use tool::{
    FactRule, FactType, Identifier, Issues, Piece, Pointer, ResourceRule, Source, ToolRule, Tools,
};
pub(crate) use upstream::{MEMORY_FILE, Upstream};
pub(crate) use value::{is_bare_variable, is_loopback, origin_of};

#[cfg(test)]
mod tests;
