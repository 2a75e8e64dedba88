//! Certificates and private keys in PEM files.

use std::path::Path;

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::config::{FileError, read_text};

pub(crate) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(file)?.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| FileError::new(file, "the file holds no certificate; use a PEM file"))
}

pub(crate) fn key(file: &Path) -> Result<PrivateKeyDer<'static>, FileError> {
    PrivateKeyDer::from_pem_slice(read(file)?.as_bytes()).map_err(|_| {
        FileError::new(file, "the file holds no private key; use a PEM file without a password")
    })
}

pub(crate) fn unfit_key(file: &Path, error: &rustls::Error) -> FileError {
    FileError::new(file, format!("{error}; use the certificate's own key"))
}

fn read(file: &Path) -> Result<String, FileError> {
    read_text(file).map_err(|error| FileError::new(file, error))
}
