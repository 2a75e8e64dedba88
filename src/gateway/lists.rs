//! Lists show only what the caller may use.

use std::time::Duration;

use futures_util::future::join_all;

use super::{call::Call, fault::Fault, release::lease_left};
use crate::{
    content::loosen,
    lease::{Access, Ask, Fact, Proof, Target, Verdict},
    mcp::{Edits, Listing, Value},
    upstream::Forwarded,
};

/// Each item may be a request to an outside engine.
const AT_ONCE: usize = 16;

impl Call {
    /// Returns how long the shortest lease behind the list still runs. The decisions on the items
    /// that are shown join `proof`.
    pub(super) async fn filter<'a>(
        &self,
        listing: Listing,
        result: Value<'a>,
        edits: &mut Edits,
        proof: &mut Proof,
    ) -> Result<Duration, Fault> {
        let (list_key, name_key) = listing.keys();
        let (mut shown, mut shortest) = (Vec::new(), Duration::MAX);
        let Some(list) = result.get(list_key) else { return Ok(shortest) };
        let authority = self.visit.authority();
        let decide = async |item: Value<'a>| {
            let mut changes = Edits::default();
            let access = self.listed(listing, &item.text(name_key)?, item, &mut changes)?;
            let question = authority.question(&self.visit.caller, access);
            let decided = authority.decide(Ask::message(&self.execution).about(&question)).await;
            let lease = match decided {
                // It can be asked for.
                Err(refusal) if refusal.verdict == Verdict::Pending => Ok((Duration::ZERO, None)),
                decided => decided.map(|permitted| (lease_left(&permitted), Some(permitted.proof))),
            };
            Some(lease.map(|lease| (lease, changes.render(item))))
        };
        let items: Vec<_> = list.items().collect();
        for items in items.chunks(AT_ONCE) {
            for decided in join_all(items.iter().copied().map(&decide)).await.into_iter().flatten()
            {
                match decided {
                    Ok(((lease, own), item)) => {
                        proof.join(own);
                        shortest = shortest.min(lease);
                        shown.push(item);
                    }
                    Err(refusal) if refusal.verdict == Verdict::Deny => {}
                    Err(refusal) => return Err(Fault::refused(refusal, Forwarded::Yes)),
                }
                // A long list must not hold up other callers.
                tokio::task::coop::consume_budget().await;
            }
        }
        edits.replace(list, format!("[{}]", shown.join(",")));
        Ok(shortest)
    }

    /// What using `item` would take. `None` for a tool that the config hides.
    fn listed(
        &self,
        listing: Listing,
        name: &str,
        item: Value<'_>,
        changes: &mut Edits,
    ) -> Option<Access> {
        let upstream = &self.visit.upstream;
        match listing {
            Listing::Prompts => Some(Access::read(&upstream.name, Target::Prompt(name.to_owned()))),
            Listing::Templates => {
                Some(Access::read(&upstream.name, Target::Resource(name.to_owned())))
            }
            Listing::Resources => Some(Access::of_resource(&self.visit.upstream.name, name)),
            Listing::Tools => {
                let rule = upstream.settings.tools.rule(name)?;
                self.visit.destination.catalog.learn(name, item);
                if let Some(support) =
                    item.at(&["execution", "taskSupport"]).filter(|_| rule.is_barred())
                {
                    changes.replace(support, r#""forbidden""#);
                }
                let redacts = upstream.settings.screening(Some(rule)).redact != Default::default();
                if let Some(schema) = item
                    .get("outputSchema")
                    .filter(|_| rule.projection.is_some() || rule.optional.is_some() || redacts)
                {
                    let mut loose = serde_json::from_str(schema.raw())
                        .unwrap_or_else(|_| serde_json::json!({ "type": "object" }));
                    loosen(&mut loose);
                    changes.replace(schema, loose.to_string());
                }
                let facts = rule.facts.keys().map(|name| (name.0.clone(), Fact::Unknown)).collect();
                Some(Access {
                    facts,
                    ..self.visit.tool_access(
                        name,
                        rule,
                        self.visit.destination.catalog.get(name).as_deref(),
                    )
                })
            }
        }
    }
}
