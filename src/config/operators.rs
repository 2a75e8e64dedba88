//! `[[operators]]`: who may use the admin port besides the admin token, and for what.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Settings, form, value};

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
    /// The only upstreams for which it is an approver.
    pub(crate) upstreams: Option<Vec<String>>,
    pub(crate) key_limits: KeyLimits,
}

/// What an admin of one tenant may put into keys. `None` is a key that the table does not have.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct KeyLimits {
    pub(crate) groups: Option<Vec<String>>,
    pub(crate) scopes: Option<Vec<String>>,
    /// These three are globs.
    pub(crate) principals: Option<Vec<String>>,
    pub(crate) agents: Option<Vec<String>>,
    pub(crate) purposes: Option<Vec<String>>,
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
    /// The only upstreams whose requests and withheld results this approver may see and decide on.
    #[serde(default, deserialize_with = "some_strings")]
    #[schemars(with = "Option<form::Strings>")]
    upstreams: Option<Vec<String>>,
    /// The groups that this admin of one tenant may give to keys. The default is none.
    key_groups: Option<Vec<String>>,
    /// The scopes that this admin of one tenant may give to keys. The default is none.
    key_scopes: Option<Vec<String>>,
    /// Globs of the only principals for whom this admin of one tenant may make keys. The default is
    /// any name that policy does not favour.
    key_principals: Option<Vec<String>>,
    /// The same for agents.
    key_agents: Option<Vec<String>>,
    /// The same for purposes.
    key_purposes: Option<Vec<String>>,
}

impl KeyLimits {
    /// The first of its keys that the table has.
    pub(crate) fn first_key(&self) -> Option<&'static str> {
        self.given().next().map(|(key, _)| key)
    }

    fn given(&self) -> impl Iterator<Item = (&'static str, &Vec<String>)> {
        let all = [
            ("key_groups", &self.groups),
            ("key_scopes", &self.scopes),
            ("key_principals", &self.principals),
            ("key_agents", &self.agents),
            ("key_purposes", &self.purposes),
        ];
        all.into_iter().filter_map(|(key, names)| Some((key, names.as_ref()?)))
    }
}

impl Operator {
    /// What receipts call whoever has the admin token.
    pub(crate) const ADMIN_TOKEN: &str = "admin-token";

    /// A key of its table whose limit would not hold, and the remedy.
    fn idle_limit(&self, settings: &Settings) -> Option<(&'static str, String)> {
        let is_admin = self.roles.contains(&Role::Admin);
        if let Some(upstreams) = &self.upstreams {
            if is_admin || !self.roles.contains(&Role::Approver) {
                let remedy = "`upstreams` limits an approver who is not an admin; set `role` to \
                              \"approver\", or remove `upstreams`";
                return Some(("upstreams", remedy.into()));
            }
            if let Some(name) = upstreams.iter().find(|own| !settings.upstreams.contains_key(*own))
            {
                let known =
                    Vec::from_iter(settings.upstreams.keys().map(String::as_str)).join(", ");
                let remedy = format!("no upstream is named {name:?}; write one of these: {known}");
                return Some(("upstreams", remedy));
            }
        }
        let has_tenant = !self.all_tenants
            && (self.tenant.is_some() || matches!(self.login, Login::Token { .. }));
        self.key_limits.given().find_map(|(key, names)| {
            let remedy = if !is_admin {
                format!("only an admin makes keys; set `role` to \"admin\", or remove `{key}`")
            } else if !has_tenant {
                format!(
                    "`{key}` limits an admin of one tenant; give this operator a `tenant` and no \
                     `all_tenants`, or remove `{key}`"
                )
            } else {
                names.iter().find_map(|name| value::no_template(name).err())?.into()
            };
            Some((key, remedy))
        })
    }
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
        let key_limits = KeyLimits {
            groups: table.key_groups,
            scopes: table.key_scopes,
            principals: table.key_principals,
            agents: table.key_agents,
            purposes: table.key_purposes,
        };
        let (roles, upstreams) = (roles.or(Err(remedy))?, table.upstreams);
        Ok(Self { login, roles, tenant, all_tenants, calls_as, upstreams, key_limits })
    }
}

fn some_strings<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    value::strings(from).map(Some)
}

/// What is wrong with the operators of `settings`, taken together with the rest. The number of the
/// table comes first, and then its key, if one is at fault.
pub(super) fn problem(settings: &Settings) -> Option<(usize, Option<&'static str>, String)> {
    let mut keys = Vec::from_iter(&settings.admin.token);
    settings.operators.iter().enumerate().find_map(|(number, operator)| {
        let of_login =
            login_problem(settings, &operator.login, &mut keys).map(|own| (number, None, own));
        of_login
            .or_else(|| operator.idle_limit(settings).map(|(key, own)| (number, Some(key), own)))
    })
}

/// `keys` are those that are taken.
fn login_problem<'a>(
    settings: &Settings,
    login: &'a Login,
    keys: &mut Vec<&'a String>,
) -> Option<String> {
    match login {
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
    }
}
