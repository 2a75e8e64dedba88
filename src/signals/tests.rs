use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};

use super::{
    Refused,
    event::{self, Meaning},
    subject::Subjects,
};
use crate::lease::{Impact, Member, Name};

fn read<'a>(kind: &str, event: &'a Value, subject: &Value) -> Result<Meaning<'a>, Refused> {
    let kind = format!("https://schemas.openid.net/secevent/{}", kind.replace('/', "/event-type/"));
    let tenants = ["acme".into(), "globex".into()];
    let subjects =
        Subjects { issuers: &["idp".into()], critical: &[], fixed_tenants: Some(&tenants) };
    event::read(&json!({ "iat": 1000, "sub_id": subject }), &kind, event, &subjects)
}

#[test]
fn each_type_of_event_has_its_impact_and_is_asked_for() {
    use Impact::*;
    let subject = json!({ "format": "opaque", "id": "ann" });
    let mut asked = std::collections::BTreeSet::from_iter(event::requested());
    for (kind, event, expected) in [
        ("caep/session-revoked", json!({}), EndSession),
        ("risc/sessions-revoked", json!({}), EndSession),
        ("caep/token-claims-change", json!({}), End),
        ("caep/credential-change", json!({ "change_type": "create" }), Recheck),
        ("caep/credential-change", json!({ "change_type": "update" }), End),
        ("caep/assurance-level-change", json!({ "change_direction": "increase" }), Recheck),
        ("caep/assurance-level-change", json!({}), End),
        ("caep/device-compliance-change", json!({ "current_status": "compliant" }), Recheck),
        ("caep/device-compliance-change", json!({ "current_status": "not-compliant" }), End),
        ("caep/risk-level-change", json!({ "current_level": "LOW" }), Recheck),
        ("caep/risk-level-change", json!({ "current_level": "high" }), End),
        ("risc/account-disabled", json!({}), Disable),
        ("risc/account-enabled", json!({}), Enable),
        ("risc/account-purged", json!({}), Purge),
        ("risc/credential-compromise", json!({}), End),
        ("risc/account-credential-change-required", json!({}), End),
        ("risc/recovery-activated", json!({}), End),
        ("risc/identifier-recycled", json!({}), End),
        ("risc/identifier-changed", json!({}), Recheck),
        ("risc/recovery-information-changed", json!({}), Recheck),
    ] {
        let Ok(Meaning::Signal { impact, at, .. }) = read(kind, &event, &subject) else {
            panic!("{kind}")
        };
        assert_eq!((impact, at), (expected, 1_000_000), "{kind}");
        asked.retain(|uri| !uri.ends_with(&kind.replace('/', "/event-type/")));
    }
    assert_eq!((asked.len(), event::requested().len()), (0, 16));
    for kind in ["caep/session-established", "caep/session-presented", "risc/opt-out-initiated"] {
        assert_eq!(read(kind, &json!({}), &subject), Ok(Meaning::Nothing));
    }
    assert_eq!(read("risc/session-revoked", &json!({}), &subject), Ok(Meaning::UnknownType));
}

#[test]
fn an_issuer_with_a_fixed_tenant_is_not_held_to_the_events_name_for_it() {
    let id = |id: &str| json!({ "format": "opaque", "id": id });
    let (ann, tenant) =
        (Name(Member::User, "ann".into()), |name: &str| Name(Member::Tenant, name.into()));
    for (subject, expected) in [
        (json!({ "user": id("ann"), "tenant": id("00o1") }), Some(vec![ann.clone()])),
        (json!({ "user": id("ann"), "tenant": id("globex") }), Some(vec![ann, tenant("globex")])),
        (json!({ "tenant": id("acme") }), Some(vec![tenant("acme")])),
        (json!({ "tenant": id("00o1") }), None),
    ] {
        let members = expected.map(|names| names.into_iter().map(|name| vec![name]).collect());
        let meaning = members.map(|members| Meaning::Signal {
            impact: Impact::Disable,
            members,
            at: 1_000_000,
        });
        assert_eq!(read("risc/account-disabled", &json!({}), &subject).ok(), meaning);
    }
}

fn subjects() -> impl Strategy<Value = Value> {
    let words =
        "complex aliases opaque iss_sub iss-sub email account jwt_id idp other ALL acct:a@b";
    let keys = "format subject_type identifiers id iss sub email uri jti user session tenant hat";
    let [words, keys] = [words, keys].map(|text| select(text.split(' ').collect::<Vec<_>>()));
    let known = json!({ "format": "opaque", "id": "ann" });
    let leaf =
        prop_oneof![words.prop_map(Value::from), Just(known), Just(json!(1)), Just(json!(""))];
    leaf.prop_recursive(4, 40, 5, move |inner| {
        let members = prop::collection::vec((keys.clone(), inner.clone()), 0..5);
        prop_oneof![
            members.prop_map(Value::from_iter),
            prop::collection::vec(inner, 0..3).prop_map(Value::from)
        ]
    })
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 4096, ..crate::seeded() })]

    #[test]
    fn no_subject_names_everyone_or_loses_the_person_that_it_names(subject in subjects()) {
        if let Ok(Meaning::Signal { members, .. }) = read("caep/session-revoked", &json!({}), &subject) {
            prop_assert!(!members.is_empty() && members.iter().all(|names| !names.is_empty()));
            prop_assert!(members.iter().flatten().all(|name| !name.1.is_empty()));
            let names_person = ["user", "session"].iter().any(|key| subject.get(key).is_some());
            prop_assert!(!names_person || members.iter().flatten().any(Name::is_personal));
        }
    }
}
