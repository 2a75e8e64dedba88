//! URLs: letter case, default ports, dot segments and percent-encoding.

use std::path::Path;

use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::{Entry, Resolved, Resolver, path, tidy};

pub(super) fn resolve(resolver: &Resolver, text: &str) -> Option<Resolved> {
    let mut url = Url::parse(text).ok()?;
    // Parsers disagree on where a user's name ends, and it makes no other resource.
    if !url.username().is_empty() || url.password().is_some() {
        return None;
    }
    url.set_fragment(None);
    if let Some(host) = url.domain().map(|host| host.trim_end_matches('.').to_lowercase()) {
        url.set_host(Some(&host)).ok()?;
    }
    let (mut also, mut entry, mut sent) = (Vec::new(), Entry::Unseen, None);
    if url.scheme() == "file" && resolver.local {
        let path = path::resolve(resolver, url.to_file_path().ok()?.to_str()?)?;
        url = Url::from_file_path(&path.form).ok()?;
        (entry, sent) = (path.entry, path.sent);
        also.extend(path.also.into_iter().chain([path.form]));
    }
    let (front, rest) = (&url[..Position::BeforePath], &url[Position::BeforePath..]);
    let url = Url::parse(&format!("{front}{}", unescaped(rest)?)).ok()?;
    // Servers decode and cut parameters off in either order.
    let has = |marks: [&str; 2]| marks.iter().any(|mark| url.path().contains(mark));
    if has([";", "%3B"]) && has(["%2F", "%5C"]) {
        return None;
    }
    also.extend(loosest(&url).filter(|loosest| *loosest != url).map(String::from));
    Some(Resolved { form: url.into(), also, entry, sent })
}

/// As in RFC 3986: unreserved characters stand as themselves, and other escapes in upper case.
fn unescaped(text: &str) -> Option<String> {
    let mut parts = text.split('%');
    let mut plain = parts.next()?.to_owned();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        match *hex::decode(digits).ok()?.first()? {
            byte if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                plain.push(byte.into())
            }
            byte => plain += &format!("%{byte:02X}"),
        }
        plain += rest;
    }
    Some(plain)
}

/// As the most lenient web server reads it: decoded, with `\` for `/`, and without `;` parameters
/// or empty segments.
fn loosest(url: &Url) -> Option<Url> {
    url.path_segments().map(drop)?;
    let decoded = percent_decode_str(url.path()).decode_utf8_lossy();
    let segments = decoded.split(['/', '\\']).flat_map(|segment| segment.split(';').next());
    let path = tidy(Path::new(&segments.collect::<Vec<_>>().join("/")));
    let slash = if decoded.ends_with('/') && path != Path::new("/") { "/" } else { "" };
    let mut loosest = url.clone();
    loosest.set_path(&format!("{}{slash}", path.to_str()?.replace('%', "%25")));
    Some(loosest)
}
