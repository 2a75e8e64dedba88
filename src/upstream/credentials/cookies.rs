//! The cookies that servers set, such as a balancer's. Each jar is one owner's, and is kept
//! encrypted in the store, so that any replica sends the same.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderValue, header::SET_COOKIE};
use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    fair::Holder,
    lease::{Authority, FairCache, StoreError, Table},
    secret::Digest,
};

/// Servers refuse longer headers. Past this, the cookie that was set longest ago is dropped.
const MAX_JAR_BYTES: usize = 8 << 10;
const MAX_CACHED_BYTES: usize = 4 << 20;
/// Lists the upstreams that have jars, so that calls to any other ask the store for none.
const UPSTREAMS: &str = "1/upstreams";
/// Each replica's sweeper reads that list within this time.
const NEWS_TIME: Duration = Duration::from_secs(1);

/// A call waits this long for Redis, and then goes on with the copy in memory.
const REDIS_TIME: Duration = Duration::from_secs(1);
/// Each try can lose only to another answer's cookies.
const MAX_TRIES: usize = 8;

/// The names of its fields are a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::upstream) struct Jar(Vec<Cookie>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Cookie {
    name: String,
    value: String,
    until: Option<UnixMs>,
}

/// A store that fails, or has no room for a caller's new jar, costs only cookies,
/// so the copy in memory stands in for it.
pub(crate) struct Jars {
    authority: Option<Arc<Authority>>,
    lifetime: Duration,
    /// This is `None` until the store has been asked.
    upstreams: ArcSwapOption<BTreeSet<String>>,
    cached: FairCache<Digest, Jar>,
}

/// Which jar, and whether it may go into the store.
#[derive(Clone, Copy)]
pub(in crate::upstream) struct JarKey<'a> {
    pub(in crate::upstream) upstream: &'a str,
    pub(in crate::upstream) id: Digest,
    pub(in crate::upstream) holder: Holder,
    pub(in crate::upstream) is_stored: bool,
}

impl Jar {
    /// Reads a `Cookie` header.
    pub(in crate::upstream) fn of_header(header: Option<&HeaderValue>) -> Self {
        let text = header.and_then(|header| header.to_str().ok()).unwrap_or_default();
        let cookies = cookie::Cookie::split_parse(text).flatten();
        Self(cookies.map(|own| Cookie::new(&own, None)).collect())
    }

    /// Takes in the cookies of a response from the path `called`. They go to no other server, so their `Domain`
    /// and `Secure` change nothing.
    pub(in crate::upstream) fn take(&mut self, response: &HeaderMap, called: &str) {
        let lines = response.get_all(SET_COOKIE).iter().filter_map(|line| line.to_str().ok());
        for set in lines.flat_map(cookie::Cookie::parse) {
            let folder = |path: &str| format!("{}/", path.trim_end_matches('/'));
            if set.path().is_some_and(|path| !folder(called).starts_with(&folder(path))) {
                continue;
            }
            let seconds = |number: i64| u64::try_from(number).unwrap_or(0).saturating_mul(1000);
            let by_age =
                set.max_age().map(|age| clock::now().saturating_add(seconds(age.whole_seconds())));
            let until = by_age.or(set.expires_datetime().map(|at| seconds(at.unix_timestamp())));
            let cookie = Cookie::new(&set, until);
            if !self.0.contains(&cookie) && cookie.bytes() <= MAX_JAR_BYTES {
                self.0.retain(|own| own.name != cookie.name);
                self.0.push(cookie);
            }
        }
        self.0.retain(Cookie::is_current);
        while self.bytes() > MAX_JAR_BYTES {
            self.0.remove(0);
        }
    }

    /// The `Cookie` header, with those of the `configured` cookies that the server has not set anew.
    pub(in crate::upstream) fn header(&self, configured: &Self) -> Option<HeaderValue> {
        let own = || self.0.iter().filter(|own| own.is_current());
        own().next()?;
        let others = configured.0.iter().filter(|other| own().all(|own| own.name != other.name));
        let pairs = Vec::from_iter(others.chain(own()).map(|c| format!("{}={}", c.name, c.value)));
        let mut header = HeaderValue::try_from(pairs.join("; ")).ok()?;
        header.set_sensitive(true);
        Some(header)
    }

    pub(in crate::upstream) fn bytes(&self) -> usize {
        self.0.iter().map(Cookie::bytes).sum()
    }

    fn memory(&self) -> usize {
        self.bytes() + 96 * self.0.len()
    }
}

impl Cookie {
    fn new(cookie: &cookie::Cookie<'_>, until: Option<UnixMs>) -> Self {
        Self { name: cookie.name().into(), value: cookie.value().into(), until }
    }

    fn is_current(&self) -> bool {
        self.until.is_none_or(|until| until > clock::now())
    }

    fn bytes(&self) -> usize {
        self.name.len() + self.value.len() + 3
    }
}

impl Jars {
    /// A jar that does not change is dropped after its `lifetime`.
    pub(super) fn new(authority: Option<Arc<Authority>>, lifetime: Duration) -> Arc<Self> {
        let cached = FairCache::new(MAX_CACHED_BYTES, lifetime);
        Arc::new(Self { authority, lifetime, upstreams: ArcSwapOption::empty(), cached })
    }

    /// Learns which upstreams have jars.
    pub(crate) async fn refresh(&self) {
        let stored = match &self.authority {
            Some(authority) => in_time(authority, stored_upstreams(authority)).await,
            None => None,
        };
        self.remember(stored.unwrap_or_default().1);
    }

    pub(in crate::upstream) fn may_have(&self, upstream: &str) -> bool {
        self.upstreams.load().as_ref().is_none_or(|names| names.contains(upstream))
    }

    pub(in crate::upstream) async fn load(&self, key: JarKey<'_>) -> Option<Jar> {
        if key.is_stored && self.upstreams.load().is_none() {
            self.refresh().await;
        }
        let cached = self.cached.get(&key.id);
        let authority = match &self.authority {
            Some(authority) if key.is_stored && self.may_have(key.upstream) => authority,
            _ => return cached,
        };
        // Only another replica can have changed it.
        if cached.is_some() && authority.store.shared().is_none() {
            return cached;
        }
        let name = name(authority, key.id);
        let stored = in_time(authority, authority.store.get(Table::Cookies, &name)).await.flatten();
        let jar: Option<Jar> =
            stored.and_then(|stored| authority.secret.cipher.decrypt(name.as_bytes(), &stored));
        jar.inspect(|jar| self.cached.insert(key.id, key.holder, jar.clone(), jar.memory()))
            .or(cached)
    }

    /// Changes the jar as it is now, since other answers may have come while this one was awaited.
    /// A new jar begins as `first`. Every replica sends its cookies once this has returned.
    pub(in crate::upstream) async fn change(
        &self,
        key: JarKey<'_>,
        first: &Jar,
        change: impl Fn(&mut Jar),
    ) {
        let changed = |jar: Option<Jar>| {
            let mut jar = jar.unwrap_or_else(|| first.clone());
            change(&mut jar);
            jar
        };
        self.cached.update(key.id, key.holder, |old| {
            let jar = changed(old.cloned());
            let bytes = jar.memory();
            (jar, bytes)
        });
        let is_known = self.upstreams.load().iter().any(|names| names.contains(key.upstream));
        if !is_known {
            self.remember([key.upstream.to_owned()].into());
        }
        let Some(authority) = self.authority.as_ref().filter(|_| key.is_stored) else { return };
        let (name, cipher) = (name(authority, key.id), &authority.secret.cipher);
        let stored = async {
            for _ in 0..MAX_TRIES {
                let old = authority.store.get(Table::Cookies, &name).await?;
                if old.is_none() && !authority.room.admits(key.holder).await? {
                    break;
                }
                let jar =
                    changed(old.as_ref().and_then(|old| cipher.decrypt(name.as_bytes(), old)));
                let (new, until) =
                    (cipher.encrypt(name.as_bytes(), &jar)?, clock::after(self.lifetime));
                let bytes = new.len();
                if authority.store.swap(Table::Cookies, &name, old, new, until).await? {
                    authority.room.charge(key.holder, name.as_bytes(), bytes, until);
                    break;
                }
            }
            Ok(())
        };
        let announced = in_time(authority, announce(authority, key.upstream));
        if tokio::join!(in_time(authority, stored), announced).1 == Some(true)
            && authority.store.shared().is_some()
        {
            tokio::time::sleep(NEWS_TIME).await;
        }
    }

    pub(in crate::upstream) async fn remove(&self, key: JarKey<'_>) {
        self.cached.remove(&key.id);
        if let Some(authority) = self.authority.as_ref().filter(|_| key.is_stored) {
            let name = name(authority, key.id);
            if in_time(authority, authority.store.delete(Table::Cookies, &name)).await.is_some() {
                authority.room.release(name.as_bytes());
            }
        }
    }

    fn remember(&self, names: BTreeSet<String>) {
        let all = |known: &Option<Arc<BTreeSet<_>>>| {
            Some(Arc::new(known.as_ref().map_or_else(|| names.clone(), |known| &**known | &names)))
        };
        self.upstreams.rcu(all);
    }
}

/// Puts `upstream` on the store's list, which may have been lost since the last time. Returns
/// whether it was missing there.
async fn announce(authority: &Authority, upstream: &str) -> Result<bool, StoreError> {
    let until = clock::after(Duration::from_secs(100 * 365 * 24 * 3600));
    for tried in 0..MAX_TRIES {
        let (old, mut names) = stored_upstreams(authority).await?;
        if !names.insert(upstream.to_owned()) {
            return Ok(tried > 0);
        }
        let new = Vec::from_iter(names).join(" ");
        authority.store.swap(Table::Cookies, UPSTREAMS, old, new, until).await?;
    }
    Ok(true)
}

async fn stored_upstreams(
    authority: &Authority,
) -> Result<(Option<String>, BTreeSet<String>), StoreError> {
    let stored = authority.store.get(Table::Cookies, UPSTREAMS).await?;
    let names = stored.iter().flat_map(|text| text.split(' ')).map(str::to_owned).collect();
    Ok((stored, names))
}

async fn in_time<T>(
    authority: &Authority,
    work: impl Future<Output = Result<T, StoreError>>,
) -> Option<T> {
    let time = if authority.store.shared().is_some() { REDIS_TIME } else { Duration::MAX };
    tokio::time::timeout(time, work).await.ok()?.ok()
}

fn name(authority: &Authority, id: Digest) -> String {
    format!("1/{}", authority.secret.digest("cookies", &[&id.0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(lines: &[&str]) -> Option<HeaderValue> {
        let mut jar = Jar::default();
        for line in lines {
            let response = HeaderMap::from_iter([(SET_COOKIE, line.parse().unwrap())]);
            jar.take(&response, "/v1/mcp");
        }
        jar.header(&Jar::of_header(Some(&HeaderValue::from_static("own=1; b=0"))))
    }

    #[test]
    fn cookies_are_replaced_expired_and_kept_to_their_path() {
        assert_eq!(
            after(&["a=1", "b=\"x y\"; Path=/v1/", "a=2; Secure"]).unwrap(),
            "own=1; b=\"x y\"; a=2"
        );
        assert_eq!(after(&["a=1", "a=; Max-Age=0"]), None);
        assert_eq!(after(&["a=1", "a=; Expires=Thu, 01 Jan 1970 00:00:01 GMT"]), None);
        assert_eq!(after(&["a=1; Path=/v", "c=1; Path=/admin", "junk"]), None);
        assert!(after(&["a=1; Max-Age=99999999999999999999"]).is_some());
    }

    #[test]
    fn the_oldest_cookie_gives_way_at_the_limit() {
        let lines = ["a", "c", "d"].map(|name| format!("{name}={}", "x".repeat(3000)));
        let header = after(&lines.each_ref().map(String::as_str)).unwrap();
        assert!(header.to_str().unwrap().starts_with("own=1; b=0; c=x"));
    }
}
