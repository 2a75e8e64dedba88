use proptest::{option, prelude::*, sample::select};

use super::*;
use crate::lease::{About, Member, Name, Resource, Subject, Target};

fn signal(impact: Impact, at: UnixMs, members: &[(Member, &str)]) -> Signal {
    let members =
        members.iter().map(|(member, name)| vec![Name(*member, (*name).into())]).collect();
    let subject = Subject { issuer: Some("idp".into()), ..Subject::default() };
    let (id, about) = (crate::clock::new_id(), About { subject, members });
    Signal { id, impact, about, at, until: None, resource: None, min_revision: None }
}

fn ann(issued_at: UnixMs) -> Identity {
    let (issuer, principal, tenant) = ("idp".into(), "ann".into(), Some("acme".into()));
    Identity { issuer, principal, tenant, issued_at: Some(issued_at), ..Identity::default() }
}

fn standing(log: &[Signal], identity: &Identity) -> Standing {
    let (signals, mut standing) = (Signals::default(), Standing::default());
    (1..).zip(log).for_each(|(number, signal)| signals.apply(number, signal.clone()));
    signals.judge(identity, None, &mut standing);
    standing
}

#[test]
fn a_member_that_the_token_lacks_is_left_out_and_never_widens_a_person_to_a_tenant() {
    use Member::*;
    for (members, expected) in [
        (&[(User, "ann"), (Session, "s1")][..], true),
        (&[(User, "ann"), (Tenant, "acme")], true),
        (&[(Tenant, "acme")], true),
        (&[(Tenant, "acme"), (OrgUnit, "sales")], true),
        (&[(Tenant, "acme"), (Group, "staff")], false),
        (&[(User, "ann"), (Tenant, "globex")], false),
        (&[(User, "bob"), (Tenant, "acme")], false),
        (&[(Email, "bob@example.com"), (Tenant, "acme")], false),
        (&[(Session, "s1")], false),
        (&[(Group, "staff")], false),
    ] {
        let log = [signal(Impact::End, 5000, members)];
        assert_eq!(log[0].about.matches(&ann(0)), expected, "{members:?}");
        assert_eq!(standing(&log, &ann(0)).revoked, expected, "{members:?}");
        assert!(!standing(&log, &Identity { issuer: "other".into(), ..ann(0) }).revoked);
    }
}

#[test]
fn only_a_block_counts_against_a_consent_and_only_its_like_enables_it() {
    let (user, tenant) = ([(Member::User, "ann")], [(Member::Tenant, "acme")]);
    let ended = standing(&[signal(Impact::End, 5000, &user)], &ann(0));
    assert_eq!((ended.last, ended.blocked), (1, 0));
    for (enabled, expected) in [(user, 1), (tenant, 0)] {
        let log = [signal(Impact::Disable, 1000, &tenant), signal(Impact::Enable, 2000, &enabled)];
        assert_eq!(standing(&log, &ann(9000)).blocked, expected);
    }
    let undated = Identity { issued_at: None, ..ann(0) };
    assert!(standing(&[signal(Impact::End, 1, &user)], &undated).revoked);
    let log = [signal(Impact::Disable, 1000, &user), signal(Impact::Enable, 2000, &user)];
    assert_eq!([&log[..1], &log].map(|log| standing(log, &undated).revoked), [true, false]);
}

#[test]
fn a_lift_undoes_only_what_it_names_and_is_not_undone() {
    let (signals, user) = (Signals::default(), [(Member::User, "ann")]);
    let minimum = |min_revision| Signal { min_revision, ..signal(Impact::Recheck, 0, &[]) };
    let (typo, disabled) = (minimum(Some(9000)), signal(Impact::Disable, 1000, &user));
    let earlier = (0..=90).map(|number| minimum(Some(number)));
    let log = earlier.chain([typo.clone(), disabled.clone(), signal(Impact::Enable, 8000, &user)]);
    (1..).zip(log).for_each(|(number, signal)| signals.apply(number, signal));
    [typo, disabled].iter().for_each(|signal| signals.lift(signal.id));
    let mut of = Standing::default();
    signals.judge(&ann(5000), None, &mut of);
    assert_eq!(
        (of.min_revision, of.revoked, signals.in_force().len()),
        (Some(90), false, SPARED_MINIMUMS)
    );
}

#[test]
fn a_purged_recheck_revives_no_lease() {
    let resource = Some(Resource::new(Resource::TOOL, Some("report".into())));
    let (signals, recheck) = (Signals::default(), signal(Impact::Recheck, 0, &[]));
    signals.apply(7, Signal { until: Some(10), resource, min_revision: Some(3), ..recheck });
    let judge = |tool: &str| {
        let (access, mut of) =
            (Access::read(&"docs".into(), Target::Tool(tool.into())), Standing::default());
        signals.judge(&ann(0), Some(&access), &mut of);
        (of.rechecked, of.min_revision)
    };
    signals.purge(9);
    assert_eq!([judge("report"), judge("echo")], [(7, Some(3)), (0, None)]);
    signals.purge(10);
    assert_eq!(
        (
            judge("report"),
            signals.count_like(&signal(Impact::Recheck, 0, &[])),
            signals.index.len()
        ),
        ((7, None), 0, 0)
    );
}

fn logs() -> impl Strategy<Value = Vec<Signal>> {
    use Impact::*;
    let impacts = select(vec![Recheck, End, EndSession, Disable, Disable, Enable, Enable, Purge]);
    let one = (impacts, select(vec!["ann", "bob"]), option::of(select(vec!["s1", "s2"])));
    prop::collection::vec(one, 0..7).prop_map(|log| {
        let signal = |(second, (impact, user, session)): (u64, (Impact, _, Option<_>))| {
            let session =
                if impact == EndSession { session.map(|id| (Member::Session, id)) } else { None };
            signal(
                impact,
                second * 2000,
                &Vec::from_iter(session.into_iter().chain([(Member::User, user)])),
            )
        };
        (1..).zip(log).map(signal).collect()
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_order_with_repeats_gives_what_the_order_of_the_events_would(
        (log, arrived) in logs().prop_flat_map(|log| {
            (Just(log.clone()), Just([log.clone(), log].concat()).prop_shuffle())
        }),
        second in 0..16u64,
        session in option::of(select(vec!["s1", "s2"])),
    ) {
        let identity = Identity { session: session.map(Into::into), ..ann(second * 1000) };
        let (mut ended, mut disabled) = (false, false);
        for signal in log.iter().filter(|signal| signal.about.matches(&identity)) {
            let earlier = second * 1000 <= signal.at;
            match signal.impact {
                Impact::Recheck => {}
                Impact::End => ended |= earlier,
                Impact::EndSession => {
                    ended |= earlier || (session.is_some() && signal.about.members.len() == 2);
                }
                Impact::Disable => (ended, disabled) = (ended || earlier, true),
                Impact::Enable => {
                    (ended, disabled) = (ended || (disabled && second * 1000 < signal.at), false);
                }
                Impact::Purge => ended = true,
            }
        }
        prop_assert_eq!(standing(&arrived, &identity).revoked, ended || disabled);
    }
}
