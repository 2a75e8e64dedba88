//! Settings that are valid, and that an operator should know to be in force.

use bytesize::ByteSize;

use crate::{
    config::{AuthKind, Issuer, Limits, Program, Proxy, Settings, is_bare_variable, is_loopback},
    fair::memory::Budget,
    gateway::Core,
    lease::Identity,
};

/// After a reload, only the cautions that the `old` settings did not have are logged.
pub(crate) fn log(core: &Core, old: Option<&Settings>) {
    let known = old.map(of).unwrap_or_default();
    for caution in of(&core.settings).iter().filter(|caution| !known.contains(caution)) {
        tracing::warn!("{caution}");
    }
    // An upstream whose sandbox is broken starts no process, and the others go on.
    for problem in core.upstreams.values().filter_map(|upstream| upstream.try_sandbox().err()) {
        tracing::error!("{problem}");
    }
}

pub(crate) fn of(settings: &Settings) -> Vec<String> {
    let mut cautions: Vec<_> = missing_programs(settings).collect();
    if settings.policy.files.is_none() && settings.policy.authzen.is_none() {
        cautions.push("no policy is configured, so any authenticated caller is allowed".to_owned());
    }
    let mut password = settings.store.iter().flat_map(|store| &store.password);
    if password.any(|text| is_bare_variable(text)) {
        cautions.push(
            "the store's password is the literal text `$NAME`; to read a variable, write `${NAME}`"
                .to_owned(),
        );
    }
    let mut engine = settings.policy.authzen.iter().flat_map(|engine| engine.urls());
    if engine.any(|url| url.scheme() == "http" && !is_loopback(url)) {
        cautions.push(
            "the policy engine's answers cross the network unencrypted; use https under \
             [policy.authzen]"
                .to_owned(),
        );
    }
    cautions.extend(settings.sinks.iter().filter(|sink| sink.reveals_in_clear()).map(|sink| {
        format!(
            "sink {} sends names across the network unencrypted; use https or syslog+tls",
            sink.name()
        )
    }));
    cautions.extend(unused_proxy(settings));
    cautions.extend(too_little_memory(&settings.limits));
    let behind_tls = settings.public_url.as_ref().is_some_and(|url| url.scheme() == "https");
    if !settings.listen.ip().is_loopback() && settings.tls.is_none() && !behind_tls {
        cautions.push(
            "credentials cross the network unencrypted; set [tls], or an https `public_url` if a \
             proxy in front handles TLS"
                .to_owned(),
        );
    }
    if settings.tls.is_none()
        && settings.admin.listen.is_some_and(|address| !address.ip().is_loopback())
    {
        cautions.push(
            "the admin port has no TLS, and is not on loopback; set [tls], or a loopback address \
             as `listen` under [admin]"
                .to_owned(),
        );
    }
    let public = settings.upstreams.iter().filter(|(_, upstream)| upstream.public);
    cautions.extend(public.map(|(name, _)| {
        format!("upstream {name} is public: anyone may call it, whatever policy says")
    }));
    cautions.extend(settings.observed().iter().map(|name| {
        format!(
            "upstream {name} is in observe mode: calls that policy would refuse are recorded and \
             allowed"
        )
    }));
    if settings.uses(AuthKind::Oauth) {
        let without_login = settings.issuers.iter().filter(|issuer| issuer.login.is_none());
        cautions.extend(without_login.map(|Issuer { url, .. }| {
            format!("users of {url} cannot open consent links; give that issuer a `login`")
        }));
    }
    for (name, upstream) in &settings.upstreams {
        if settings.store.is_some() && upstream.processes.is_some() {
            cautions.push(format!(
                "upstream {name} is a stdio server, which runs on one replica; the load balancer \
                 must send all of its requests to that replica"
            ));
        }
        if upstream.processes.as_ref().is_some_and(|own| own.egress.is_some() && !own.sandbox) {
            cautions.push(format!(
                "upstream {name} can bypass its egress rules if it ignores its proxy variables; \
                 `sandbox = true` prevents that"
            ));
        }
    }
    cautions
}

/// Other programs on this machine would use the proxy in these variables, so it may be the only way.
fn unused_proxy(settings: &Settings) -> Option<String> {
    let from_env = Proxy::Env.matcher().filter(|_| settings.proxy.is_none())?;
    let upstreams = settings.upstreams.values().filter(|upstream| upstream.proxy.is_none());
    let servers = upstreams.flat_map(|own| own.destinations.values()).filter_map(|own| own.web());
    let someone =
        Identity { tenant: Some("a".into()), principal: "a".into(), ..Identity::default() };
    let urls = (servers.filter_map(|web| web.url.fill(&someone)))
        .chain(settings.issuers.iter().map(|issuer| issuer.url.clone()))
        .chain(settings.policy.authzen.iter().flat_map(|own| own.urls()).map(|url| url.to_string()))
        .chain(settings.content.classifier.iter().map(|own| own.url.to_string()))
        .chain(settings.approvals.webhook.iter().map(|own| own.url.to_string()))
        .chain(
            settings
                .sinks
                .iter()
                .map(|own| own.url.to_string())
                .filter(|url| url.starts_with("http")),
        )
        .chain(settings.telemetry.iter().map(|own| own.otlp.to_string()));
    urls.flat_map(|url| url.parse()).find_map(|url| from_env.intercept(&url))?;
    Some(
        "HTTPS_PROXY or HTTP_PROXY is set, but the gateway connects directly; set `proxy = \"env\"` \
         to use it, or `proxy = \"none\"`"
            .into(),
    )
}

/// Returns one message for each upstream whose program is not to be found.
pub(crate) fn missing_programs(settings: &Settings) -> impl Iterator<Item = String> {
    settings.upstreams.iter().filter_map(|(name, upstream)| {
        let program = upstream.destinations.values().find_map(|destination| {
            let Program { command, env, .. } = destination.program()?;
            let program = command.first()?.fill(&Default::default())?;
            let path = match env.get("PATH") {
                Some(own) => own.fill(&Default::default())?.into(),
                None => std::env::var_os("PATH")?,
            };
            which::which_in(&program, Some(path), upstream.working_folder())
                .is_err()
                .then_some(program)
        })?;
        Some(format!(
            "upstream {name}: there is no program `{program}`; install it or give its full path, \
             and write each argument as a separate string"
        ))
    })
}

fn too_little_memory(limits: &Limits) -> Option<String> {
    let budget = Budget::new(limits.memory());
    let request = budget.requests.largest().min(limits.request_size);
    let answer = budget.answers.largest().min(limits.message_size);
    (request < limits.request_size || answer < limits.message_size).then(|| {
        let [memory, request, answer] =
            [budget.bytes, request, answer].map(|own| ByteSize(own as u64));
        format!(
            "with {memory} of `memory`, a request can have only {request} and an answer {answer}; \
             raise `memory` under [limits], or lower `request_size` and `message_size`"
        )
    })
}
