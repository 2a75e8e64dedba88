//! `leasegate doctor`. It leaves nothing changed, so it is safe beside a running gateway.

use std::{fmt::Display, path::Path, sync::Arc, time::Duration};

use bytesize::ByteSize;
use futures_util::{StreamExt, future::join_all, stream};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::{
    Outcome,
    arguments::Visitor,
    survey::{self, Unlisted},
    terminal::{printable, say, show},
};
use crate::{
    app::cautions,
    client::BoxError,
    clock,
    config::{Issuer, Settings, Sink},
    content::Classifier,
    gateway::{consent_link, listener},
    identity,
    lease::{Access, Identity, Target},
    policy::{Authzen, Compiled},
    receipts::Capacity,
    signals,
    sinks::{self, Position},
    state::{StateDir, is_running},
    store::Redis,
    traces::Tracer,
    upstream::{self, Failure, UNAVAILABLE, Upstream, Vault},
};

const ANSWER_TIME: Duration = Duration::from_secs(10);
/// A sink that is further behind gets a warning.
const LONG_LAG_MS: u64 = 300_000;

#[derive(Serialize)]
struct Finding {
    part: String,
    status: &'static str,
    detail: String,
    remedy: Option<&'static str>,
}

pub(super) async fn doctor(config: &Path, visitor: &Visitor) -> Outcome {
    let settings = Settings::load(config)?;
    let servers = upstream::all(&settings, &Arc::new(Vault::without_users()), &Default::default())?;
    let in_order = settings.upstreams.keys().filter_map(|name| servers.get(name.as_str()));
    let upstreams = stream::iter(in_order)
        .map(|own| upstream(&settings, own, visitor))
        .buffered(survey::AT_ONCE);
    let (issuers, transmitters, classifier, engine, store, collector, sinks, upstreams) = tokio::join!(
        join_all(settings.issuers.iter().map(issuer)),
        join_all(settings.issuers.iter().map(transmitter)),
        classifier(&settings),
        engine(&settings),
        store(&settings),
        collector(&settings),
        join_all(settings.sinks.iter().map(|own| sink(&settings, own))),
        upstreams.collect::<Vec<_>>(),
    );
    let cautions = cautions::of(&settings).into_iter().map(|caution| warning("config", caution));
    let findings =
        files(&settings).into_iter().chain(issuers).chain(transmitters.into_iter().flatten());
    let findings = findings.chain(engine).chain(classifier).chain(store).chain(collector);
    let findings: Vec<_> =
        findings.chain(sinks.into_iter().flatten()).chain(upstreams).chain(cautions).collect();
    show(&json!({ "findings": findings }), || {
        for Finding { part, status, detail, remedy } in &findings {
            say(format_args!("{status:<7}  {part}: {}", printable(detail)));
            if let Some(remedy) = remedy {
                say(format_args!("         To do: {remedy}."));
            }
        }
    });
    match findings.iter().filter(|finding| finding.status == "failed").count() {
        0 => Ok(()),
        count => Err(format!("checks that failed: {count}").into()),
    }
}

fn files(settings: &Settings) -> Vec<Finding> {
    let files = settings.policy.files.as_ref();
    let policy = Compiled::load(settings, files);
    let policy = files.map(|_| {
        finding("policy", policy.map(|own| format!("{} policies", own.len())), "correct that file")
    });
    let tls =
        settings.tls.as_ref().map(|own| listener::tls(own).map(|_| "the key fits the certificate"));
    let tls = tls.map(|outcome| finding("tls", outcome, "correct `cert` and `key` under [tls]"));
    let folder = settings
        .state_dir
        .ancestors()
        .find(|folder| folder.exists())
        .unwrap_or(&settings.state_dir);
    let free = tempfile::tempfile_in(folder).and_then(|file| Ok(rustix::fs::fstatvfs(file)?));
    let free = free.map(|disk| {
        format!("writable, with {} free", ByteSize(disk.f_bavail.saturating_mul(disk.f_frsize)))
    });
    let state = finding(
        "state folder",
        free,
        "run as the gateway's user, or set `state_dir` to a folder that it can write",
    );
    let gateway = if is_running(&settings.state_dir) {
        finding("gateway", Ok::<_, &str>("running"), "")
    } else {
        warning("gateway", "not running with this config; `leasegate serve` starts it".into())
    };
    [gateway].into_iter().chain(policy).chain(tls).chain([state, receipts(settings)]).collect()
}

fn receipts(settings: &Settings) -> Finding {
    let capacity = Capacity::of(&StateDir(settings).receipts(), &settings.receipts);
    let is_short = capacity.as_ref().is_ok_and(|own| own.days_left < Capacity::FEW_DAYS);
    let words = capacity.map(|Capacity { bytes, max_bytes, days_left }| {
        let (bytes, cap) = (ByteSize(bytes), ByteSize(max_bytes));
        let over = if days_left >= Capacity::MAX_DAYS { "over " } else { "" };
        format!("{bytes} of {cap}; {over}{} days left at the recent rate", days_left as u64)
    });
    let found = finding("receipts", words, "run as the gateway's user");
    if !is_short {
        return found;
    }
    let remedy =
        "free space on their disk, or raise `max_size` or shorten `retention` under [receipts]";
    Finding { status: "warning", remedy: Some(remedy), ..found }
}

async fn issuer(settings: &Issuer) -> Finding {
    let (tried, part) = (
        in_time(identity::try_out(settings, ANSWER_TIME / 2)).await,
        format!("issuer {}", settings.url),
    );
    if tried.as_ref().is_ok_and(|tried| tried.declines_jwts) {
        let detail = "it does not introspect JWTs, so a revoked one works until it expires; have it \
                      issue opaque tokens, or set `jwt = false` in `introspection`";
        return warning(&part, detail.into());
    }
    let remedy = "check that `url` is the `iss` of its tokens and can be reached from here; for a \
                  private certificate authority, set `ca`";
    finding(&part, tried.map(|tried| format!("{} signing keys", tried.keys)), remedy)
}

async fn transmitter(issuer: &Issuer) -> Option<Finding> {
    let tried = in_time(signals::try_out(issuer, issuer.signals.as_ref()?)).await;
    let remedy = "correct `transmitter`, the credential or `scopes` in the issuer's `signals`";
    Some(finding(&format!("signals of {}", issuer.url), tried, remedy))
}

async fn classifier(settings: &Settings) -> Option<Finding> {
    let classifier = Classifier::new(settings.content.classifier.as_ref()?, &settings.proxy());
    let tried = in_time(async { classifier?.try_out().await }).await;
    let remedy = "start it, or correct `url`, `headers` and `tls` under [content.classifier]";
    Some(finding("classifier", tried.map(|()| "it gives a verdict"), remedy))
}

async fn engine(settings: &Settings) -> Option<Finding> {
    let engine = Authzen::new(settings).transpose()?;
    let caller = Identity {
        issuer: Identity::KEY_ISSUER.into(),
        principal: "leasegate-doctor".into(),
        ..Identity::default()
    };
    let name = settings.upstreams.keys().next()?.as_str().into();
    let access = Access::read(&name, Target::Tool("leasegate-doctor".into()));
    let answer = in_time(async { engine?.try_out(&caller, &access).await }).await;
    let describe = |allows| {
        if allows {
            "it answers, and ALLOWS a made-up user to call a made-up tool"
        } else {
            "it answers, and denies a made-up user"
        }
    };
    Some(finding(
        "engine",
        answer.map(describe),
        "start it, or correct `url`, `headers` and `tls` under [policy.authzen]",
    ))
}

async fn store(settings: &Settings) -> Vec<Finding> {
    let Some(redis) = &settings.store else {
        return vec![finding(
            "store",
            Ok::<_, &str>("embedded, in the state folder; not opened"),
            "",
        )];
    };
    let cautions = in_time(Redis::try_out(redis)).await;
    let remedy =
        "start it, or correct `redis`, `password` and `tls` under [store], or its user's ACL";
    let reached = finding(
        "store",
        cautions.as_ref().map(|_| "Redis allows each command that the gateway sends"),
        remedy,
    );
    let cautions =
        cautions.into_iter().flatten().map(|caution| warning("store", format!("Redis {caution}")));
    [reached].into_iter().chain(cautions).collect()
}

async fn collector(settings: &Settings) -> Option<Finding> {
    let tracer = Tracer::new(settings.telemetry.as_ref()?, &settings.proxy());
    let sent = in_time(async { tracer?.try_out().await }).await;
    Some(finding(
        "collector",
        sent.map(|()| "it accepts traces"),
        "start it, or correct `otlp`, which usually ends in /v1/traces",
    ))
}

/// Tries the destination, and adds what the gateway has stored of its own deliveries.
async fn sink(settings: &Settings, sink: &Sink) -> Vec<Finding> {
    let part = format!("sink {} ({})", sink.name(), sink.url);
    let remedy = "start its receiver, or correct its `url`, `headers` and `tls`";
    let mut findings = vec![finding(&part, in_time(sinks::try_out(sink, settings)).await, remedy)];
    let stored = Position::stored(&StateDir(settings).receipts(), sink);
    findings.extend(
        stored
            .as_ref()
            .err()
            .map(|why| warning(&part, format!("its position cannot be read: {why}"))),
    );
    let position = stored.ok().flatten().unwrap_or_default();
    let behind = position.waiting_since.map(|since| {
        format!("it has yet to deliver the receipts from {} on", clock::rfc3339(since))
    });
    if let Some((since, why)) = &position.failure {
        let behind = behind.map(|text| format!("; {text}")).unwrap_or_default();
        let problem = format!(
            "the gateway's deliveries fail since {}: {why}{behind}",
            clock::rfc3339(*since)
        );
        findings.push(finding(&part, Err::<&str, _>(problem), remedy));
    } else if position
        .waiting_since
        .is_some_and(|since| clock::now().saturating_sub(since) > LONG_LAG_MS)
    {
        findings.extend(behind.map(|text| warning(&part, text)));
    }
    if position.lost_lines() > 0 {
        let lost = position.lost_lines();
        findings.push(warning(&part, format!("{lost} lines never reached it; the log says why")));
    }
    findings
}

async fn upstream(settings: &Settings, upstream: &Upstream, visitor: &Visitor) -> Finding {
    let (part, mode) = (format!("upstream {}", upstream.name), upstream.settings.mode_name());
    if let Err(problem) = upstream.try_sandbox() {
        return finding(
            &part,
            Err::<&str, _>(problem),
            "install bubblewrap, and allow unprivileged user namespaces",
        );
    }
    if let Some(credential) = survey::consent_of(upstream, visitor) {
        let document = consent_link::document(&settings.base_url(), &upstream.name);
        let issuer = in_time(credential.try_consent(&document)).await;
        let found = |issuer| {
            format!(
                "users can consent at {issuer}; its tools were not tried, since that takes a consent"
            )
        };
        return finding(
            &part,
            issuer.map(found),
            "correct its `url`, or `issuer` and `client_id` in its `auth`",
        );
    }
    let tools = survey::offer(settings, upstream, visitor).await.map(|offer| offer.tools);
    let remedy = match &tools {
        Err(Unlisted::Failed(UNAVAILABLE)) => "correct its `auth`, as the warning above says",
        Err(
            why @ (Unlisted::Nobody(_)
            | Unlisted::Failed(Failure::NeedsConsent | Failure::NoCredential(_))),
        ) => {
            return warning(&part, format!("not tried: {why}"));
        }
        _ if upstream.is_stdio() => {
            "run its `command` by hand in the config's folder, or set `show_stderr = true`"
        }
        Err(Unlisted::Failed(Failure::Unauthorized)) => {
            "correct its `headers` or `auth`, or the password in `proxy`"
        }
        Err(Unlisted::Failed(Failure::PROXY_CUT)) => {
            "check the password in `proxy`, and that the proxy reaches the server"
        }
        Err(Unlisted::Failed(Failure::Unreachable) | Unlisted::Late) => {
            "start it, or correct the host, port or `tls` of its `url`, or `proxy`"
        }
        _ => "check that `url` is its Streamable HTTP endpoint, which usually ends in /mcp",
    };
    finding(&part, tools.map(|tools| format!("{} tools; mode {mode}", tools.len())), remedy)
}

async fn in_time<T>(step: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
    timeout(ANSWER_TIME, step).await.or(Err("no answer within 10 s"))?
}

fn finding(
    part: &str,
    outcome: Result<impl Display, impl Display>,
    remedy: &'static str,
) -> Finding {
    let (status, detail, remedy) = match outcome {
        Ok(detail) => ("ok", detail.to_string(), None),
        Err(problem) => ("failed", problem.to_string(), Some(remedy)),
    };
    Finding { part: part.into(), status, detail, remedy }
}

fn warning(part: &str, detail: String) -> Finding {
    Finding { part: part.into(), status: "warning", detail, remedy: None }
}
