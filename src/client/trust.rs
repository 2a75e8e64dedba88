//! Which servers' certificates a client accepts.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::{
    config::{ClientTls, FileError},
    pem,
    secret::sha256,
};

/// What the libraries call a fault, and what an operator can do about it.
const ADVICE: [(&str, &str); 6] = [
    (
        "UnsupportedCertVersion",
        "this is an X.509 version 1 certificate; issue it again with a subjectAltName, which makes it version 3",
    ),
    (
        "CaUsedAsEndEntity",
        "the server shows an authority's certificate as its own; give that certificate as `ca` or, for Redis, issue one with `basicConstraints=CA:FALSE`",
    ),
    ("UnknownIssuer", "give the authority that signed the server's certificate as `ca`"),
    ("NoApplicationProtocol", "the server speaks only HTTP/2, and the gateway needs HTTP/1.1"),
    ("proxy authorization required", super::PROXY_REFUSES),
    (
        "tunnel error: unsuccessful",
        "check the proxy's password, and that it allows this host and port",
    ),
];

/// Which certificate authorities a client trusts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Trust {
    /// The client trusts only a configured `ca`. Loading the system's takes longer than the rest of
    /// start-up.
    Configured,
    SystemToo,
    /// As `SystemToo`, and also the one certificate with this SHA-256, whatever it names.
    Pinned([u8; 32]),
}

/// Verifies as rustls does, and also accepts a configured authority as the server's own
/// certificate, which is what `openssl req -x509` makes.
#[derive(Debug)]
struct Verifier {
    roots: Arc<RootCertStore>,
    configured: Vec<CertificateDer<'static>>,
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    /// A configured `ca` replaces the system's.
    pub(crate) fn of(files: &ClientTls, is_https: bool) -> Self {
        if files.ca.is_none() && is_https { Self::SystemToo } else { Self::Configured }
    }
}

pub(crate) fn config(trust: Trust, files: &ClientTls) -> Result<ClientConfig, FileError> {
    static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    let mut roots = match trust {
        Trust::Configured => Arc::new(RootCertStore::empty()),
        Trust::SystemToo | Trust::Pinned(_) => SYSTEM_ROOTS.clone(),
    };
    let mut configured = Vec::new();
    if let Some(file) = &files.ca {
        configured = pem::certificates(file)?;
        for certificate in configured.clone() {
            Arc::make_mut(&mut roots).add(certificate).map_err(|e| FileError::new(file, e))?;
        }
    }
    let provider = aws_lc_rs::default_provider();
    let verifier = Verifier {
        roots,
        configured,
        trust,
        algorithms: provider.signature_verification_algorithms,
    };
    #[expect(clippy::expect_used, reason = "the built-in provider has the default versions")]
    let tls = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("TLS 1.2 and 1.3 are built in")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    match files.cert.as_ref().zip(files.key.as_ref()) {
        Some((cert, key)) => tls
            .with_client_auth_cert(pem::certificates(cert)?, pem::key(key)?)
            .map_err(|error| pem::unfit_pair(cert, key, &error)),
        None => Ok(tls.with_no_client_auth()),
    }
}

/// Adds the remedy to the text of an `error` that has a known one.
pub(crate) fn with_advice(error: String) -> String {
    match ADVICE.iter().find(|(fault, advice)| error.contains(fault) && !error.contains(advice)) {
        Some((_, advice)) => format!("{error}; {advice}"),
        None => error,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.trust == Trust::Pinned(sha256(own)) {
            return Ok(ServerCertVerified::assertion());
        }
        let (parsed, is_configured) =
            (ParsedCertificate::try_from(own)?, self.configured.contains(own));
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            chain,
            now,
            self.algorithms.all,
        ) {
            // The dates are checked before this is.
            Err(Error::InvalidCertificate(CertificateError::Other(why)))
                if is_configured
                    && why.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) => {}
            signed => signed?,
        }
        match verify_server_name(&parsed, name) {
            Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                presented,
                ..
            })) if is_configured && presented.is_empty() && has_common_name(own, name) => {}
            named => named?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Without `-addext`, OpenSSL names the server only in the subject, as a UTF8String after this OID.
fn has_common_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let name = name.to_str();
    let attribute =
        [b"\x06\x03\x55\x04\x03\x0c", &[name.len() as u8][..], name.as_bytes()].concat();
    webpki::EndEntityCert::try_from(certificate)
        .is_ok_and(|own| memchr::memmem::find(own.subject(), &attribute).is_some())
}
