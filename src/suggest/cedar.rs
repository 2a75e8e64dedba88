//! A grant as a Cedar rule, with its evidence in a comment.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Section,
    grant::{Grant, Subject, Term, Who},
    place::{Place, Span},
    roster::{Realm, Roster},
    screen::Use,
    text::{self, WIDTH, comment, counted, day, pattern, quoted, some_of, wrapped},
};
use crate::policy::{Fate, Present, Standing};

/// A comment names at most this many people or folders.
const MAX_NAMED: usize = 30;
const MAX_SLUG: usize = 32;
/// A rule that compares `resource.id` itself with a `*` does not load, since that is mostly a mistake.
const LITERAL_ID: &str = "{ id: resource.id }.id";

/// A rule of the draft.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DraftRule")]
pub(crate) struct Rule {
    /// Its `@id`.
    pub(super) id: String,
    /// The observed calls behind it.
    calls: u64,
    /// How many people made them.
    people: usize,
    /// The known members of its group who were not seen to do any of what it allows.
    gains: Vec<String>,
    /// The people who were seen to do some of it, but not with each tool on each resource or folder.
    gains_in_part: Vec<String>,
}

pub(super) struct Writer<'a> {
    present: &'a Present,
    pub(super) text: String,
    /// They are in the order of the grants.
    pub(super) rules: Vec<Rule>,
    ids: HashMap<String, usize>,
}

impl<'a> Writer<'a> {
    pub(super) fn write(sections: &[Section<'_>], present: &'a Present) -> Self {
        let mut writer =
            Self { present, text: String::new(), rules: Vec::new(), ids: HashMap::new() };
        for section in sections {
            let Section { upstream, realm, grants, .. } = section;
            let tenant = realm.tenant.iter().map(|own| format!(", tenant {}", text::name(own)));
            let (tenant, issuer) = (String::from_iter(tenant), text::name(&realm.issuer));
            writer.text += "\n";
            writer.text += &comment(&format!(
                "==== Upstream {}{tenant}, issuer {issuer}",
                text::name(upstream)
            ));
            grants.iter().for_each(|grant| writer.add(section, grant));
        }
        writer
    }

    fn add(&mut self, section: &Section<'_>, grant: &Grant<'_>) {
        let Section { upstream, realm, roster, .. } = *section;
        let [gains, gains_in_part] = gaining(grant, roster);
        let uses = || grant.evidence.values().copied();
        let rule = Rule {
            id: self.id(upstream, realm, grant),
            calls: uses().map(|own| own.seen.calls).sum(),
            people: BTreeSet::from_iter(uses().map(|own| own.member.name())).len(),
            gains,
            gains_in_part,
        };
        self.text += "\n";
        for sentence in [evidence(uses())].into_iter().chain(self.remarks(grant, &rule)) {
            self.text += &comment(&sentence);
        }
        self.text += &format!("@id({})\n", quoted(&rule.id));
        if grant.conditions.needs_approval {
            self.text += "@approval\n";
        }
        let lines = [head(upstream, realm, grant)].into_iter().chain(self.clauses(realm, grant));
        self.text += &format!("{};\n", Vec::from_iter(lines).join("\n"));
        self.rules.push(rule);
    }

    fn id(&mut self, upstream: &str, realm: &Realm, grant: &Grant<'_>) -> String {
        let who = match &grant.who {
            Who::Group(group) => group,
            Who::People(people) => {
                people.first().filter(|_| people.len() == 1).unwrap_or(&"people")
            }
        };
        let what = match (grant.subjects.first(), grant.subjects.len()) {
            (Some(Subject::Connect), _) => "connect",
            (Some(Subject::Resources), _) => "resources",
            (Some(Subject::Prompt(name) | Subject::Tool(name)), 1) => name,
            _ => grant.conditions.effects.last().map_or("", |effect| effect.as_str()),
        };
        let slug = |name: &str| {
            let kept = name.chars().take(MAX_SLUG);
            String::from_iter(kept.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }))
        };
        let names = [upstream].into_iter().chain(realm.tenant.as_deref()).chain([*who, what]);
        let id = Vec::from_iter(names.map(slug)).join("-");
        let count = self.ids.entry(id.clone()).or_default();
        *count += 1;
        if *count == 1 { id } else { format!("{id}.{count}") }
    }

    fn remarks(&self, grant: &Grant<'_>, rule: &Rule) -> Vec<String> {
        let mut remarks = Vec::new();
        for (gains, words) in [
            (&rule.gains, "Not seen to do any of this, and gain it"),
            (&rule.gains_in_part, "Seen to do some of this, and gain its other tools or places"),
        ] {
            if !gains.is_empty() {
                remarks.push(format!(
                    "{words}: {}.",
                    some_of(gains.iter().map(|own| text::name(own)), MAX_NAMED)
                ));
            }
        }
        let denied = grant
            .evidence
            .values()
            .filter(|own| ![Standing::Permitted, Standing::Held].contains(&own.standing));
        let denied = BTreeSet::from_iter(denied.map(|own| own.member.name()));
        let has_permits = self.present.fates.iter().any(|(fate, _)| *fate != Fate::Kept);
        if has_permits && !denied.is_empty() && !grant.subjects.contains(&Subject::Connect) {
            let names = if denied.len() == rule.people && rule.people > 1 {
                "any of them".into()
            } else {
                some_of(denied.into_iter().map(text::name), MAX_NAMED)
            };
            remarks.push(format!("The present policy does not permit this for {names}."));
        }
        if grant.conditions.needs_approval {
            remarks.push("The present policy permits this only with approval.".into());
        }
        let folders =
            Vec::from_iter(grant.terms.iter().filter_map(|term| taken_whole(term, grant)));
        if !folders.is_empty() {
            remarks.push(format!("Allowed whole, since many were used: {}.", folders.join("; ")));
        }
        remarks.extend(grant.conditions.bounds.remarks());
        remarks.extend(grant.remarks.iter().map(|own| own.to_string()));
        remarks
    }

    fn clauses(&self, realm: &Realm, grant: &Grant<'_>) -> Vec<String> {
        let tenant = realm.tenant.as_deref().map_or("!(principal has tenant)".into(), of_tenant);
        let mut clauses = match &grant.who {
            Who::Group(_) => {
                vec![when(&format!("principal.issuer == {} && {tenant}", quoted(&realm.issuer)))]
            }
            Who::People(people) if people.len() == 1 => vec![when(&tenant)],
            Who::People(people) => {
                let people = set(people.iter().map(|name| user(realm, name)));
                vec![when(&format!("principal in {people}")), when(&tenant)]
            }
        };
        let itself = match grant.subjects.first() {
            Some(Subject::Tool(_)) => {
                clauses.push(when(&tools(grant.subjects.iter().filter_map(Subject::name))));
                Some("resource is Tool".into())
            }
            Some(Subject::Prompt(name)) if name.contains('*') => {
                Some(format!("(resource is Prompt && resource.name like {})", pattern(name, false)))
            }
            Some(Subject::Prompt(name)) => Some(format!("resource == Prompt::{}", quoted(name))),
            Some(Subject::Resources) => None,
            Some(Subject::Connect) | None => return clauses,
        };
        let (open, with_exceptions): (Vec<_>, Vec<_>) =
            grant.terms.iter().partition(|own| own.except.is_empty());
        let excepting = with_exceptions.into_iter().map(|Term { place, except }| {
            let [inside, outside] = [std::slice::from_ref(place), &except[..]]
                .map(|own| self.tests(own.iter()).join(" || "));
            format!("({inside} &&\n!({outside}))")
        });
        let open = self.tests(open.into_iter().map(|own| &own.place));
        let tests = Vec::from_iter(itself.into_iter().chain(open).chain(excepting));
        let line = tests.join(" || ");
        clauses.push(when(&if fits(&line) { line } else { tests.join(" ||\n") }));
        clauses.extend(grant.conditions.bounds.conditions().map(|own| when(&own)));
        if !matches!(grant.subjects.first(), Some(Subject::Tool(_))) {
            clauses.push("unless { context has tool }".into());
        }
        clauses
    }

    /// Conditions of which one holds for each resource of `places`.
    fn tests<'p>(&self, places: impl Iterator<Item = &'p Place>) -> Vec<String> {
        let (mut tests, mut entities) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for place in places {
            let Place { class, id, span, is_path } = place;
            let name = format!("{class}:{id}");
            let of_class = |test: String| {
                format!("(resource is Resource && resource.class == {} && {test})", quoted(class))
            };
            let is_folder = matches!(span, Span::Below | Span::Children);
            // `==` with a final slash is taken for a mistake too.
            let can_name = self.present.can_name("Resource", &name)
                && (is_folder || id == "/" || !id.ends_with('/') || id.contains("://"));
            if place.is_whole() {
                let operator = if is_folder { "in" } else { "==" };
                tests.push(format!("resource {operator} Class::{}", quoted(class)));
            } else if is_folder && !is_path {
                tests.push(of_class(format!("resource.id like {}", pattern(id, true))));
            } else if can_name {
                entities.entry(is_folder).or_default().push(format!("Resource::{}", quoted(&name)));
            } else {
                let mut test = format!("{LITERAL_ID} == {}", quoted(id));
                if is_folder {
                    let inside = pattern(&format!("{}/", id.trim_end_matches('/')), true);
                    test = format!("({test} || {LITERAL_ID} like {inside})");
                }
                tests.push(of_class(test));
            }
        }
        let named =
            entities.into_iter().rev().map(|(is_folder, names)| match (is_folder, &*names) {
                (true, [name]) => format!("resource in {name}"),
                (false, [name]) => format!("resource == {name}"),
                (true, _) => format!("resource in {}", set(names.iter().cloned())),
                (false, _) => format!(
                    "(resource is Resource && {}.contains(resource))",
                    set(names.iter().cloned())
                ),
            });
        named.chain(tests).collect()
    }
}

/// Who gains all of `grant`, and who gains a part.
fn gaining(grant: &Grant<'_>, roster: &Roster<'_>) -> [Vec<String>; 2] {
    let mut done = BTreeMap::<_, BTreeSet<_>>::new();
    for own in grant.evidence.values() {
        let (cells, subject) =
            (done.entry(own.member.name()).or_default(), own.subject().of_places());
        let is_used = |term: &&Term| own.seen.places.iter().any(|place| term.place.contains(place));
        let terms = grant
            .terms
            .iter()
            .filter(is_used)
            .map(Some)
            .chain(grant.terms.is_empty().then_some(None));
        cells.extend(terms.map(|term| (subject.clone(), term)));
    }
    let people = match &grant.who {
        Who::Group(group) => roster.members(group),
        Who::People(people) => people,
    };
    // A grant with a remark says itself that nobody did what it allows.
    let all =
        if grant.remarks.is_empty() { grant.subjects.len() * grant.terms.len().max(1) } else { 0 };
    let none = people.iter().filter(|name| !done.contains_key(*name));
    let some = done.iter().filter(|(_, cells)| cells.len() < all).map(|(name, _)| name);
    [none.map(|name| name.to_string()).collect(), some.map(|name| name.to_string()).collect()]
}

/// Says so if `term` is a folder or a class that stands for the resources which the calls named.
fn taken_whole(Term { place, except }: &Term, grant: &Grant<'_>) -> Option<String> {
    let used = grant.evidence.values().flat_map(|own| &own.seen.places);
    let used = BTreeSet::from_iter(used.filter(|own| place.contains(own)));
    (used.len() > usize::from(used.contains(place))).then(|| {
        format!(
            "{}{} for {}{}{}",
            if place.is_whole() { "the class " } else { "" },
            text::name(if place.is_whole() { &place.class } else { &place.id }),
            if used.iter().any(|own| own.span == Span::Children) { "over " } else { "" },
            counted(used.len() as u64, "resource", "resources"),
            if except.is_empty() { "" } else { ", without what belongs to others" },
        )
    })
}

/// How many calls there were, by how many people, and when.
pub(super) fn evidence<'a>(uses: impl Iterator<Item = &'a Use<'a>> + Clone) -> String {
    let calls = counted(uses.clone().map(|own| own.seen.calls).sum(), "call", "calls");
    let people =
        BTreeSet::from_iter(uses.clone().map(|own| (own.member.realm(), own.member.name())));
    let people = counted(people.len() as u64, "person", "people");
    let first = day(uses.clone().map(|own| own.seen.first).min().unwrap_or_default());
    let last = day(uses.map(|own| own.seen.last).max().unwrap_or_default());
    let period =
        if first == last { format!("on {first}") } else { format!("from {first} to {last}") };
    format!("{calls} by {people}, {period}.")
}

pub(super) fn of_tenant(tenant: &str) -> String {
    format!("principal has tenant && principal.tenant == {}", quoted(tenant))
}

fn head(upstream: &str, realm: &Realm, grant: &Grant<'_>) -> String {
    let principal = match &grant.who {
        Who::Group(group) => format!("principal in Group::{}", quoted(group)),
        Who::People(people) => match people.first().filter(|_| people.len() == 1) {
            Some(name) => format!("principal == {}", user(realm, name)),
            None => "principal".into(),
        },
    };
    let effects = grant.conditions.effects.iter().rev().map(|effect| effect.as_str());
    let actions = effects.chain(grant.conditions.discloses.then_some("disclose"));
    let action = match &*Vec::from_iter(actions.map(|own| format!("Action::\"{own}\""))) {
        [action] => format!("action == {action}"),
        actions => format!("action in [{}]", actions.join(", ")),
    };
    let operator = if grant.subjects.contains(&Subject::Connect) { "==" } else { "in" };
    let scope = [principal, action, format!("resource {operator} Upstream::{}", quoted(upstream))];
    let line = format!("permit ({})", scope.join(", "));
    if line.len() <= WIDTH { line } else { format!("permit (\n  {}\n)", scope.join(",\n  ")) }
}

fn user(realm: &Realm, name: &str) -> String {
    format!("User::{}", quoted(&format!("{}#{name}", realm.issuer)))
}

fn tools<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let (starred, plain): (Vec<_>, Vec<_>) = names.partition(|name| name.contains('*'));
    let plain = match &*plain {
        [] => None,
        [name] => Some(format!("context.tool == {}", quoted(name))),
        names => {
            Some(format!("{}.contains(context.tool)", set(names.iter().map(|own| quoted(own)))))
        }
    };
    let starred =
        starred.into_iter().map(|own| format!("context.tool like {}", pattern(own, false)));
    match &*Vec::from_iter(plain.into_iter().chain(starred)) {
        [test] => format!("context has tool && {test}"),
        tests => format!("context has tool && ({})", tests.join(" ||\n")),
    }
}

fn set(items: impl Iterator<Item = String>) -> String {
    let items = Vec::from_iter(items);
    let line = format!("[{}]", items.join(", "));
    if line.len() <= WIDTH / 2 {
        return line;
    }
    let last = items.len();
    let words = (1..).zip(items).map(|(at, item)| if at == last { item } else { item + "," });
    // The margin has room for the indent of the clause.
    let lines = wrapped("    ", Vec::from_iter(words).iter().map(String::as_str));
    format!(
        "[\n{}]",
        String::from_iter(lines.lines().map(|line| format!("  {}\n", line.trim_start())))
    )
}

fn fits(condition: &str) -> bool {
    !condition.contains('\n') && condition.len() + "when {  };".len() <= WIDTH
}

/// Every line break in `condition` is outside its strings, where those are escaped.
fn when(condition: &str) -> String {
    if fits(condition) {
        format!("when {{ {condition} }}")
    } else {
        format!("when {{\n  {}\n}}", condition.replace('\n', "\n  "))
    }
}
