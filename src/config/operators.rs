//! `[[operators]]`: who may use the admin port besides the admin token, and for what.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{form, value};

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Table")]
#[schemars(with = "Table")]
pub(crate) struct Operator {
    pub(crate) login: Login,
    pub(crate) roles: Vec<Role>,
    pub(crate) tenant: Option<String>,
    /// The tenant of its token does not confine it. `tenant` then only says whose tokens count.
    pub(crate) all_tenants: bool,
    /// Other names under which this person calls tools.
    pub(crate) calls_as: Vec<String>,
}

pub(crate) enum Login {
    Key { name: String, key: String },
    Token { issuer: String, audience: String, principal: Option<String>, group: Option<String> },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Viewer,
    Approver,
    Auditor,
    Admin,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Table {
    /// The name of an operator who signs in with `key`. Receipts record it.
    name: Option<String>,
    /// That operator's key, of at least 32 characters.
    #[serde(default, deserialize_with = "value::secret::<_, 32>")]
    #[schemars(with = "Option<form::Secret>")]
    key: Option<String>,
    /// For operators who sign in with a token: the `url` of one of the `issuers`.
    issuer: Option<String>,
    /// The `aud` of their tokens. It must differ from the one that agents use.
    audience: Option<String>,
    /// The user whose tokens count.
    principal: Option<String>,
    /// The group whose members' tokens count.
    group: Option<String>,
    /// What the operator may do: one role, or a list.
    #[serde(deserialize_with = "value::strings")]
    #[schemars(with = "form::OneOrMany<Role>")]
    role: Vec<String>,
    /// The only tenant that the operator may see and manage.
    tenant: Option<String>,
    /// Let an operator whose token names a tenant work across all tenants.
    #[serde(default)]
    all_tenants: bool,
    /// Other names under which this person calls tools, so that they cannot approve their own
    /// requests.
    #[serde(default, deserialize_with = "value::strings")]
    #[schemars(with = "form::Strings")]
    calls_as: Vec<String>,
}

impl Operator {
    /// What receipts call whoever has the admin token.
    pub(crate) const ADMIN_TOKEN: &str = "admin-token";
}

impl TryFrom<Table> for Operator {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, Self::Error> {
        let Table { name, key, issuer, audience, principal, group, role, tenant, calls_as, .. } =
            table;
        let all_tenants = table.all_tenants;
        let login = match (name, key, issuer, audience, principal.is_some() || group.is_some()) {
            (Some(name), ..) if name.is_empty() || name == Self::ADMIN_TOKEN => {
                return Err("give this operator a `name` that is neither empty nor admin-token");
            }
            (Some(_), ..) if all_tenants && tenant.is_some() => {
                return Err("give an operator with a key either `tenant` or `all_tenants`");
            }
            (Some(name), Some(key), None, None, false) => Login::Key { name, key },
            (None, None, Some(issuer), Some(audience), true) => {
                Login::Token { issuer, audience, principal, group }
            }
            _ => {
                return Err(
                    "give an operator either `name` and `key`, or `issuer`, `audience` and \
                            a `principal` or `group`",
                );
            }
        };
        let roles = role.iter().map(|role| serde_json::from_value(role.to_lowercase().into()));
        let roles = roles.collect::<Result<_, _>>();
        let remedy =
            r#"write `role` as "viewer", "approver", "auditor" or "admin", or a list of them"#;
        Ok(Self { login, roles: roles.or(Err(remedy))?, tenant, all_tenants, calls_as })
    }
}

/// What is wrong with the operators of `settings`, taken together with the rest.
pub(super) fn problem(settings: &super::Settings) -> Option<String> {
    let mut keys = Vec::from_iter(&settings.admin.token);
    settings.operators.iter().find_map(|operator| match &operator.login {
        Login::Key { name, key } if keys.contains(&key) => {
            Some(format!("the operator {name:?} shares a key; give each their own"))
        }
        Login::Key { key, .. } => {
            keys.push(key);
            None
        }
        Login::Token { issuer, audience, .. } => {
            match settings.issuers.iter().find(|own| own.url == *issuer) {
                None => Some(format!("an operator's issuer is {issuer}; add it to [[issuers]]")),
                Some(own) if settings.is_for_clients(own, audience) => Some(format!(
                    "agents hold tokens for {audience}; give operators an `audience` of their own"
                )),
                Some(_) => None,
            }
        }
    })
}
