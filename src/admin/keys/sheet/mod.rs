//! A CSV file of keys to make, as people save one from a spreadsheet.

mod table;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::Serialize;

use self::table::{Record, letters, table, text};
use super::{
    dates::{self, DateOrder},
    questions::nearest,
};
use crate::{
    admin::{check_name, names},
    lease::Identity,
};

pub(super) const MAX_MIB: usize = 1;
pub(super) const MAX_ROWS: usize = 5000;

const COLUMNS: &str = "principal, tenant, agent, purpose, groups, scopes and expires";
const HEADINGS: [(&str, Column); 11] = [
    ("principal", Column::Principal),
    ("tenant", Column::Tenant),
    ("agent", Column::Agent),
    ("purpose", Column::Purpose),
    ("groups", Column::Groups),
    ("group", Column::Groups),
    ("scopes", Column::Scopes),
    ("scope", Column::Scopes),
    ("expires", Column::Expires),
    ("expiresin", Column::Expires),
    ("expiresat", Column::Expires),
];

#[derive(Default)]
pub(super) struct Sheet {
    pub(super) rows: Vec<Row>,
    pub(super) faults: Vec<Fault>,
    pub(super) warnings: Vec<String>,
}

pub(super) struct Row {
    /// As a spreadsheet numbers it.
    pub(super) number: usize,
    pub(super) identity: Identity,
}

/// Something in the file that keeps it from being imported.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ImportError")]
pub(super) struct Fault {
    /// The row's number in a spreadsheet, or null if it is about the whole file.
    pub(super) row: Option<usize>,
    /// The column's heading, or its letter if it has none.
    pub(super) column: Option<String>,
    pub(super) kind: Kind,
    /// What is wrong, and the remedy. It begins with the row and the column.
    pub(super) message: String,
}

/// `ignore_columns` answers `unknown_column`, `date_order` answers `ambiguous_date`, and `existing`
/// answers `exists`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ImportErrorKind")]
pub(super) enum Kind {
    Invalid,
    UnknownColumn,
    AmbiguousDate,
    Exists,
    Forbidden,
}

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Principal,
    Tenant,
    Agent,
    Purpose,
    Groups,
    Scopes,
    Expires,
    /// It is not read, on request or since its heading is at fault.
    Ignored,
    Unnamed,
}

impl Sheet {
    pub(super) fn read(bytes: &[u8], ignored: &[String], order: Option<DateOrder>) -> Self {
        let mut sheet = Self::default();
        if let Err(fault) = sheet.fill(bytes, ignored, order) {
            sheet.faults.push(fault);
        }
        sheet
    }

    fn fill(
        &mut self,
        bytes: &[u8],
        ignored: &[String],
        order: Option<DateOrder>,
    ) -> Result<(), Fault> {
        let (titles, header, records) = table(&text(bytes)?)?;
        for title in titles {
            self.warnings
                .push(format!("row {} is above the header, and was not read", title.number));
        }
        let columns = self.columns(&header, ignored);
        // Files that were joined repeat their header.
        let headings = Vec::from_iter(header.cells.iter().map(|cell| heading(cell)));
        let is_header = |own: &Record| {
            own.cells.iter().map(|cell| heading(cell)).eq(headings.iter().map(String::as_str))
        };
        let records = Vec::from_iter(records.into_iter().filter(|own| !is_header(own)));
        if !(1..=MAX_ROWS).contains(&records.len()) {
            return Err(Fault::of_file(match records.len() {
                0 => "the file has a header and no rows".into(),
                count => format!("the file has {count} rows; split it into files of {MAX_ROWS}"),
            }));
        }
        records.iter().for_each(|record| self.add(record, &header, &columns, order));
        Ok(())
    }

    fn columns(&mut self, header: &Record, ignored: &[String]) -> Vec<Column> {
        let mut columns = Vec::new();
        for cell in &header.cells {
            let name = heading(cell);
            let mut refuse = |kind, problem: String| {
                self.faults.push(Fault::new(header.number, Some(cell), kind, problem));
                Column::Ignored
            };
            let column = match column(cell) {
                _ if cell.is_empty() => Column::Unnamed,
                own if own != Some(Column::Principal)
                    && ignored.iter().any(|it| heading(it) == name) =>
                {
                    Column::Ignored
                }
                Some(own @ (Column::Groups | Column::Scopes)) => own,
                Some(own) if columns.contains(&own) => {
                    refuse(Kind::Invalid, "the header has this column twice; keep one".into())
                }
                Some(own) => own,
                None => {
                    let remedy = match nearest(&name, HEADINGS.iter().map(|own| own.0).take(9)) {
                        Some(near) => format!("did you mean {near:?}? Rename it"),
                        None => format!("the columns are {COLUMNS}. Rename it"),
                    };
                    let problem = format!(
                        "this column is unknown; {remedy}, or leave it out with `--ignore-column` \
                         (`ignore_columns`)"
                    );
                    refuse(Kind::UnknownColumn, problem)
                }
            };
            columns.push(column);
        }
        columns
    }

    fn add(
        &mut self,
        record: &Record,
        header: &Record,
        columns: &[Column],
        order: Option<DateOrder>,
    ) {
        if let Some(problem) = record.misfit(columns) {
            return self.faults.push(Fault::new(record.number, None, Kind::Invalid, problem));
        }
        let (mut identity, before) = (Identity::default(), self.faults.len());
        let mut has_principal = false;
        for (at, cell) in record.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            let column = columns.get(at).copied().unwrap_or(Column::Unnamed);
            has_principal |= column == Column::Principal;
            if column == Column::Ignored && cell.contains('\n') {
                self.warnings.push(format!(
                    "row {}, column {} has a line break; if a quote is missing there, the lines in it get no keys",
                    record.number, letters(at)
                ));
            }
            if let Err((kind, problem)) = column.read(cell, &mut identity, order) {
                let title = header.cells.get(at).filter(|own| !own.is_empty()).cloned();
                let title = title.unwrap_or_else(|| letters(at));
                self.faults.push(Fault::new(record.number, Some(&title), kind, problem));
                // One is enough for a row that runs past the header.
                if at >= columns.len() {
                    break;
                }
            }
        }
        if !has_principal {
            let problem = "this is empty; fill it in, or delete the row";
            self.faults.push(Fault::new(record.number, Some("principal"), Kind::Invalid, problem));
        }
        if self.faults.len() == before {
            self.rows.push(Row { number: record.number, identity });
        }
    }
}

impl Column {
    fn read(
        self,
        cell: &str,
        identity: &mut Identity,
        order: Option<DateOrder>,
    ) -> Result<(), (Kind, String)> {
        let add = |list: &mut Vec<String>, field, is_break: fn(char) -> bool| {
            let mut seen = std::collections::HashSet::<String>::from_iter(list.clone());
            for item in cell.split(is_break).map(str::trim).filter(|own| !own.is_empty()) {
                let item = name(field, item)?;
                list.extend(seen.insert(item.clone()).then_some(item));
            }
            Ok(())
        };
        match self {
            Self::Principal => identity.principal = name("principal", cell)?,
            Self::Tenant => identity.tenant = Some(name("tenant", cell)?),
            Self::Agent => identity.agent = Some(name("agent", cell)?),
            Self::Purpose => identity.purpose = Some(name("purpose", cell)?),
            Self::Groups => return add(&mut identity.groups, "group", |c| ",;|\n".contains(c)),
            Self::Scopes => {
                return add(&mut identity.scopes, "scope", |c| {
                    ",;|".contains(c) || c.is_whitespace()
                });
            }
            Self::Expires => identity.expires_at = dates::end(cell, order)?,
            Self::Ignored => {}
            Self::Unnamed => {
                let problem = format!(
                    "{cell:?} has no heading; give its column one or, if it belongs to the cell \
                     before it, put that cell in double quotes"
                );
                return Err((Kind::Invalid, problem));
            }
        }
        Ok(())
    }
}

impl Fault {
    pub(super) fn new(
        row: usize,
        column: Option<&str>,
        kind: Kind,
        problem: impl AsRef<str>,
    ) -> Self {
        let place = column.map(|own| format!(", column {own:?}")).unwrap_or_default();
        let message = format!("row {row}{place}: {}", problem.as_ref());
        Self { row: Some(row), column: column.map(Into::into), kind, message }
    }

    pub(super) fn of_file(message: String) -> Self {
        Self { row: None, column: None, kind: Kind::Invalid, message }
    }
}

fn column(cell: &str) -> Option<Column> {
    let name = heading(cell);
    HEADINGS.iter().find(|own| own.0 == name).map(|own| own.1)
}

/// The form in which headings are compared.
fn heading(cell: &str) -> String {
    names::visible(cell).to_lowercase().replace([' ', '_', '-', '"'], "")
}

/// Refuses what a spreadsheet or a stray quote has made of a name.
fn name(field: &str, text: &str) -> Result<String, (Kind, String)> {
    const ERRORS: [&str; 7] = ["#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!"];
    let is_rounded = text.contains("E+") && text.replace(',', ".").parse::<f64>().is_ok();
    let problem = if let Err(problem) = check_name(field, text) {
        problem.1
    } else if text.contains('\n') {
        format!("{text:?} has a line break; write one {field} in each row")
    } else if text.starts_with('"') || text.ends_with('"') {
        format!("{text:?} has a stray quote; delete it, or the space before the cell's first quote")
    } else if ERRORS.contains(&text) {
        format!("{text:?} is a formula's error; correct the formula")
    } else if field == "principal" && !text.contains(char::is_alphanumeric) {
        format!("{text:?} has no letter or digit; fill in a name, or delete the row")
    } else if is_rounded {
        format!("{text:?} is a number that a spreadsheet has rounded; format the column as text")
    } else {
        return Ok(text.into());
    };
    Err((Kind::Invalid, problem))
}
