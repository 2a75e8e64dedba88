//! `[policy]`: the Cedar files, and an outside engine that speaks AuthZEN.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, de::Error};
use url::Url;

use super::{
    ClientTls,
    destination::header_name,
    value::{self, Short},
};

#[derive(Default, Deserialize)]
#[serde(try_from = "Table")]
pub(crate) struct Policy {
    pub(crate) files: Option<PolicyFiles>,
    pub(crate) authzen: Option<Authzen>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct PolicyFiles {
    pub(crate) dir: PathBuf,
    /// The entities file. By default it is `entities.json` in `dir`, if that exists.
    pub(crate) entities: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Authzen {
    /// The URL at which discovery starts.
    #[serde(deserialize_with = "value::optional_url")]
    pub(crate) url: Option<Url>,
    #[serde(deserialize_with = "value::optional_url")]
    pub(crate) evaluation_url: Option<Url>,
    #[serde(deserialize_with = "value::optional_url")]
    pub(crate) evaluations_url: Option<Url>,
    #[serde(deserialize_with = "headers")]
    pub(crate) headers: HeaderMap,
    pub(crate) tls: ClientTls,
    /// How long the engine may take. By default it has the retry budget.
    #[serde(deserialize_with = "value::optional_duration")]
    pub(crate) timeout: Option<Duration>,
    #[serde(deserialize_with = "value::count::<_, 10_000>")]
    pub(crate) batch: usize,
    #[serde(deserialize_with = "value::count::<_, 10_000>")]
    pub(crate) max_requests: usize,
    /// Whether connecting, listing and standing streams are its business too.
    pub(crate) ask_upstream: bool,
    /// A second property of the subject that holds the groups.
    pub(crate) groups_as: Option<String>,
    pub(crate) model_id: Option<Spot>,
    pub(crate) revision: Option<Spot>,
}

/// Where in an engine's answer something stands.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum Spot {
    Pointer(String),
    Header(HeaderName),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    dir: Option<PathBuf>,
    entities: Option<PathBuf>,
    #[serde(default, deserialize_with = "authzen")]
    authzen: Option<Authzen>,
}

impl Policy {
    pub(super) fn rebase(&mut self, folder: &Path) {
        let files =
            self.files.iter_mut().flat_map(|f| [&mut f.dir].into_iter().chain(&mut f.entities));
        let tls = self.authzen.iter_mut().flat_map(|engine| engine.tls.paths());
        files.chain(tls).for_each(|path| *path = folder.join(&path));
    }
}

impl Authzen {
    pub(crate) fn urls(&self) -> impl Iterator<Item = &Url> {
        [&self.url, &self.evaluation_url, &self.evaluations_url].into_iter().flatten()
    }
}

impl Default for Authzen {
    fn default() -> Self {
        Self {
            url: None,
            evaluation_url: None,
            evaluations_url: None,
            headers: HeaderMap::new(),
            tls: ClientTls::default(),
            timeout: None,
            // What Cerbos and OpenFGA take.
            batch: 50,
            max_requests: 128,
            ask_upstream: true,
            groups_as: None,
            model_id: None,
            revision: None,
        }
    }
}

impl TryFrom<Table> for Policy {
    type Error = &'static str;

    fn try_from(Table { dir, entities, authzen }: Table) -> Result<Self, Self::Error> {
        match (&dir, &entities, &authzen) {
            (None, Some(_), _) => Err("`entities` goes with `dir`; add that, or remove it"),
            (None, _, None) => Err("give [policy] a `dir`, an `authzen`, or both"),
            _ => Ok(Self { files: dir.map(|dir| PolicyFiles { dir, entities }), authzen }),
        }
    }
}

impl TryFrom<String> for Spot {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.starts_with('/') {
            return Ok(Self::Pointer(text));
        }
        let header = text.strip_prefix("header:").and_then(|name| name.trim().try_into().ok());
        header.map(Self::Header).ok_or(
            r#"write a JSON pointer into the answer, such as "/context/revision", or "header:NAME""#,
        )
    }
}

fn authzen<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Authzen>, D::Error> {
    let engine = match Short::<Authzen>::deserialize(from)? {
        Short::Flag(_) => return Err(D::Error::custom("write the engine's URL, or a table")),
        Short::Text(url) => {
            let url = Some(value::web_url(&url).map_err(D::Error::custom)?);
            Authzen { url, ..Authzen::default() }
        }
        Short::Table(engine) => engine,
    };
    let problem = match (&engine.url, &engine.evaluation_url, &engine.evaluations_url) {
        _ if engine.tls.cert.is_some() != engine.tls.key.is_some() => {
            "give `tls` both `cert` and `key`, or neither"
        }
        (Some(_), None, None) | (None, Some(_), _) => return Ok(Some(engine)),
        _ => "give the engine either `url`, or `evaluation_url` and optionally `evaluations_url`",
    };
    Err(D::Error::custom(problem))
}

pub(super) fn headers<'de, D: Deserializer<'de>>(from: D) -> Result<HeaderMap, D::Error> {
    let mut headers = HeaderMap::new();
    for (name, text) in BTreeMap::<String, String>::deserialize(from)? {
        let fault = |problem: &str| D::Error::custom(format!("the header `{name}` {problem}"));
        value::no_template(&text).map_err(D::Error::custom)?;
        let mut value =
            HeaderValue::try_from(text).map_err(|_| fault("needs a value without line breaks"))?;
        value.set_sensitive(true);
        if headers.insert(header_name(&name).map_err(fault)?, value).is_some() {
            return Err(fault("is given twice; keep one"));
        }
    }
    Ok(headers)
}
