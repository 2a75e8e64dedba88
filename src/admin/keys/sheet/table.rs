//! Finds the header and the rows in a file, whatever its separator and line ends.

use unicode_normalization::UnicodeNormalization;

use super::{COLUMNS, Column, Fault, Kind, MAX_MIB, column};

const MAX_COLUMNS: usize = 256;
/// Each fault repeats its column's heading.
pub(super) const MAX_HEADING_BYTES: usize = 256;
/// The header is among this many first rows that have anything in them.
const MAX_TITLES: usize = 10;

pub(super) const SEPARATORS: [u8; 4] = *b",;\t|";
/// It is read as a last row, unless a quote has swallowed it. No file that is read has this.
const SENTINEL: &str = "\0";

/// A row that has something in it. Its cells are trimmed, and the last is not empty.
pub(super) struct Record {
    pub(super) number: usize,
    pub(super) cells: Vec<String>,
}

/// Returns the file's text, with `\n` at the end of each line.
pub(super) fn text(bytes: &[u8]) -> Result<String, Fault> {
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
pub(super) fn table(text: &str) -> Result<(Vec<Record>, Record, Vec<Record>), Fault> {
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
    pub(super) fn misfit(&self, columns: &[Column]) -> Option<&'static str> {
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

/// A spreadsheet's name for the column at this index.
pub(super) fn letters(index: usize) -> String {
    let above = (index / 26).checked_sub(1).map(letters).unwrap_or_default();
    above + &String::from_iter(('A'..='Z').nth(index % 26))
}
