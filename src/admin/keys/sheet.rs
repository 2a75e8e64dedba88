//! A CSV file of keys to make, as people save one from a spreadsheet.

use schemars::JsonSchema;
use serde::Serialize;
use unicode_normalization::UnicodeNormalization;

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
const MAX_COLUMNS: usize = 256;
/// Each fault repeats its column's heading.
const MAX_HEADING_BYTES: usize = 256;
/// The header is among this many first rows that have anything in them.
const MAX_TITLES: usize = 10;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// It is read as a last row, unless a quote has swallowed it. No file that is read has this.
const SENTINEL: &str = "\0";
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

/// A row that has something in it. Its cells are trimmed, and the last is not empty.
struct Record {
    number: usize,
    cells: Vec<String>,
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

/// Returns the file's text, with `\n` at the end of each line.
fn text(bytes: &[u8]) -> Result<String, Fault> {
    if bytes.len() > MAX_MIB << 20 {
        return Err(Fault::of_file(format!("the file is larger than {MAX_MIB} MiB; split it")));
    }
    // UTF-16 has zeros, and U+FFFD stands where an earlier program has misread a letter.
    let text = str::from_utf8(bytes).ok().filter(|own| !own.contains(['\0', '\u{fffd}']));
    let remedy = "the file is not text in UTF-8, or has letters that were lost on the way; save it \
                  as \"CSV UTF-8\" in Excel, or with the character set UTF-8 in another program";
    let text = text.ok_or_else(|| Fault::of_file(remedy.into()))?;
    // Pasted text brings no-break spaces and separate accents, which nobody types or sees.
    let text = String::from_iter(text.nfc()).replace('\u{feff}', "").replace('\u{a0}', " ");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Returns the rows above the header, the header, and the rows below it.
fn table(text: &str) -> Result<(Vec<Record>, Record, Vec<Record>), Fault> {
    let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
    let (text, separators) = match first.trim_start_matches('"').to_ascii_lowercase().as_bytes() {
        [b's', b'e', b'p', b'=', separator, ..] if separator.is_ascii() => {
            (format!("\n{rest}\n{SENTINEL}"), vec![*separator])
        }
        _ => (format!("{text}\n{SENTINEL}"), SEPARATORS.to_vec()),
    };
    // The separator is the first that gives the most headings.
    let headers = separators.into_iter().rev().filter_map(|separator| {
        let mut top = records(&text, separator).take(MAX_TITLES).enumerate();
        let (at, header) = top.find(|(_, own)| own.headings().any(|it| it == Column::Principal))?;
        Some((header.headings().count(), separator, at))
    });
    let Some((_, separator, at)) = headers.max_by_key(|(count, ..)| *count) else {
        let first = text.lines().find(|line| line.contains(char::is_alphanumeric));
        return Err(Fault::of_file(match first {
            Some(line) => format!(
                "no column is headed \"principal\", in a file that begins with {:?}; begin it with a \
                 row of headings, which are {COLUMNS}",
                String::from_iter(line.chars().take(80))
            ),
            None => "the file is empty".into(),
        }));
    };
    let mut all = Vec::from_iter(records(&text, separator));
    if let Some(last) = all.pop().filter(|own| own.cells != [SENTINEL]) {
        let problem = "a double quote is never closed; close it or delete it";
        return Err(Fault::new(last.number, None, Kind::Invalid, problem));
    }
    let mut all = all.into_iter();
    let titles = Vec::from_iter(all.by_ref().take(at));
    let header = all.next().ok_or_else(|| Fault::of_file("the file is empty".into()))?;
    if header.cells.len() > MAX_COLUMNS {
        let problem = format!("the header has more than {MAX_COLUMNS} columns; delete some");
        return Err(Fault::new(header.number, None, Kind::Invalid, problem));
    }
    if let Some(at) = header.cells.iter().position(|cell| cell.len() > MAX_HEADING_BYTES) {
        let problem = format!("this heading has more than {MAX_HEADING_BYTES} bytes; shorten it");
        return Err(Fault::new(header.number, Some(&letters(at)), Kind::Invalid, problem));
    }
    Ok((titles, header, all.collect()))
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = Record> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.delimiter(separator).has_headers(false).flexible(true);
    let mut number = 0;
    reader.from_reader(text.as_bytes()).into_records().flatten().filter_map(move |record| {
        // The reader passes over empty lines, which a spreadsheet counts.
        let from = text.bytes().skip(record.position()?.byte().try_into().ok()?);
        number += 1 + from.take_while(|byte| *byte == b'\n').count();
        let mut cells = Vec::from_iter(record.iter().map(|cell| cell.trim().to_owned()));
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        Some(Record { number, cells })
    })
}

impl Record {
    fn headings(&self) -> impl Iterator<Item = Column> {
        self.cells.iter().filter_map(|cell| column(cell))
    }

    /// Says why it belongs to another table than the one with these `columns`.
    fn misfit(&self, columns: &[Column]) -> Option<&'static str> {
        let is_unsplit =
            matches!(&*self.cells, [only] if only.bytes().any(|own| SEPARATORS.contains(&own)));
        if self.headings().count() > 1 && self.headings().any(|own| own == Column::Principal) {
            Some(
                "this is another header, with other columns; import its rows as a file of their own",
            )
        } else if is_unsplit && columns.len() > 1 {
            Some(
                "this row is one cell with a separator in it; separate its cells as the header does",
            )
        } else {
            None
        }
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

/// A spreadsheet's name for the column at this index.
fn letters(index: usize) -> String {
    let above = (index / 26).checked_sub(1).map(letters).unwrap_or_default();
    above + &String::from_iter(('A'..='Z').nth(index % 26))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Sheet {
        Sheet::read(text.as_bytes(), &[], None)
    }

    fn messages(sheet: &Sheet) -> Vec<&str> {
        sheet.faults.iter().map(|own| &*own.message).collect()
    }

    #[test]
    fn each_way_to_save_a_file_gives_the_same_keys() {
        let identities = |text| {
            let sheet = read(text);
            assert!(sheet.faults.is_empty(), "{text:?}: {:?}", messages(&sheet));
            Vec::from_iter(sheet.rows.into_iter().map(|own| own.identity))
        };
        let clean = identities("principal,groups,expires\nJosé,\"a,b c\",2999-12-25\nbo,,\n");
        assert_eq!(clean[0].groups, ["a", "b c"]);
        assert_eq!((clean[0].expires_at.is_some(), clean[1].expires_at), (true, None));
        for text in [
            "\u{feff}principal,groups,expires\r\nJosé,a;b c,12/25/2999\r\nbo,,never\r\n",
            "principal;groups;expires\rJose\u{301};a, b\u{a0}c;25.12.2999\rbo",
            "\u{feff}sep=;\r\nPrincipal ; GROUPS;Expires At;;\r\n;;;;\r\n José\u{a0};a|b c;25 Dec 2999;;\r\n\r\nbo;;;;",
            "Table 1\t\t\n\n\tprincipal\tgroups\texpires\n\tJosé\t\"a\nb c\na\"\t2999/12/25\n\tbo\t\t\n",
            "principal,group,group,expires\nJosé,a,b c,2999-12-25 00:00:00\nprincipal,group,group,expires\nbo\n",
        ] {
            assert_eq!(identities(text), clean, "{text:?}");
        }
    }

    #[test]
    fn every_fault_has_the_row_and_the_column_of_a_spreadsheet() {
        let sheet = read(
            "\nprincipal,groups,Expirse,expires\r\n\r\na,\"x\r\ny\",,03/04/2999\r\n,x\r\n\r\n1.2E+11,,,46450\r\nb,,,,z,z\r\n",
        );
        let places = sheet
            .faults
            .iter()
            .map(|own| (own.row.unwrap(), own.column.as_deref().unwrap(), own.kind));
        assert_eq!(
            Vec::from_iter(places),
            [
                (2, "Expirse", Kind::UnknownColumn),
                (4, "expires", Kind::AmbiguousDate),
                (5, "principal", Kind::Invalid),
                (7, "principal", Kind::Invalid),
                (7, "expires", Kind::Invalid),
                (8, "E", Kind::Invalid),
            ]
        );
        assert!(messages(&sheet)[0].contains("did you mean \"expires\""));
    }

    #[test]
    fn a_file_that_could_be_misread_is_refused() {
        let utf16 = Vec::from_iter("principal\na".encode_utf16().flat_map(u16::to_le_bytes));
        let long = format!("principal\n{}", "a\n".repeat(MAX_ROWS + 1));
        let wide = format!("principal,expires{}\na,x", "_".repeat(MAX_HEADING_BYTES));
        let swallowed =
            Sheet::read(b"principal,name\na,\"Al\nb,Bob\nc,\"Cy\"", &["name".into()], None);
        assert!(swallowed.warnings.concat().contains("row 2, column B has a line break"));
        for (bytes, words) in [
            (&b"principal\nJos\xe9"[..], "CSV UTF-8"),
            (&utf16, "CSV UTF-8"),
            (b"principal,groups\na,\"x\nb,y\n", "row 2: a double quote is never closed"),
            (b"principal,groups,scopes\na, \"x,y\"\n", "stray quote"),
            (b"principal,tenant,Tenant\na,b,c", "twice"),
            (b"alice,acme\n", "no column is headed"),
            (
                b"principal,agent,purpose\na,b,c\nprincipal,purpose,agent\nd,c,b",
                "row 3: this is another header",
            ),
            (b"principal,groups,expires\nzed;staff;90d", "one cell with a separator"),
            (wide.as_bytes(), "column \"B\": this heading has more than 256"),
            (b"principal\n#N/A", "formula"),
            (b"principal\na\n---", "no letter"),
            (b"principal\n\n", "no rows"),
            (b"\n,,\n", "empty"),
            (long.as_bytes(), "5001 rows"),
            (&vec![b'a'; (MAX_MIB << 20) + 1], "larger than"),
        ] {
            let sheet = Sheet::read(bytes, &[], None);
            assert!(messages(&sheet).concat().contains(words), "{words}: {:?}", messages(&sheet));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_a_writer_writes_is_read_back(
            rows in prop::collection::vec(("[a-cé][a-c ,;\t\"']{0,5}[a-c]", 0..3usize), 1..6),
            separator in prop::sample::select(&SEPARATORS[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(separator).terminator(csv::Terminator::CRLF).from_writer(Vec::new());
            writer.write_record(["tenant", "principal"]).unwrap();
            let (mut expected, mut number) = (Vec::new(), 1);
            for (name, blanks) in &rows {
                (0..*blanks).for_each(|_| writer.write_record(["", ""]).unwrap());
                writer.write_record(["t", name]).unwrap();
                number += blanks + 1;
                expected.push((number, name.clone()));
            }
            let sheet = Sheet::read(&writer.into_inner().unwrap(), &[], None);
            let found = sheet.rows.into_iter().map(|own| (own.number, own.identity.principal));
            prop_assert_eq!(Vec::from_iter(found), expected);
        }

        #[test]
        fn any_text_gives_a_row_or_a_fault(text in "(sep=.\n)?(principal|expires|[,;\t\"\r\n]|[0-9/.-]{1,5}|é){0,24}") {
            let sheet = read(&text);
            prop_assert!(!sheet.rows.is_empty() || !sheet.faults.is_empty());
        }
    }
}
