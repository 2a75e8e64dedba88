//! Passwords in URLs: `scheme://user:password@host`, and `?password=`.

use std::{net::IpAddr, ops::Range};

use super::samples::is_placeholder;

/// People leave an `@` in a password unescaped, so the last one before the host counts.
/// So they do in a user that is an email address.
pub(super) const BEFORE_HOST: &str = concat!(
    r#"://[^\x00- :/@"'<>`]*(?:@[A-Za-z0-9._-]+)?:"#,
    r#"(?:[^\x00- /@"'<>`]+(?:'[A-Za-z0-9][^\x00- /@"'<>`]*)*(?:@[^\x00- /@"'<>`,;?&]+)*|[A-Za-z0-9+/=]+)"#,
    r"@(?:tcp\()?[A-Za-z0-9._:\[\]-]*",
);
pub(super) const IN_QUERY: &str =
    r#"[?&;](?:[Pp]ass(?:word|wd)|[Pp]wd|PASSWORD|PWD)=[^\x00- &;"'<>`]+"#;
/// How far before its password a URL may begin.
const MAX_URL_BYTES: usize = 512;

/// The password within `found`, a match of either pattern that follows `before`. `None` if it is
/// a placeholder or its host is a developer's own.
pub(super) fn password(before: &str, found: &str) -> Option<Range<usize>> {
    let (span, user, host) = match found.strip_prefix("://") {
        Some(rest) => {
            let (login, host) = rest.rsplit_once('@')?;
            let (user, password) = login.split_once(':')?;
            let start = "://:".len() + user.len();
            // In a web address, a slash begins the path. Elsewhere it may be a password's base64.
            let is_path = password.contains('/')
                && (["http", "https", "ws", "wss"].iter().any(|own| before.ends_with(own))
                    || !password.contains(|c: char| c.is_ascii_uppercase()));
            let host = host.trim_start_matches("tcp(");
            (!begins_with_port(password) && !is_path).then_some((
                start..start + password.len(),
                user,
                host,
            ))?
        }
        None => {
            let near = before
                .get(before.floor_char_boundary(before.len().saturating_sub(MAX_URL_BYTES))..)?;
            let (_, rest) = near.rsplit([' ', '\n', '"', '\'']).next()?.rsplit_once("://")?;
            let host = rest.split(['/', '?', ';']).next()?.rsplit('@').next()?;
            (found.find('=')? + 1..found.len(), "", host)
        }
    };
    let password = found.get(span.clone())?;
    (password != user && !is_placeholder(password) && !is_local(host)).then_some(span)
}

/// Whether `text` begins with a port, as after the colon in `https://host:8080,ann@example.com`,
/// which has no password.
pub(super) fn begins_with_port(text: &str) -> bool {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    (1..=5).contains(&(text.len() - rest.len())) && rest.starts_with(['/', ',', ';', '?', '#', '|'])
}

/// `host` may have a port.
fn is_local(host: &str) -> bool {
    let name = match host.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => host.split([':', ']']).next(),
    };
    let name = name.unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
    match name.parse::<IpAddr>() {
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => {
            !name.contains('.') || name.ends_with(".localhost") || name == "host.docker.internal"
        }
    }
}
