//! The values that the facts of some calls had, and the conditions that keep a rule to them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    place::FEW,
    text::{self, quoted},
};
use crate::lease::{Access, Fact};

/// A longer text is content, and no choice among a few.
const MAX_TEXT_BYTES: usize = 256;
/// Cedar's decimals have four places.
const SCALE: i64 = 10_000;
/// Cedar takes these only in quotes.
const RESERVED: [&str; 10] =
    ["true", "false", "if", "then", "else", "in", "is", "like", "has", "__cedar"];

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Bounds(BTreeMap<String, Bound>);

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Bound {
    was_absent: bool,
    /// `None` if no call gave one.
    values: Option<Values>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Values {
    /// The least and the greatest.
    Long(i64, i64),
    Decimal(i64, i64),
    Bool(bool),
    String(BTreeSet<String>),
    Strings(BTreeSet<String>),
    Any,
}

impl Bounds {
    /// Takes in every way to read the facts, since policy must allow them all.
    pub(super) fn of(access: &Access) -> Self {
        let sent = access.facts.iter().map(|(name, fact)| (name, Some(fact)));
        let others = access.other_facts.iter();
        let others = others.flat_map(|(name, all)| all.iter().map(move |own| (name, own.as_ref())));
        let absent = access.absent_facts.iter().map(|name| (name, None));
        let mut bounds = Self::default();
        for (name, fact) in sent.chain(others).chain(absent) {
            let bound = Bound { was_absent: fact.is_none(), values: fact.and_then(Values::of) };
            bounds.0.entry(name.clone()).or_default().add(&bound);
        }
        bounds
    }

    pub(super) fn add(&mut self, more: &Self) {
        for (name, bound) in &more.0 {
            self.0.entry(name.clone()).or_default().add(bound);
        }
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| is_kept(name));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, bound)| bound.condition(name))
    }

    pub(super) fn remarks(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(fact, bound)| {
            let fact = text::name(fact);
            match bound.values {
                None => Some(format!(
                    "No call gave {fact}. Its `!=` never holds, and keeps this in lists, where facts \
                     are unknown."
                )),
                Some(Values::Any) => Some(format!("{fact} varied too much to be bounded.")),
                _ => None,
            }
        })
    }

    /// For each fact that is bounded, a value just outside.
    pub(super) fn outside(&self) -> impl Iterator<Item = (&String, Fact)> {
        self.0.iter().filter_map(|(name, bound)| {
            let fact = match bound.values.as_ref()? {
                Values::Long(_, most) => Fact::Long(most.checked_add(1)?),
                Values::Decimal(_, most) => Fact::Decimal(decimal(most.checked_add(SCALE)?)),
                Values::Bool(flag) => Fact::Bool(!flag),
                Values::String(_) => Fact::String(super::NOT_OBSERVED.into()),
                Values::Strings(_) => Fact::Strings(vec![super::NOT_OBSERVED.into()]),
                Values::Any => return None,
            };
            Some((name, fact))
        })
    }
}

impl Bound {
    fn add(&mut self, more: &Self) {
        self.was_absent |= more.was_absent;
        self.values =
            self.values.take().into_iter().chain(more.values.clone()).reduce(Values::join);
    }

    fn condition(&self, name: &str) -> Option<String> {
        let is_bare = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !RESERVED.contains(&name);
        let (has, fact) = if is_bare {
            (format!("context.facts has {name}"), format!("context.facts.{name}"))
        } else {
            let name = quoted(name);
            (format!("context.facts has {name}"), format!("context.facts[{name}]"))
        };
        let set = |texts: &BTreeSet<String>| {
            format!("[{}]", Vec::from_iter(texts.iter().map(|own| quoted(own))).join(", "))
        };
        let test = match &self.values {
            None => format!("{fact} != {fact}"),
            Some(Values::Long(least, most)) if least == most => format!("{fact} == {least}"),
            Some(Values::Long(least, most)) => format!("{fact} >= {least} && {fact} <= {most}"),
            Some(Values::Decimal(least, most)) => format!(
                "{fact}.greaterThanOrEqual(decimal(\"{}\")) && {fact}.lessThanOrEqual(decimal(\"{}\"))",
                decimal(*least),
                decimal(*most)
            ),
            Some(Values::Bool(flag)) => format!("{fact} == {flag}"),
            Some(Values::String(texts)) => format!("{}.contains({fact})", set(texts)),
            Some(Values::Strings(texts)) if texts.is_empty() => format!("{fact}.isEmpty()"),
            Some(Values::Strings(texts)) => format!("{}.containsAll({fact})", set(texts)),
            Some(Values::Any) => return None,
        };
        Some(if self.was_absent {
            format!("if {has} then {test} else true")
        } else {
            format!("{has} && {test}")
        })
    }
}

impl Values {
    fn of(fact: &Fact) -> Option<Self> {
        let values = match fact {
            Fact::Long(number) => Self::Long(*number, *number),
            Fact::Decimal(text) => scaled(text).map_or(Self::Any, |own| Self::Decimal(own, own)),
            Fact::Bool(flag) => Self::Bool(*flag),
            Fact::String(text) => Self::String([text.clone()].into()),
            Fact::Strings(texts) => Self::Strings(texts.iter().cloned().collect()),
            Fact::Unknown => return None,
        };
        Some(values.if_few())
    }

    fn join(self, other: Self) -> Self {
        let joined = match (self, other) {
            (Self::Long(a, b), Self::Long(c, d)) => Self::Long(a.min(c), b.max(d)),
            (Self::Decimal(a, b), Self::Decimal(c, d)) => Self::Decimal(a.min(c), b.max(d)),
            (Self::Bool(a), Self::Bool(b)) if a == b => Self::Bool(a),
            (Self::String(a), Self::String(b)) => Self::String(&a | &b),
            (Self::Strings(a), Self::Strings(b)) => Self::Strings(&a | &b),
            _ => Self::Any,
        };
        joined.if_few()
    }

    fn if_few(self) -> Self {
        match &self {
            Self::String(texts) | Self::Strings(texts)
                if texts.len() > FEW || texts.iter().any(|own| own.len() > MAX_TEXT_BYTES) =>
            {
                Self::Any
            }
            _ => self,
        }
    }
}

fn scaled(decimal: &str) -> Option<i64> {
    let (whole, places) = decimal.split_once('.').filter(|(_, places)| places.len() <= 4)?;
    format!("{whole}{places:0<4}").parse().ok()
}

fn decimal(scaled: i64) -> String {
    let (whole, places) = ((scaled / SCALE).abs(), format!("{:04}", (scaled % SCALE).abs()));
    format!("{}{whole}.{:0<1}", if scaled < 0 { "-" } else { "" }, places.trim_end_matches('0'))
}
