use proptest::prelude::*;

use super::{
    table::{MAX_HEADING_BYTES, SEPARATORS},
    *,
};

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
    let places =
        sheet.faults.iter().map(|own| (own.row.unwrap(), own.column.as_deref().unwrap(), own.kind));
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
    let swallowed = Sheet::read(b"principal,name\na,\"Al\nb,Bob\nc,\"Cy\"", &["name".into()], None);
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
