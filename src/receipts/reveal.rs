//! Opening who and what is behind receipts, for an auditor.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Filter, Found,
    format::{Asked, StoredItems},
    questions::Questions,
};
use crate::{
    clock,
    lease::{Field, MAX_GRANT_TIME, Target},
    secret::Secret,
};

/// A list shows at most this much of one receipt's resources or items. Many short lines can refer to
/// one question of 1 MiB.
const LISTED_BYTES: usize = 16 << 10;
const ELSEWHERE: &str = "[not in this replica's receipts; search the others for the grant]";

/// The member by which a decision names an operator's ruling, the ruling's event, and the member
/// that reveals the operator.
#[derive(Clone, Copy)]
struct RulingKind {
    member: &'static str,
    event: &'static str,
    by: &'static str,
}

const GRANT: RulingKind = RulingKind { member: "grant", event: "approved", by: "approved_by" };
const DENIAL: RulingKind =
    RulingKind { member: "denial", event: "approval_denied", by: "denied_by" };

/// Holds one segment open, since receipts come in their order.
pub(crate) struct Revealer<'a> {
    secret: &'a Secret,
    open: Option<(PathBuf, Option<Questions>)>,
}

impl<'a> Revealer<'a> {
    pub(crate) fn new(secret: &'a Secret) -> Self {
        Self { secret, open: None }
    }

    /// The names behind each of `found`, with who approved it. `None` where they are erased.
    pub(crate) fn all(&mut self, folder: &Path, found: &[Found]) -> io::Result<Vec<Option<Value>>> {
        let rulings = [self.rulings(folder, found, GRANT)?, self.rulings(folder, found, DENIAL)?];
        let is_list = found.len() > 1;
        let one = |found: &Found| {
            let mut names = self.names(found)?;
            for (kind, rulings) in [GRANT, DENIAL].iter().zip(&rulings) {
                let Some(id) = found.member::<Uuid>(kind.member) else { continue };
                let elsewhere = || [(kind.by, json!(ELSEWHERE)), ("reason", Value::Null)];
                names.extend(rulings.get(&id).cloned().unwrap_or_else(elsewhere));
            }
            if is_list {
                names.values_mut().filter_map(Value::as_array_mut).for_each(cut);
            }
            names.retain(|_, value| !value.is_null());
            Some(json!(names))
        };
        Ok(found.iter().map(one).collect())
    }

    pub(super) fn asked(&mut self, found: &Found) -> Option<Asked> {
        self.questions(found)?.asked(found.member("seq")?, &found.member("question")?)
    }

    /// The names of a list's items: those that were allowed, and those that were denied.
    fn items(&mut self, found: &Found) -> Option<[(&'static str, Value); 2]> {
        let stored: StoredItems = found.member("items")?;
        let items = self.questions(found)?.items(found.member("seq")?, &stored)?;
        let (mut allowed, mut denied) = (Vec::new(), Vec::new());
        for (item, answers) in items.into_iter().zip(stored.answers()) {
            if let Target::Tool(name) | Target::Prompt(name) | Target::Resource(name) = item.target
            {
                if answers.deny() { &mut denied } else { &mut allowed }.push(name);
            }
        }
        Some([("allowed_items", allowed.into()), ("denied_items", denied.into())])
    }

    fn names(&mut self, found: &Found) -> Option<BTreeMap<&'static str, Value>> {
        let named = |(field, name): (Field, &str)| (field.as_str(), json!(name));
        if let Some(Asked { caller, access }) = self.asked(found) {
            let spelled = |(class, id): (&str, Option<&str>)| {
                id.map_or_else(|| class.to_owned(), |id| format!("{class}:{id}"))
            };
            let more = [
                ("purpose", json!(caller.purpose)),
                ("resources", access.parents().map(spelled).collect()),
                ("destination", json!(access.destination)),
            ];
            let items = self.items(found).into_iter().flatten();
            return Some(caller.names().map(named).chain(more).chain(items).collect());
        }
        let questions = self.questions(found)?;
        let names: Vec<(Field, String)> = questions.open(&found.member::<String>("names")?)?;
        let open = |member| {
            found.member::<String>(member).and_then(|own| questions.open(&own)).unwrap_or_default()
        };
        let more = [
            ("operator", open("operator_name")),
            ("reason", open("reason")),
            ("details", open("details")),
        ];
        Some(names.iter().map(|(field, name)| named((*field, name))).chain(more).collect())
    }

    /// A grant is spent when its execution begins, so it was given at most its time before. A denial
    /// stands until its request expires.
    fn rulings(
        &mut self,
        folder: &Path,
        found: &[Found],
        kind: RulingKind,
    ) -> io::Result<HashMap<Uuid, [(&'static str, Value); 2]>> {
        let began =
            |own: &Found| own.member("task").or(own.member("execution")).map(clock::time_of);
        let grants: HashMap<Uuid, _> =
            found.iter().filter_map(|own| Some((own.member(kind.member)?, began(own)?))).collect();
        let (mut approvals, slack) = (HashMap::new(), 2 * clock::millis(MAX_GRANT_TIME));
        let mut filter = Filter::default();
        filter.with(&["/event"], kind.event);
        filter.since = grants.values().min().map(|time| time.saturating_sub(slack));
        filter.until = grants.values().max().map(|time| time.saturating_add(slack));
        let mut after = None;
        while approvals.len() < grants.len() {
            let page = filter.page(folder, after.as_ref(), usize::MAX)?;
            for event in &page.found {
                if let Some(grant) = event.member("about").filter(|id| grants.contains_key(id)) {
                    let mut names = self.names(event).unwrap_or_default();
                    let mut take = |name| names.remove(name).unwrap_or_default();
                    approvals
                        .insert(grant, [(kind.by, take("operator")), ("reason", take("reason"))]);
                }
            }
            let Some(next) = page.next else { break };
            after = Some(next);
        }
        Ok(approvals)
    }

    fn questions(&mut self, Found { segment, .. }: &Found) -> Option<&mut Questions> {
        self.open.take_if(|(path, _)| *path != segment.path);
        let open = || (segment.path.clone(), Questions::of(segment, self.secret));
        self.open.get_or_insert_with(open).1.as_mut()
    }
}

fn cut(resources: &mut Vec<Value>) {
    let mut bytes = 0;
    let fits = resources.iter().take_while(|own| {
        bytes += own.as_str().map_or(0, str::len) + size_of::<Value>();
        bytes <= LISTED_BYTES
    });
    let kept = fits.count();
    let more = resources.split_off(kept).len();
    resources
        .extend((more > 0).then(|| json!(format!("[cut: {more} more; explain this receipt]"))));
    resources.shrink_to_fit();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_resources_are_cut_and_counted() {
        let mut resources = vec![json!("a"), json!("b".repeat(LISTED_BYTES)), json!("c")];
        cut(&mut resources);
        assert_eq!(resources, ["a", "[cut: 2 more; explain this receipt]"]);
    }
}
