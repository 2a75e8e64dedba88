//! The names that the gateway goes by, and the web pages that may call it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use http::{HeaderValue, Method, StatusCode, header, request::Parts, uri::Authority};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::Url;

use super::fault::Fault;
use crate::{
    config::{Settings, is_loopback, origin_of},
    mcp::headers,
};

const PREFLIGHT_TIME: Duration = Duration::from_secs(600);

const FOREIGN_HOST: Fault = Fault::Http(
    StatusCode::MISDIRECTED_REQUEST,
    "the gateway does not accept this Host header; set `public_url`, or add the name to \
     `allowed_hosts`",
);
const FOREIGN_ORIGIN: Fault = Fault::Http(
    StatusCode::FORBIDDEN,
    "this web page may not call the gateway; add its origin to `allowed_origins`",
);

pub(crate) struct Site {
    /// It has no final slash.
    pub(crate) url: String,
    public: Option<Url>,
    scheme: &'static str,
    address: SocketAddr,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Site {
    pub(super) fn new(settings: &Settings) -> Self {
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        let (public, url) = (settings.public_url.clone(), settings.base_url());
        let named = settings.allowed_hosts.iter().filter_map(|host| host.parse::<Authority>().ok());
        let mut hosts: Vec<_> =
            named.map(|host| host.host().trim_end_matches('.').to_owned()).collect();
        hosts.extend(
            public
                .iter()
                .chain(&settings.peer_url)
                .filter_map(|url| Some(url.host_str()?.trim_end_matches('.').to_owned())),
        );
        let mut origins = settings.allowed_origins.clone();
        origins.extend(Url::parse(&url).map(|url| origin_of(&url)));
        Self { url, public, scheme, address: settings.local_address(), hosts, origins }
    }

    /// Refuses a request that DNS rebinding may have brought. Returns the base of the URL that the
    /// client called, which a made-up `Host` cannot turn into another gateway's.
    pub(super) fn base(&self, request: &Parts) -> Result<String, Fault> {
        let header = || Authority::try_from(request.headers.get(header::HOST)?.as_bytes()).ok();
        let called = request.uri.authority().cloned().or_else(header).ok_or(FOREIGN_HOST)?;
        let host = called.host();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let named =
            self.hosts.iter().any(|known| known.eq_ignore_ascii_case(host.trim_end_matches('.')));
        let local =
            host.eq_ignore_ascii_case("localhost") || address.is_some_and(|ip| ip.is_loopback());
        if !named && !local && address.is_none() {
            return Err(FOREIGN_HOST);
        }
        let is_ours = named || (local && called.port_u16() == Some(self.address.port()));
        if self.public.is_none() && is_ours && !called.as_str().contains('@') {
            Ok(format!("{}://{called}", self.scheme))
        } else {
            Ok(self.url.clone())
        }
    }

    /// Returns the layer that lets the web page at `origin` read its answers, if it may call.
    ///
    /// Any other page is refused. CORS alone would hide the answer, and let the request through.
    pub(super) fn cors(&self, origin: &HeaderValue) -> Result<CorsLayer, Fault> {
        let url = origin.to_str().ok().and_then(|text| Url::parse(text).ok());
        let url = url.ok_or(FOREIGN_ORIGIN)?;
        let both_local =
            self.public.is_none() && is_loopback(&url) && self.address.ip().is_loopback();
        if !both_local && !self.origins.contains(&origin_of(&url)) {
            return Err(FOREIGN_ORIGIN);
        }
        Ok(CorsLayer::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_methods([Method::GET, Method::POST, Method::DELETE])
            // `Mcp-Param-*` has no fixed names, and a wildcard would not cover `Authorization`.
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([headers::SESSION, header::WWW_AUTHENTICATE, header::RETRY_AFTER])
            .vary([header::ORIGIN])
            .max_age(PREFLIGHT_TIME))
    }

    /// The path that `public_url` adds, which a proxy in front may or may not strip.
    pub(super) fn prefix(&self) -> &str {
        self.public.as_ref().map_or("", |url| url.path().trim_end_matches('/'))
    }
}
