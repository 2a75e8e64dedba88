//! How a command reaches the admin API. A running gateway holds the store, and must hear of every
//! change, so then the command goes through its admin port.

use std::{path::Path, sync::Arc, time::Duration};

use http::{Method, Request, header::AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

use super::{Outcome, open};
use crate::{
    admin,
    client::{self, BoxError, Trust},
    config::{FileError, Settings, read_text},
    secret::Secret,
    state::StateDir,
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

enum Way {
    Here(axum::Router),
    Port(String),
}

pub(super) enum Reached {
    Store(Embedded),
    Gateway(Api),
}

/// Without a `file`, the gateway was started without one.
pub(super) async fn with(
    file: Option<&Path>,
    command: impl AsyncFnOnce(&Api) -> Outcome,
) -> Outcome {
    let settings = open::own_settings(file)?;
    let secret = open::secret(&settings)?;
    match reach(&settings, &secret).await? {
        Reached::Gateway(api) => command(&api).await,
        Reached::Store(store) => {
            // This process may have to send the cancels itself.
            let settings = file.map(Settings::load).transpose()?.unwrap_or(settings);
            let token = StateDir(&settings).admin_token()?;
            let store = open::store(&settings, &secret, store, Role::Visitor).await?;
            let core = open::core(settings, secret, store, Arc::new(open::NoPolicy)).await?;
            let own = core.clone();
            let live = admin::Live { core: Arc::new(move || own.clone()), reload: None };
            let outcome =
                command(&Api { way: Way::Here(admin::router(live, &token)), token }).await;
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
            return Ok(Reached::Gateway(Api {
                token: state.admin_token()?,
                way: Way::Port(address),
            }));
        }
        sleep(Duration::from_millis(50)).await;
    }
    Err(FileError::new(&state.store(), "another process has it open, and no admin port answers")
        .into())
}

impl Api {
    pub(super) async fn get(&self, path: &str) -> Result<Value, BoxError> {
        self.call(Method::GET, path, &Value::Null).await
    }

    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        body: &impl serde::Serialize,
    ) -> Result<Value, BoxError> {
        let body = if method == Method::POST { serde_json::to_vec(body)? } else { Vec::new() };
        let request = Request::builder()
            .method(method)
            .header(AUTHORIZATION, format!("Bearer {}", self.token));
        let (status, answer) = match &self.way {
            Way::Here(router) => {
                let response = router
                    .clone()
                    .oneshot(request.uri(path).body(Full::<bytes::Bytes>::from(body))?)
                    .await?;
                (response.status(), response.into_body().collect().await?.to_bytes())
            }
            Way::Port(address) => {
                let request = request.uri(format!("http://{address}{path}")).body(body.into())?;
                let answer = timeout(
                    ANSWER_TIME,
                    client::fetch(
                        &client::client(Trust::Configured, &Default::default())?,
                        request,
                        MAX_ANSWER_BYTES,
                    ),
                )
                .await;
                let answer = answer.map_err(|_| "the gateway's admin port did not answer")??;
                (answer.status(), answer.into_body())
            }
        };
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        match answer.get("error").and_then(Value::as_str) {
            _ if status.is_success() => Ok(answer),
            _ if status == 401 => {
                Err("the running gateway has another admin token; use the config that it runs with"
                    .into())
            }
            Some(error) => Err(error.into()),
            None => Err(format!("the admin port answered {status}").into()),
        }
    }
}
