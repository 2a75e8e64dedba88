//! An outside service that is shown content, and says whether it may pass.

use std::{sync::Arc, time::Duration};

use http::{Request, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use crate::{
    client::{self, BoxError, Client},
    config::{self, FileError, Proxy},
    fair::{Holder, Pool},
    health::Health,
    lease::{Access, Flaw},
    mcp::{Value, headers},
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Further requests wait, within their time.
const AT_ONCE: usize = 256;
const MAX_ANSWER_BYTES: usize = 64 << 10;

pub(crate) struct Classifier {
    settings: config::Classifier,
    client: Client,
    turns: Arc<Pool>,
    health: Health,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    In,
    Out,
}

#[derive(Deserialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
enum Answer {
    Allow,
    Block,
}

impl Classifier {
    pub(crate) fn new(settings: &config::Classifier, proxy: &Proxy) -> Result<Self, FileError> {
        Ok(Self {
            client: client::client_for(&settings.url, &settings.tls, proxy)?,
            settings: settings.clone(),
            turns: Pool::of_slots(AT_ONCE),
            health: Health::new("the classifier".into()),
        })
    }

    /// Anything but a timely "allow" is a flaw.
    pub(crate) async fn flaw(
        &self,
        holder: Holder,
        direction: Direction,
        access: &Access,
        content: Value<'_>,
    ) -> Option<Flaw> {
        let (direction, upstream, tool) =
            (json!(direction), json!(access.upstream), json!(access.tool()));
        let body = format!(
            r#"{{"direction":{direction},"upstream":{upstream},"tool":{tool},"content":{}}}"#,
            content.raw()
        );
        let answer =
            timeout(self.settings.timeout.unwrap_or(TIMEOUT), self.ask(holder, body)).await;
        match self.health.note(answer.unwrap_or_else(|_| Err("no answer within `timeout`".into())))
        {
            Some(Answer::Allow) => None,
            Some(Answer::Block) => Some(Flaw::Classified),
            None => Some(Flaw::Unclassified),
        }
    }

    pub(crate) async fn try_out(&self) -> Result<(), BoxError> {
        let body = json!({ "direction": Direction::In, "upstream": "leasegate-doctor", "tool": null, "content": {} });
        self.ask(Holder::GATEWAY, body.to_string()).await.map(drop)
    }

    async fn ask(&self, holder: Holder, body: String) -> Result<Answer, BoxError> {
        let _turn = self.turns.take(holder, 1).await;
        let mut request = Request::post(&self.settings.url)
            .header(CONTENT_TYPE, headers::JSON)
            .body(body.into())?;
        request.headers_mut().extend(self.settings.headers.clone());
        let response = client::fetch(&self.client, request, MAX_ANSWER_BYTES).await?;
        // Its own words may repeat the content, so they are not logged.
        let answer = if response.status().is_success() {
            serde_json::from_slice(response.body()).ok()
        } else {
            None
        };
        answer.ok_or_else(|| {
            format!("it answered HTTP {} without a verdict", response.status()).into()
        })
    }
}
