//! What the embedded store has charged to each tenant and principal.
//!
//! The names of these tables carry the version of their format.

use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};

use super::tables::{Failure, number};
use crate::{
    clock::UnixMs,
    fair::Holder,
    lease::{Charge, Usage},
    secret::Digest,
};

/// The tenant, the principal, the bytes and the expiry of each charge.
const CHARGES: TableDefinition<u128, (u128, u128, u64, UnixMs)> = TableDefinition::new("charges_1");
const EXPIRY: TableDefinition<(UnixMs, u128), ()> = TableDefinition::new("charge_expiry_1");
/// The bytes of each tenant and each principal, and of [`EVERYONE`].
const SUMS: TableDefinition<u128, u64> = TableDefinition::new("charge_sums_1");
const EVERYONE: u128 = 0;

pub(super) fn prepare(t: &WriteTransaction) -> Result<(), Failure> {
    t.open_table(CHARGES)?;
    t.open_table(EXPIRY)?;
    t.open_table(SUMS)?;
    Ok(())
}

pub(super) fn change(
    t: &WriteTransaction,
    changes: impl IntoIterator<Item = (Digest, Option<Charge>)>,
) -> Result<(), Failure> {
    let (mut charges, mut expiry) = (t.open_table(CHARGES)?, t.open_table(EXPIRY)?);
    let mut sums = t.open_table(SUMS)?;
    let mut add = |tenant, principal, step: i64| -> Result<(), Failure> {
        for party in [EVERYONE, tenant, principal] {
            let sum = sums.remove(party)?.map_or(0, |sum| sum.value()).saturating_add_signed(step);
            if sum > 0 {
                sums.insert(party, sum)?;
            }
        }
        Ok(())
    };
    for (name, charge) in changes {
        let (name, mut earlier) = (number(name), 0);
        if let Some((tenant, principal, bytes, until)) = charges.remove(name)?.map(|c| c.value()) {
            expiry.remove((until, name))?;
            add(tenant, principal, -bytes.cast_signed())?;
            earlier = bytes;
        }
        let Some(Charge { holder, bytes, until, adds }) = charge else { continue };
        let (tenant, principal) = (number(holder.tenant), number(holder.principal));
        let bytes = if adds { earlier + bytes } else { bytes };
        charges.insert(name, (tenant, principal, bytes, until))?;
        expiry.insert((until, name), ())?;
        add(tenant, principal, bytes.cast_signed())?;
    }
    Ok(())
}

pub(super) fn usage(t: &ReadTransaction, holder: Option<Holder>) -> Result<Usage, Failure> {
    let sums = t.open_table(SUMS)?;
    let sum = |party| Ok::<_, Failure>(sums.get(party)?.map_or(0, |sum| sum.value()));
    let (tenant, principal) = match holder {
        Some(holder) => (sum(number(holder.tenant))?, sum(number(holder.principal))?),
        None => (0, 0),
    };
    Ok(Usage { total: sum(EVERYONE)?, tenant, principal })
}

pub(super) fn any_expired(t: &ReadTransaction, now: UnixMs) -> Result<bool, Failure> {
    Ok(t.open_table(EXPIRY)?.first()?.is_some_and(|(key, _)| key.value().0 < now))
}

pub(super) fn purge(t: &WriteTransaction, now: UnixMs) -> Result<(), Failure> {
    let mut expired = Vec::new();
    for row in t.open_table(EXPIRY)?.range(..(now, 0))? {
        expired.push((Digest(row?.0.value().1.to_be_bytes()), None));
    }
    change(t, expired)
}
