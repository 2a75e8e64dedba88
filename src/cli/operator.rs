//! How a command reaches the admin API. A running gateway holds the store, and must hear of every
//! change, so then the command goes through its admin port.

use std::{path::Path, sync::Arc, time::Duration};

use http::{Method, Request, header::AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

use super::{Outcome, terminal::items};
use crate::{
    admin,
    app::{build, open},
    client::{self, BoxError, Client},
    config::{FileError, Settings, read_text},
    secret::Secret,
    state::{StateDir, registry},
    store::{Embedded, Role},
};

/// How long to wait for a process that has the store and does not answer: a gateway that is
/// starting or stopping, or another command.
const BUSY_TIME: Duration = Duration::from_secs(30);
const ANSWER_TIME: Duration = Duration::from_secs(120);
const MAX_ANSWER_BYTES: usize = 1 << 30;

pub(super) struct Api {
    token: String,
    way: Way,
}

/// An operator's key or token. It is no flag, since others can see a process's arguments.
const CREDENTIAL: &str = "LEASEGATE_OPERATOR_KEY";

enum Way {
    /// No gateway runs from this state folder, so the command serves the API itself. Replicas
    /// elsewhere still see a change to a store that is shared.
    Here { router: axum::Router, is_shared: bool },
    /// The API is called over HTTP, at this URL of the admin port.
    Port(String, Box<Client>),
}

/// Which gateway a command is for.
#[derive(Clone, Copy)]
pub(super) enum Whose<'a> {
    /// The gateway of this config file, or with `None` the one that was started without a file.
    Config(Option<&'a Path>),
    Port(&'a http::Uri),
}

pub(super) enum Reached {
    Store(Embedded),
    Gateway(Api),
}

pub(super) async fn with(whose: Whose<'_>, command: impl AsyncFnOnce(&Api) -> Outcome) -> Outcome {
    let file = match whose {
        Whose::Config(file) => file,
        Whose::Port(url) => {
            let unset = || {
                Err(format!("set {CREDENTIAL} to an operator's key or token, or the admin token")
                    .into())
            };
            return command(&Api::at(url, credential(unset)?)?).await;
        }
    };
    let settings = open::own_settings(file)?;
    let secret = open::secret(&settings)?;
    match reach(&settings, &secret).await? {
        Reached::Gateway(api) => command(&api).await,
        Reached::Store(store) => {
            // This process may have to send the cancels itself.
            let settings = file.map(Settings::load).transpose()?.unwrap_or(settings);
            let token = StateDir(&settings).admin_token()?;
            let store = open::store(&settings, &secret, store, Role::Visitor).await?;
            let core = build::at_start(settings, secret, store, Arc::new(open::NoPolicy)).await?;
            let (own, is_shared) = (core.clone(), core.settings.store.is_some());
            let live = admin::Live { core: Arc::new(move || own.clone()), reload: None };
            let way = Way::Here { router: admin::router(live, &token), is_shared };
            let outcome = command(&Api { way, token: credential(|| Ok(token))? }).await;
            core.journal.close().await;
            outcome
        }
    }
}

pub(super) async fn reach(settings: &Settings, secret: &Secret) -> Result<Reached, BoxError> {
    let (state, deadline) = (StateDir(settings), Instant::now() + BUSY_TIME);
    while Instant::now() < deadline {
        if let Some(store) = open::embedded(settings, secret)? {
            // Left by a gateway that was killed. The port may be someone else's by now.
            _ = std::fs::remove_file(state.admin_address());
            return Ok(Reached::Store(store));
        }
        if let Ok(address) = read_text(&state.admin_address())
            && tokio::net::TcpStream::connect(&address).await.is_ok()
        {
            let token = credential(|| Ok(state.admin_token()?))?;
            return Ok(Reached::Gateway(Api::at(&format!("http://{address}").parse()?, token)?));
        }
        sleep(Duration::from_millis(50)).await;
    }
    Err(FileError::new(
        &state.store(),
        "another process is using this store, and no admin port answers; try again, or stop that \
         process",
    )
    .into())
}

/// Finds the running gateway that was started from `config`, without reading that file. An admin
/// token that is only in the file cannot be had this way.
pub(super) async fn started_from(config: &Path) -> Option<Api> {
    let mut settings = Settings::with(Default::default());
    settings.state_dir = registry::state_in_use_by(config)?;
    let state = StateDir(&settings);
    let address = read_text(&state.admin_address()).ok()?;
    let token = credential(|| Ok(read_text(&state.admin_token_file())?.trim().into())).ok()?;
    let api = Api::at(&format!("http://{address}").parse().ok()?, token).ok()?;
    api.get("/v1/me").await.is_ok().then_some(api)
}

fn credential(otherwise: impl FnOnce() -> Result<String, BoxError>) -> Result<String, BoxError> {
    let given = std::env::var(CREDENTIAL).ok().filter(|text| !text.is_empty());
    given.map_or_else(otherwise, |text| Ok(text.trim().into()))
}

/// The members of `filter` that are set, as a query string.
pub(super) fn query(filter: &Value) -> String {
    let given = filter
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, own)| !own.is_null() && **own != false);
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let pairs = given.map(|(name, value)| (name, text(value)));
    url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

impl Api {
    fn at(url: &http::Uri, token: String) -> Result<Self, BoxError> {
        if url.scheme().is_none() {
            return Err("give --admin as a whole URL, such as http://127.0.0.1:8701".into());
        }
        let client = client::client_for(url, &Default::default(), &Default::default())?;
        Ok(Self {
            token,
            way: Way::Port(url.to_string().trim_end_matches('/').into(), client.into()),
        })
    }

    /// Whether a change reaches no gateway until one starts.
    pub(super) fn is_stopped(&self) -> bool {
        matches!(self.way, Way::Here { is_shared: false, .. })
    }

    /// Hands each page to `more`, for as long as that wants another.
    pub(super) async fn pages(
        &self,
        path: &str,
        filter: &Value,
        mut more: impl FnMut(&Value) -> Result<bool, BoxError>,
    ) -> Outcome {
        let mut after = String::new();
        loop {
            let page = self.get(&format!("{path}?{}&{after}", query(filter))).await?;
            let wants_more = more(&page)?;
            match page.get("next").filter(|next| wants_more && !next.is_null()) {
                Some(next) => after = query(&json!({ "after": next })),
                None => return Ok(()),
            }
        }
    }

    /// Fetches all of `/v1/NAME`, as if it were one page, with all that any page lacked.
    pub(super) async fn list(&self, name: &str, filter: &Value) -> Result<Value, BoxError> {
        let (mut all, mut whole) = (Vec::new(), serde_json::Map::new());
        let keep = |page: &Value| {
            all.extend_from_slice(items(page, &format!("/{name}")));
            for (key, lacking) in [("replicas", "/replicas/missing"), ("gaps", "/gaps")] {
                if !whole.contains_key(key) || !items(page, lacking).is_empty() {
                    whole.extend(page.get(key).map(|own| (key.into(), own.clone())));
                }
            }
            whole.extend(page.get("uses_since").map(|own| ("uses_since".into(), own.clone())));
            Ok(true)
        };
        self.pages(&format!("/v1/{name}"), filter, keep).await?;
        whole.insert(name.into(), all.into());
        Ok(whole.into())
    }

    pub(super) async fn get(&self, path: &str) -> Result<Value, BoxError> {
        self.call(Method::GET, path, &Value::Null).await
    }

    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        body: &impl serde::Serialize,
    ) -> Result<Value, BoxError> {
        let has_body = [Method::POST, Method::PATCH].contains(&method);
        let body = if has_body { serde_json::to_vec(body)? } else { Vec::new() };
        let request = Request::builder()
            .method(method)
            .header(AUTHORIZATION, format!("Bearer {}", self.token));
        let (status, answer) = match &self.way {
            Way::Here { router, .. } => {
                let response = router
                    .clone()
                    .oneshot(request.uri(path).body(Full::<bytes::Bytes>::from(body))?)
                    .await?;
                (response.status(), response.into_body().collect().await?.to_bytes())
            }
            Way::Port(url, client) => {
                let request = request.uri(format!("{url}{path}")).body(body.into())?;
                let answer =
                    timeout(ANSWER_TIME, client::fetch(client, request, MAX_ANSWER_BYTES)).await;
                let answer = answer.unwrap_or_else(|late| Err(late.into()));
                let answer = answer
                    .map_err(|error| format!("the admin port at {url} did not answer: {error}"))?;
                (answer.status(), answer.into_body())
            }
        };
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        match answer.get("error").and_then(Value::as_str) {
            _ if status.is_success() => Ok(answer),
            _ if status == 401 && std::env::var_os(CREDENTIAL).is_some() => {
                Err(format!("no operator has the key or token in {CREDENTIAL}").into())
            }
            _ if status == 401 => {
                Err("the running gateway has a different admin token; use the config that it was \
                     started with"
                    .into())
            }
            Some(error) => Err(error.into()),
            None => Err(format!("the admin port answered {status}").into()),
        }
    }
}
