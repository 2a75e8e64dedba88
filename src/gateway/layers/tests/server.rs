//! An upstream in the test's own process, for the two steps that send anything.

use std::sync::Arc;

use axum::{Router, response::IntoResponse};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Notify};

#[derive(Clone)]
pub(super) struct Server {
    /// The config's table for it, as the upstream `docs`.
    pub(super) table: String,
    /// It is notified of each message.
    pub(super) got: Arc<Notify>,
    messages: Arc<Mutex<Vec<Value>>>,
}

impl Server {
    /// It answers each request with `result`, or never if that is null.
    pub(super) async fn start(result: Value) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let table =
            format!("[upstreams.docs]\nurl = 'http://{}/mcp'\n", socket.local_addr().unwrap());
        let server = Self { table, got: Arc::default(), messages: Arc::default() };
        let Self { got, messages, .. } = server.clone();
        let router = Router::new().fallback(async move |body: String| {
            let message: Value = body.parse().unwrap();
            let id = message.get("id").cloned();
            messages.lock().push(message);
            got.notify_one();
            match id {
                None => http::StatusCode::ACCEPTED.into_response(),
                Some(_) if result.is_null() => std::future::pending().await,
                Some(id) => axum::Json(json!({ "jsonrpc": "2.0", "id": id, "result": result }))
                    .into_response(),
            }
        });
        tokio::spawn(async { axum::serve(socket, router).await });
        server
    }

    pub(super) fn methods(&self) -> Vec<String> {
        self.messages.lock().iter().map(|m| m["method"].as_str().unwrap().to_owned()).collect()
    }
}
