//! Base64 that holds text, as a server gives a file whose type it does not know.

use std::{ops::Range, sync::LazyLock};

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, GeneralPurposeConfig, general_purpose::STANDARD},
};
use regex::Regex;

use super::rules::built_in;

/// This decoder is as forgiving as a client's may be.
const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(base64::engine::DecodePaddingMode::Indifferent),
);
/// This much of it tells text from an image, which is never decoded whole.
const SAMPLE_BYTES: usize = 1024;
const MAX_PREFIX_BYTES: usize = 200;

pub(super) struct Blob<'a> {
    pub(super) text: String,
    /// Such as `data:text/plain;base64,`.
    prefix: &'a str,
    charset: Charset,
}

#[derive(Clone, Copy)]
enum Charset {
    Utf8,
    Utf16 {
        big_endian: bool,
    },
    /// Any other, with each byte as one character.
    Bytes,
}

impl<'a> Blob<'a> {
    /// `None` unless `encoded` is the base64 of a text, bare or as a `data:` URL.
    pub(super) fn decode(encoded: &'a str) -> Option<Self> {
        let start = if encoded.starts_with("data:") {
            encoded.bytes().take(MAX_PREFIX_BYTES).position(|byte| byte == b',')? + 1
        } else {
            0
        };
        let (prefix, body) = encoded.split_at_checked(start)?;
        let digits = body.bytes().filter(|byte| !b"\r\n=".contains(byte)).map(|byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        });
        let sample = LENIENT.decode(Vec::from_iter(digits.clone().take(SAMPLE_BYTES))).ok()?;
        let utf16 = match sample.as_slice() {
            [0xff, 0xfe, ..] => Some(false),
            [0xfe, 0xff, ..] => Some(true),
            _ if is_text(&sample) => None,
            _ if is_utf16(&sample, u16::from_le_bytes) => Some(false),
            _ if is_utf16(&sample, u16::from_be_bytes) => Some(true),
            _ => return None,
        };
        let bytes = LENIENT.decode(Vec::from_iter(digits)).ok()?;
        let (text, charset) = match utf16 {
            Some(big_endian) => {
                let unit = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
                let units = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit));
                (String::from_utf16_lossy(&units), Charset::Utf16 { big_endian })
            }
            None => match String::from_utf8(bytes) {
                Ok(text) => (text, Charset::Utf8),
                Err(other) => {
                    (other.into_bytes().into_iter().map(char::from).collect(), Charset::Bytes)
                }
            },
        };
        Some(Self { text, prefix, charset })
    }

    /// `text` in the form that this came in.
    pub(super) fn encode(&self, text: &str) -> String {
        let bytes: Vec<u8> = match self.charset {
            Charset::Utf8 => text.into(),
            Charset::Utf16 { big_endian } => {
                let bytes = if big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
                text.encode_utf16().flat_map(bytes).collect()
            }
            Charset::Bytes => text.chars().map(|c| u8::try_from(c).unwrap_or(b'?')).collect(),
        };
        format!("{}{}", self.prefix, STANDARD.encode(bytes))
    }
}

/// The texts that `text` holds as base64, in a member of JSON or in a `data:` URL, with their places.
pub(super) fn embedded(text: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    static ENCODED: LazyLock<Regex> = LazyLock::new(|| {
        built_in(
            r#""(?:blob|data|content)"[ \t\r\n]*:[ \t\r\n]*"[A-Za-z0-9+/=\r\n_-]{12,}|;base64,[A-Za-z0-9+/=]{12,}"#,
        )
    });
    ENCODED.find_iter(text).filter_map(|found| {
        let encoded = found.as_str().rsplit(['"', ',']).next()?;
        Some((found.end() - encoded.len()..found.end(), Blob::decode(encoded)?.text))
    })
}

/// A tenth of compressed data is control bytes. A text may have a few, such as the NULs between
/// the variables of a process.
fn is_text(sample: &[u8]) -> bool {
    let is_control =
        |byte: &&u8| byte.is_ascii_control() && !b"\t\r\n\x0c\x0e\x0f\x1b".contains(byte);
    sample.iter().filter(is_control).count() <= 1 + sample.len() / 16
}

/// Without a byte order mark, it is known by its printable ASCII, of which a quarter will do.
fn is_utf16(sample: &[u8], unit: fn([u8; 2]) -> u16) -> bool {
    let units = || sample.as_chunks().0.iter().copied().map(unit);
    units().all(|own| own >= 0x20 || [0x09, 0x0a, 0x0d, 0x1b].contains(&own))
        && units().filter(|own| *own < 0x7f).count() >= sample.len() / 8
}
