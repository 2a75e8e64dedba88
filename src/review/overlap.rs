//! Where two policies have the same rules for an operation, so that nobody need be asked about there.

use std::rc::Rc;

use super::{
    TooLong,
    judge::{Judge, Plan},
};
use crate::policy::{Bearing, Mask};

/// Each pair of masks has the tests of the old policy and those of the new one.
#[derive(Default)]
pub(super) struct Overlap {
    /// Nothing differs for a caller whom the two entities files describe alike.
    pub(super) is_same: bool,
    /// For each pair of plans, whether the rules differ for each of its choices.
    pub(super) changed: Vec<Vec<bool>>,
    pub(super) of_tool: [Mask; 2],
    /// These cover the choices that have changed, and any that those calls also name.
    pub(super) of_changed: [Mask; 2],
    pub(super) of_all: [Mask; 2],
}

impl Overlap {
    pub(super) fn of<'p>(
        [old_judge, new_judge]: &[Judge<'_>; 2],
        plans: impl Iterator<Item = &'p [Rc<Plan>; 2]>,
    ) -> Result<Self, TooLong> {
        let mut overlap = Self { is_same: true, ..Self::default() };
        for [old, new] in plans {
            let (has_others, mut changed) =
                (old.ways.iter().flatten().nth(1).is_some(), Vec::new());
            overlap.is_same &= old.has_guarded_moves == new.has_guarded_moves;
            for (at, (old, new)) in
                old_judge.bearings(old)?.iter().zip(&new_judge.bearings(new)?).enumerate()
            {
                let differs =
                    old.iter().map(|own| own.signature).ne(new.iter().map(|own| own.signature));
                overlap.is_same &= !differs;
                if at == 0 {
                    join(&mut overlap.of_tool, [old, new]);
                    continue;
                }
                changed.push(differs);
                join(&mut overlap.of_all, [old, new]);
                if differs || has_others {
                    join(&mut overlap.of_changed, [old, new]);
                }
            }
            overlap.changed.push(changed);
        }
        Ok(overlap)
    }
}

fn join(masks: &mut [Mask; 2], bearings: [&Vec<&Bearing>; 2]) {
    for (mask, all) in masks.iter_mut().zip(bearings) {
        all.iter().for_each(|own| mask.join(&own.mask));
    }
}
