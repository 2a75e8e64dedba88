//! Access review: who may do what, and what another policy would change.

mod changes;
mod questions;
mod real_calls;

use crate::support::*;

/// The answer to `query`, which has one page.
async fn review(gateway: &Gateway, query: &str) -> Value {
    let (status, page) = gateway.api("GET", &format!("/v1/access?{query}"), json!({})).await;
    assert_eq!((status, &page["next"]), (200, &Value::Null), "{page}");
    page
}

/// Each row of the answer to `query`, as its values of `names`.
async fn rows(gateway: &Gateway, query: &str, names: &str) -> Vec<String> {
    lines(&review(gateway, query).await["access"], names)
}

fn lines(rows: &Value, names: &str) -> Vec<String> {
    fn word(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => Vec::from_iter(items.iter().map(word)).join(","),
            other => other.to_string(),
        }
    }
    let line =
        |row: &Value| Vec::from_iter(names.split(' ').map(|name| word(&row[name]))).join(" ");
    rows.as_array().unwrap().iter().map(|row| line(row).trim_end().to_owned()).collect()
}

async fn member(gateway: &Gateway, principal: &str, groups: &[&str]) -> Value {
    let caller = json!({ "principal": principal, "tenant": "acme", "groups": groups });
    let (status, key) = gateway.api("POST", "/v1/keys", caller).await;
    assert_eq!(status, 200, "{key}");
    key
}

async fn client_of(gateway: &Gateway, key: &Value) -> Client {
    Client::connect(Era::New, &gateway.url("docs"), key["key"].as_str().unwrap()).await
}
