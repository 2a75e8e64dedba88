//! The CSV files of a report.

use std::{fs::File, path::Path};

use serde_json::Value;

use crate::{client::BoxError, spreadsheet, state};

/// Each column is a path into a row. Its heading is the last step, or what follows a `=`.
pub(super) const CALLS: &str = "time id=receipt execution=call revealed/tenant revealed/principal \
    revealed/agent revealed/session revealed/issuer revealed/purpose upstream method tool verdict \
    would_be outcome duration_ms repeats revealed/resources revealed/facts revealed/approved_by \
    revealed/approved_at revealed/denied_by revealed/reason revealed/rules facts/flaw policy replica";
pub(super) const EVENTS: &str = "time id=receipt event about revealed/tenant revealed/principal \
    revealed/agent revealed/session revealed/issuer upstream cause impact revealed/operator \
    revealed/reason revealed/details replica";
pub(super) const USAGE: &str = "by day tenant principal agent upstream tool calls reads allowed refused pending first last erased is_rest";

pub(super) struct Sheet {
    writer: csv::Writer<File>,
    paths: Vec<&'static str>,
    rows: u64,
}

impl Sheet {
    pub(super) fn create(file: &Path, columns: &'static str) -> Result<Self, BoxError> {
        let mut file = state::private().write(true).create_new(true).open(file)?;
        // Without this mark, Excel reads UTF-8 as the system's older encoding.
        std::io::Write::write_all(&mut file, "\u{feff}".as_bytes())?;
        let mut writer = csv::Writer::from_writer(file);
        writer.write_record(columns.split(' ').filter_map(|own| own.rsplit(['/', '=']).next()))?;
        let paths = columns.split(' ').filter_map(|own| own.split('=').next()).collect();
        Ok(Self { writer, paths, rows: 0 })
    }

    pub(super) fn add(&mut self, row: &Value) -> Result<(), BoxError> {
        self.rows += 1;
        Ok(self.writer.write_record(spreadsheet::record(row, &self.paths))?)
    }

    /// Returns the number of rows, once they are on disk.
    pub(super) fn finish(mut self) -> Result<u64, BoxError> {
        self.writer.flush()?;
        self.writer.get_ref().sync_all()?;
        Ok(self.rows)
    }
}
