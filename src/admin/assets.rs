//! The console's files. They hold no data, so they need no credential.

use axum::{Router, http::header, routing::get};

/// No markup or script that a name could carry would run, and nothing can be sent elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal)*) => {
        [$((concat!("/console/", $name), include_str!(concat!("console/", $name)))),*]
    };
}

pub(super) fn router() -> Router {
    let files = files!(
        "access.js" "api.js" "app.js" "approvals.js" "card.js" "changes.js" "console.css"
        "decisions.js" "dialog.js" "dom.js" "effects.js" "feed.js" "filters.js" "fleet.js"
        "format.js" "icon.svg" "keyboard.js" "keychanges.js" "keyfields.js" "keyimport.js"
        "keynew.js" "keys.js" "keywork.js" "list.js" "live.js" "notices.js" "payload.js"
        "plot.js" "quarantine.js" "reason.js" "receipt.js" "refusals.js" "revocations.js"
        "revoke.js" "route.js" "rows.js" "running.js" "secret.js" "shell.js" "signin.js"
        "summary.js" "table.js" "task.js" "tasks.js" "theme.js" "timeline.js" "types.js"
        "upstreams.js" "usage.js" "widgets.js"
    );
    let files = files.into_iter().chain([("/", include_str!("console/index.html"))]);
    files.fold(Router::new(), |router, (path, text)| {
        let media_type = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
