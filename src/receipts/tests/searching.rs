//! The index, held against reading every line.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::{clock::DAY_MS, lease::Field};

const PEOPLE: [&str; 4] = ["secret-ann", "secret-bo", "secret-cy", "secret-rare"];

/// Three segments of several blocks each, over three days. `secret-rare` makes one call in each.
fn busy() -> Rig {
    let (mut rig, mut random) = (Rig::new(), StdRng::seed_from_u64(1));
    let began = (clock::now() / DAY_MS - 3) * DAY_MS;
    for day in 0..3 {
        let decision = |number: u64| {
            let name = PEOPLE[if number == 500 { 3 } else { random.random_range(0..3) }];
            let document = [OPEN, BARRED, &format!("secret-{day}-{number}")]
                [random.random_range(0..3)]
            .to_owned();
            let time = began + day * DAY_MS + 1000 * number;
            let id =
                || uuid::Builder::from_unix_timestamp_millis(time, &rand::random()).into_uuid();
            let own = rig.decision_of("secret-acme", name, &document);
            Receipt::Decision(Decision { id: id(), execution: id(), time, ..own })
        };
        rig.write(Vec::from_iter((0..1000).map(decision)));
    }
    rig
}

fn ids(found: &[Found]) -> Vec<Value> {
    found.iter().map(|own| own.row()["id"].clone()).collect()
}

fn person(rig: &Rig, name: &str) -> Filter {
    Filter {
        principal: Some(Field::Principal.digest(name, &rig.secret).to_string()),
        ..Filter::default()
    }
}

fn indexes(rig: &Rig) -> Vec<PathBuf> {
    Segment::list(rig.path()).unwrap()[REPLICA].iter().map(Segment::index_path).collect()
}

#[test]
fn the_index_finds_what_reading_every_line_finds_and_reads_only_its_blocks() {
    let rig = busy();
    let lines = rig.lines("decision");
    let mut cases = Vec::new();
    for line in lines.iter().step_by(500) {
        let text = |at| line.pointer(at).unwrap().as_str().map(String::from);
        let id = |at| text(at).map(|own| own.parse().unwrap());
        cases.extend(
            [
                (
                    "/subjects/principal",
                    Filter { principal: text("/subjects/principal"), ..Filter::default() },
                ),
                ("/resources", Filter { resource: text("/resources/0"), ..Filter::default() }),
                ("/id", Filter { id: id("/id"), ..Filter::default() }),
                ("/execution", Filter { about: id("/execution"), ..Filter::default() }),
            ]
            .map(|(at, filter)| {
                let same = lines.iter().filter(|own| own.pointer(at) == line.pointer(at));
                (filter, Vec::from_iter(same.map(|own| own["id"].clone())))
            }),
        );
    }
    rig.compress();
    for (filter, expected) in cases {
        assert_eq!(ids(&rig.find(filter)), expected);
    }
    let segment = &Segment::list(rig.path()).unwrap()[REPLICA][1];
    let mut index = Index::stored(segment, &rig.secret).unwrap();
    assert!(index.blocks().len() > 3);
    assert_eq!(person(&rig, PEOPLE[3]).blocks(&mut index).len(), 1);
    assert_eq!(person(&rig, "secret-nobody").blocks(&mut index).len(), 0);
}

#[test]
fn an_index_that_is_lost_damaged_or_swapped_hides_nothing_and_is_made_again() {
    let rig = busy();
    let (filter, files) = (person(&rig, PEOPLE[3]), indexes(&rig));
    let expected = ids(&rig.find(filter.clone()));
    let (made, other) = (fs::read(&files[0]).unwrap(), fs::read(&files[1]).unwrap());
    assert_eq!(expected.len(), 3);
    let shown = String::from_utf8_lossy(&made);
    assert!(!shown.contains(filter.principal.as_ref().unwrap()) && !shown.contains("docs"));
    let flipped = (0..made.len()).step_by(made.len() / 12).map(|at| {
        let mut bytes = made.clone();
        bytes[at] ^= 1;
        bytes
    });
    for damaged in flipped.chain([Vec::new(), made[..made.len() / 2].to_vec(), other]) {
        fs::write(&files[0], damaged).unwrap();
        assert_eq!(ids(&rig.find(filter.clone())), expected);
    }
    fs::remove_file(&files[0]).unwrap();
    assert_eq!(ids(&rig.find(filter)), expected);
    assert_eq!(fs::read(&files[0]).unwrap(), made);
}

#[test]
fn a_segment_that_is_gone_is_reported_for_the_periods_that_it_may_have_been_in() {
    let rig = busy();
    let start = clock::parse(rig.lines("decision")[0]["time"].as_str().unwrap());
    let lacks = |filter: Filter| {
        let searcher = rig.searcher();
        rig.find(filter.clone());
        searcher.replicas().unwrap()[REPLICA].complete_since(&filter).is_some()
    };
    let ann = || person(&rig, PEOPLE[3]);
    assert!(!lacks(ann()));
    Segment::list(rig.path()).unwrap()[REPLICA][1].remove().unwrap();
    assert!(lacks(ann()));
    assert!(!lacks(Filter { until: start, ..ann() }));
    assert!(!lacks(Filter { since: Some(clock::now() + 1), ..ann() }));
}

#[test]
fn a_growing_segment_is_searched_as_it_is_also_after_lines_were_taken_back() {
    let rig = Rig::new();
    let (mut chain, searcher) = (rig.chain(), rig.searcher());
    let count = |name| {
        let search = Search { filter: person(&rig, name), limit: 9, ..Search::default() };
        search.page(&searcher.replicas().unwrap()[REPLICA], None).unwrap().hits.len()
    };
    let mut call = |name| {
        chain
            .append([Receipt::Decision(rig.decision_of("secret-acme", name, OPEN))].iter())
            .unwrap();
    };
    call("secret-ann");
    let length = fs::metadata(&rig.segments()[0]).unwrap().len();
    assert_eq!([count("secret-ann"), count("secret-bob")], [1, 0]);
    call("secret-bob");
    assert_eq!([count("secret-ann"), count("secret-bob")], [1, 1]);
    File::options().write(true).open(&rig.segments()[0]).unwrap().set_len(length).unwrap();
    call("secret-cat");
    assert_eq!([count("secret-bob"), count("secret-cat")], [0, 1]);
}

#[test]
fn usage_is_the_same_from_stored_tallies_and_from_lines_and_counts_repeats_across_segments() {
    let mut rig = busy();
    let lines = rig.lines("decision");
    let refusal = lines.iter().rfind(|line| line["verdict"] == "deny").unwrap();
    let of = refusal["id"].as_str().unwrap().parse().unwrap();
    rig.write([Receipt::Summary { of, count: 40 }]);
    let time = |at: usize| clock::parse(lines[at]["time"].as_str().unwrap());
    let totals = |rig: &Rig, by: By, filter: &Filter| {
        let searcher = rig.searcher();
        let totals = by.totals(&searcher.replicas().unwrap()[REPLICA], filter).unwrap();
        let mut rows = Vec::from_iter(
            totals
                .into_iter()
                .map(|own| (own.names, own.group, own.counts.calls, own.counts.refused)),
        );
        rows.sort();
        Vec::from_iter(
            rows.into_iter()
                .map(|(names, _, calls, refused)| (names.unwrap()[1].clone(), calls, refused)),
        )
    };
    let denied =
        |lines: &[Value]| lines.iter().filter(|line| line["verdict"] == "deny").count() as i64;
    let period = Filter { since: time(700), until: time(2300), ..Filter::default() };
    for _ in 0..2 {
        assert_eq!(totals(&rig, By::Tool, &Filter::default()), [(None, 3040, denied(&lines) + 40)]);
        assert_eq!(totals(&rig, By::Tool, &period), [(None, 1600, denied(&lines[700..2300]))]);
        let days = totals(&rig, By::Day, &Filter::default());
        assert_eq!(Vec::from_iter(days.iter().map(|day| day.1)), [1000, 1000, 1040]);
        let people = totals(&rig, By::Principal, &Filter::default());
        assert_eq!(Vec::from_iter(people.iter().map(|own| own.0.as_deref().unwrap())), PEOPLE);
        assert_eq!(
            (people[3].1, totals(&rig, By::Principal, &person(&rig, PEOPLE[3]))[0].1),
            (3, 3)
        );
        if rig.segments()[0].extension().unwrap() != "zst" {
            rig.compress();
        }
    }
}
