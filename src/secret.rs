//! The keys that derive from the gateway's secret: keyed hashes, encryption and signing.

use std::fmt;

use aws_lc_rs::{
    aead,
    agreement::{ECDH_P256, PrivateKey},
    hkdf, hmac,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The first byte of everything encrypted.
const CIPHER_VERSION: u8 = 1;

/// The gateway's secret, split into one key for each use.
pub(crate) struct Secret {
    /// From the first secret that the gateway had, since what is stored is found by its hashes.
    hashing: hmac::Key,
    first_id: String,
    /// This cipher is for what is stored. It decrypts what any of the gateway's secrets encrypted.
    pub(crate) cipher: Cipher,
    /// This cipher is for what clients hold. It decrypts what a trusted secret encrypted.
    pub(crate) handles: Cipher,
    /// This cipher is for calls between replicas. It too decrypts what a trusted secret encrypted.
    pub(crate) peers: Cipher,
    pub(crate) signer: Ed25519KeyPair,
    /// The public key of every secret that may have signed receipts.
    pub(crate) public_keys: Vec<Vec<u8>>,
    /// The assertion key of each trusted secret, the current one first.
    asserting: Vec<[u8; 32]>,
}

/// The secrets around a rotation.
#[derive(Default)]
pub(crate) struct Others<'a> {
    /// The oldest first.
    pub(crate) old: &'a [String],
    pub(crate) trusts_old: bool,
    pub(crate) next: Option<&'a str>,
}

/// A keyed hash. It lets equal things be found without showing what they are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[schemars(inline, description = "", extend("pattern" = "^[0-9a-f]{32}$"))]
pub(crate) struct Digest(
    #[serde(serialize_with = "as_hex", deserialize_with = "hex::deserialize")]
    #[schemars(with = "String")]
    pub(crate) [u8; 16],
);

/// Builds a [`Digest`] from parts, none of which can run into the next.
pub(crate) struct Hasher(hmac::Context);

/// Authenticated encryption. Output is `version | key id | nonce | ciphertext`.
pub(crate) struct Cipher {
    own: CipherKey,
    /// These only open.
    others: Vec<CipherKey>,
}

struct CipherKey {
    id: [u8; 4],
    key: aead::LessSafeKey,
    nonces: hmac::Key,
}

#[derive(Debug, thiserror::Error)]
#[error("a cryptographic operation failed")]
pub(crate) struct CryptoError;

impl Secret {
    pub(crate) fn new(text: &str) -> Result<Self, CryptoError> {
        Self::among(text, &Others::default())
    }

    pub(crate) fn among(text: &str, others: &Others<'_>) -> Result<Self, CryptoError> {
        let old = || others.old.iter().map(String::as_str);
        let all: Vec<_> = old().chain(others.next).collect();
        let trusted: Vec<_> =
            if others.trusts_old { all.clone() } else { others.next.into_iter().collect() };
        let first = old().next().unwrap_or(text);
        let key = |text: &str, purpose: &str| CipherKey::new(&derive(text.as_bytes(), purpose)?);
        let cipher = |purpose, others: &[&str]| {
            let others = others.iter().map(|own| key(own, purpose)).collect::<Result<_, _>>()?;
            Ok::<_, CryptoError>(Cipher { own: key(text, purpose)?, others })
        };
        let signer = |text: &str| {
            let seed = derive(text.as_bytes(), "signing")?;
            Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| CryptoError)
        };
        let public_key = |text: &&str| Ok(signer(text)?.public_key().as_ref().to_vec());
        let asserting = |text: &&str| derive(text.as_bytes(), "asserting");
        Ok(Self {
            hashing: hmac::Key::new(hmac::HMAC_SHA256, &derive(first.as_bytes(), "hashing")?),
            first_id: hex::encode(key(first, "sealing")?.id),
            cipher: cipher("sealing", &all)?,
            handles: cipher("sealing", &trusted)?,
            peers: cipher("peers", &trusted)?,
            signer: signer(text)?,
            public_keys: [text].iter().chain(&all).map(public_key).collect::<Result<_, _>>()?,
            asserting: [text].iter().chain(&trusted).map(asserting).collect::<Result<_, _>>()?,
        })
    }

    /// The P-256 keys of assertions as PKCS #8, of which the first signs. Far more servers check
    /// ES256 than EdDSA.
    pub(crate) fn assertion_keys(&self) -> Result<Vec<Vec<u8>>, CryptoError> {
        let make = |seed: &[u8; 32]| {
            let private = PrivateKey::from_private_key(&ECDH_P256, seed).ok()?;
            let public = private.compute_public_key().ok()?;
            let (kind, public) = (&ECDSA_P256_SHA256_FIXED_SIGNING, public.as_ref());
            let pair = EcdsaKeyPair::from_private_key_and_public_key(kind, seed, public);
            Some(pair.ok()?.to_pkcs8v1().ok()?.as_ref().to_vec())
        };
        self.asserting.iter().map(make).collect::<Option<_>>().ok_or(CryptoError)
    }

    /// Names the current secret in receipts.
    pub(crate) fn id(&self) -> String {
        hex::encode(self.cipher.own.id)
    }

    /// Names the secret behind the keyed hashes, in the store.
    pub(crate) fn first_id(&self) -> String {
        self.first_id.clone()
    }

    /// Starts a keyed hash. Hashes of different `kind`s are unrelated.
    pub(crate) fn hasher(&self, kind: &str) -> Hasher {
        let mut hasher = Hasher(hmac::Context::with_key(&self.hashing));
        hasher.part(kind);
        hasher
    }

    pub(crate) fn digest(&self, kind: &str, parts: &[&[u8]]) -> Digest {
        let mut hasher = self.hasher(kind);
        for part in parts {
            hasher.part(part);
        }
        hasher.finish()
    }
}

impl Hasher {
    pub(crate) fn part(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.0.update(&(bytes.len() as u64).to_be_bytes());
        self.0.update(bytes);
        self
    }

    /// An absent part differs from every present one, the empty one included.
    pub(crate) fn optional(&mut self, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.part(text),
            None => {
                self.0.update(&u64::MAX.to_be_bytes());
                self
            }
        }
    }

    pub(crate) fn finish(self) -> Digest {
        Digest(prefix(self.0.sign().as_ref()))
    }
}

impl CipherKey {
    fn new(key: &[u8; 32]) -> Result<Self, CryptoError> {
        let cipher = aead::UnboundKey::new(&aead::AES_256_GCM_SIV, &derive(key, "cipher")?);
        Ok(Self {
            id: prefix(&derive(key, "id")?),
            key: aead::LessSafeKey::new(cipher.map_err(|_| CryptoError)?),
            nonces: hmac::Key::new(hmac::HMAC_SHA256, &derive(key, "nonces")?),
        })
    }
}

impl Cipher {
    pub(crate) fn new(key: &[u8; 32]) -> Result<Self, CryptoError> {
        Ok(Self { own: CipherKey::new(key)?, others: Vec::new() })
    }

    /// Encrypts `value` so that it opens only in the same `context`. The nonce is a keyed hash
    /// of both, so a server's id always maps to the same handle.
    pub(crate) fn encrypt(
        &self,
        context: &[u8],
        value: &impl Serialize,
    ) -> Result<String, CryptoError> {
        let mut body = serde_json::to_vec(value).map_err(|_| CryptoError)?;
        let mut hasher = Hasher(hmac::Context::with_key(&self.own.nonces));
        hasher.part(context).part(&body);
        let nonce: [u8; aead::NONCE_LEN] = prefix(&hasher.finish().0);
        let aad = aead::Aad::from(context);
        self.own
            .key
            .seal_in_place_append_tag(aead::Nonce::assume_unique_for_key(nonce), aad, &mut body)
            .map_err(|_| CryptoError)?;
        let encrypted = [&[CIPHER_VERSION], self.own.id.as_slice(), &nonce, &body].concat();
        Ok(BASE64_URL_SAFE_NO_PAD.encode(encrypted))
    }

    pub(crate) fn decrypt<T: DeserializeOwned>(
        &self,
        context: &[u8],
        encrypted: &str,
    ) -> Option<T> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(encrypted).ok()?;
        let ([version, id @ ..], rest) = bytes.split_first_chunk_mut::<5>()?;
        let mut keys = std::iter::once(&self.own).chain(&self.others);
        let key = &keys.find(|key| *version == CIPHER_VERSION && key.id == *id)?.key;
        let (nonce, body) = rest.split_first_chunk_mut()?;
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        let plain = key.open_in_place(nonce, aead::Aad::from(context), body).ok()?;
        serde_json::from_slice(plain).ok()
    }

    /// Encrypts `body` so that it opens only under the same `number`, which is the nonce and is not
    /// stored. With GCM-SIV, a number that is used twice shows only whether two bodies are equal.
    pub(crate) fn encrypt_numbered(
        &self,
        context: &[u8],
        number: u64,
        mut body: Vec<u8>,
    ) -> Result<Vec<u8>, CryptoError> {
        let (nonce, aad) = (numbered_nonce(number), aead::Aad::from(context));
        self.own.key.seal_in_place_append_tag(nonce, aad, &mut body).map_err(|_| CryptoError)?;
        Ok(body)
    }

    pub(crate) fn decrypt_numbered(
        &self,
        context: &[u8],
        number: u64,
        mut body: Vec<u8>,
    ) -> Option<Vec<u8>> {
        let (nonce, aad) = (numbered_nonce(number), aead::Aad::from(context));
        let length = self.own.key.open_in_place(nonce, aad, &mut body).ok()?.len();
        body.truncate(length);
        Some(body)
    }
}

impl Digest {
    /// Hashes without a key, which suits only what stays in memory or is encrypted. Anyone could
    /// test a guess against the hash.
    pub(crate) fn unkeyed(value: &serde_json::Value) -> Self {
        Self(prefix(&sha256(value.to_string().as_bytes())))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Writes up to 32 bytes as hex. `hex::serialize` allocates, which took a third of a receipt's
/// time.
pub(crate) fn as_hex<S: serde::Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    let mut room = [0; 64];
    let text = room.get_mut(..2 * bytes.len()).unwrap_or_default();
    hex::encode_to_slice(bytes, text).map_err(serde::ser::Error::custom)?;
    to.serialize_str(str::from_utf8(text).map_err(serde::ser::Error::custom)?)
}

/// 256 random bits as text, for keys and generated secrets.
pub(crate) fn random_token() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    prefix(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref())
}

fn derive(secret: &[u8], purpose: &str) -> Result<[u8; 32], CryptoError> {
    let mut key = [0; 32];
    hkdf::Salt::new(hkdf::HKDF_SHA256, b"leasegate v1")
        .extract(secret)
        .expand(&[purpose.as_bytes()], hkdf::HKDF_SHA256)
        .and_then(|material| material.fill(&mut key))
        .map_err(|_| CryptoError)?;
    Ok(key)
}

fn numbered_nonce(number: u64) -> aead::Nonce {
    aead::Nonce::assume_unique_for_key(prefix(&number.to_be_bytes()))
}

fn prefix<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut prefix = [0; N];
    prefix.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    prefix
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_decrypts_only_unchanged_in_its_context_and_under_its_secret() {
        let [ours, theirs] = ["ours", "theirs"].map(|text| Secret::new(text).unwrap().cipher);
        let encrypted = ours.encrypt(b"here", &7).unwrap();
        assert_eq!(ours.decrypt(b"here", &encrypted), Some(7));
        assert_eq!(ours.decrypt::<u8>(b"there", &encrypted), None);
        assert_eq!(theirs.decrypt::<u8>(b"here", &encrypted), None);
        for at in 0..encrypted.len() {
            let mut changed = encrypted.clone().into_bytes();
            changed[at] = if changed[at] == b'A' { b'B' } else { b'A' };
            assert_eq!(ours.decrypt::<u8>(b"here", str::from_utf8(&changed).unwrap()), None);
            assert_eq!(ours.decrypt::<u8>(b"here", encrypted.get(..at).unwrap()), None);
        }
    }

    #[test]
    fn a_numbered_value_decrypts_only_under_its_number_and_context() {
        let cipher = Secret::new("ours").unwrap().cipher;
        let encrypted = cipher.encrypt_numbered(b"here", 7, b"text".into()).unwrap();
        let open = |context, number| cipher.decrypt_numbered(context, number, encrypted.clone());
        assert_eq!(open(b"here", 7).unwrap(), b"text");
        assert_eq!([open(b"here", 8), open(b"else", 7)], [None, None]);
    }

    #[test]
    fn parts_do_not_run_into_each_other() {
        let secret = Secret::new("s").unwrap();
        assert_ne!(secret.digest("k", &[b"ab", b"c"]), secret.digest("k", &[b"a", b"bc"]));
        let [absent, empty] = [None, Some("")].map(|text| {
            let mut hasher = secret.hasher("k");
            hasher.optional(text);
            hasher.finish()
        });
        assert_ne!(absent, empty);
    }
}
