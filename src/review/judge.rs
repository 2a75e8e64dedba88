//! Asking one policy about many operations and many people. An operation is asked in pieces, its
//! tool and each of its arguments, and each piece is asked once for all whom its rules see alike.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    rc::Rc,
    time::Instant,
};

use serde_json::json;

use super::{
    TooLong,
    choices::{Choice, Choices, Form},
    in_time,
    operations::{Kind, Operation},
};
use crate::{
    lease::{Access, Identity, Resource, Target},
    policy::{Analysis, Bearing, Level, OPEN, Probe, Range, Trait, Unknown},
};

/// For so few people, finding out whom the rules see alike costs more than it saves.
const FEW_PEOPLE: usize = 4;

pub(super) struct Judge<'a> {
    pub(super) policy: &'a Analysis,
    choices: Choices<'a>,
    has_few_people: bool,
    deadline: Instant,
    targets: HashMap<String, Rc<Piece>>,
    arguments: HashMap<String, Rc<Argument>>,
    plans: HashMap<String, Rc<Plan>>,
}

/// A caller, with what the rules can tell it apart by.
pub(super) struct Asker<'a> {
    pub(super) caller: &'a Identity,
    pub(super) traits: Vec<Trait>,
}

/// How the operations that no rule tells apart are decided.
pub(super) struct Plan {
    /// Reading an MCP resource has no tool.
    target: Option<Rc<Piece>>,
    /// A call needs every argument of any one way.
    pub(super) ways: Vec<Vec<Rc<Argument>>>,
    /// It can move a file, and some moves are refused for what other tools could then do.
    pub(super) has_guarded_moves: bool,
    needs_approval: bool,
}

pub(super) struct Argument {
    probe: Probe,
    pub(super) choices: Rc<[Choice]>,
    /// Some calls also need `read` on the path, since they may move it.
    may_move: bool,
    pieces: Vec<OnceCell<Vec<Piece>>>,
    /// Many tools share it, and are asked about for one caller after the other.
    last: RefCell<Option<(Vec<Trait>, Rc<Range>)>>,
}

struct Piece {
    probe: Probe,
    bearing: OnceCell<Bearing>,
    known: RefCell<HashMap<Vec<Trait>, Rc<Range>>>,
}

/// For each of an operation's resources, what it is when it names the one that was asked about.
pub(super) type Readings = Vec<Option<Vec<Resource>>>;

impl<'a> Judge<'a> {
    /// The resources are those that any of `policies` can tell apart.
    pub(super) fn new(
        policy: &'a Analysis,
        policies: &'a [&'a Analysis],
        people: usize,
        deadline: Instant,
    ) -> Self {
        let (targets, arguments, plans) = Default::default();
        let (choices, has_few_people) = (Choices::new(policies), people <= FEW_PEOPLE);
        Self { policy, choices, has_few_people, deadline, targets, arguments, plans }
    }

    pub(super) fn asker<'c>(&self, caller: &'c Identity) -> Asker<'c> {
        Asker { caller, traits: self.policy.traits_of(caller) }
    }

    /// Without `readings`, the plan covers every resource. Equal plans are the same `Rc`.
    pub(super) fn plan(
        &mut self,
        operation: &Operation<'_>,
        readings: Option<&Readings>,
    ) -> Rc<Plan> {
        let table = operation.table;
        let forms = match operation.kind {
            Kind::Resource => vec![Form::of_uris()],
            _ => table.resources.iter().map(Form::of).collect(),
        };
        let (moves, renames) = (operation.moves(), operation.renames());
        let open = Vec::from_iter(forms.iter().map(|form| {
            let choices = self.choices.of(form);
            self.argument(
                operation,
                json!(choices.as_ptr().addr()),
                choices,
                moves && form.is_path(),
            )
        }));
        let ways = match readings {
            None => vec![open],
            Some(readings) => {
                Vec::from_iter(readings.iter().enumerate().filter_map(|(at, own)| {
                    let (resources, mut way) = (own.clone()?, open.clone());
                    let (name, label) = (json!(resources), String::new());
                    let may_move = renames && forms.get(at)?.is_path();
                    *way.get_mut(at)? = self.argument(
                        operation,
                        name,
                        [Choice { label, resources }].into(),
                        may_move,
                    );
                    Some(way)
                }))
            }
        };
        let target = (operation.kind != Kind::Resource).then(|| {
            let probe = operation.probe(false);
            let name = self.name_of(&probe).to_string();
            self.targets.entry(name).or_insert_with(|| Piece::new(probe).into()).clone()
        });

        let (needs_approval, has_guarded_moves) =
            (table.approval, renames && self.policy.guards_moves());
        let places =
            ways.iter().map(|way| Vec::from_iter(way.iter().map(|own| Rc::as_ptr(own).addr())));
        let name = json!([
            target.as_ref().map(|own| Rc::as_ptr(own).addr()),
            Vec::from_iter(places),
            [needs_approval, has_guarded_moves, operation.by_annotations],
            operation.kind,
            table.scopes,
        ]);
        let plan = Plan { target, ways, needs_approval, has_guarded_moves };
        self.plans.entry(name.to_string()).or_insert_with(|| plan.into()).clone()
    }

    fn argument(
        &mut self,
        operation: &Operation<'_>,
        name: serde_json::Value,
        choices: Rc<[Choice]>,
        may_move: bool,
    ) -> Rc<Argument> {
        let probe = operation.probe(true);
        let name = json!([self.name_of(&probe), name, may_move]).to_string();
        let argument = || {
            let pieces = choices.iter().map(|_| OnceCell::new()).collect();
            Argument { probe, choices, may_move, pieces, last: None.into() }.into()
        };
        self.arguments.entry(name).or_insert_with(argument).clone()
    }

    /// Has all of `probe` that a rule can see.
    fn name_of(&self, probe: &Probe) -> serde_json::Value {
        let Probe { access, disclose, .. } = probe;
        let kind = [access.tool().is_some(), access.target == Target::Upstream];
        let name = access.tool_or_prompt().map(|name| name.contains(OPEN));
        let traits = self.policy.traits_of_target(probe);
        json!([access.upstream, access.effect, access.facts, disclose, kind, name, traits])
    }

    /// What policy answers, over all the calls that `plan` stands for.
    pub(super) fn range(&self, plan: &Plan, asker: &Asker<'_>) -> Result<Range, TooLong> {
        let target = self.of_target(plan, asker)?;
        let mut all: Option<Range> = None;
        for way in plan.ways.iter().filter(|_| target.best > Level::Deny) {
            let mut range = target.clone();
            for argument in way {
                range.narrow(&*self.of_argument(argument, asker)?);
            }
            match &mut all {
                Some(all) => all.widen(&range),
                None => all = Some(range),
            }
        }
        let mut all = all.unwrap_or(target);
        if all.is_open() && plan.ways.len() > 1 {
            all.unknowns.insert(Unknown::Resource);
        }
        Ok(all)
    }

    /// What policy and the table answer, whatever the resources.
    pub(super) fn of_target(&self, plan: &Plan, asker: &Asker<'_>) -> Result<Range, TooLong> {
        let mut range = match &plan.target {
            Some(piece) => Range::clone(&*self.of_piece(piece, asker)?),
            None => Range::only(Level::Allow),
        };
        if plan.needs_approval {
            range.narrow(&Range::only(Level::Approval));
        }
        if plan.has_guarded_moves {
            range.lower(&Range::only(Level::Deny), Unknown::Resource);
        }
        Ok(range)
    }

    pub(super) fn of_argument(
        &self,
        argument: &Argument,
        asker: &Asker<'_>,
    ) -> Result<Rc<Range>, TooLong> {
        if let Some((_, range)) =
            argument.last.borrow().as_ref().filter(|own| own.0 == asker.traits)
        {
            return Ok(range.clone());
        }
        let mut choices = self.of_choices(argument, asker);
        let mut all = choices.next().unwrap_or(Ok(Range::only(Level::Allow)))?;
        // Once a call can get anything, the other choices add nothing.
        while (all.worst, all.best) != (Level::Deny, Level::Allow)
            && let Some(range) = choices.next().transpose()?
        {
            if (range.worst, range.best) != (all.worst, all.best) {
                all.unknowns.insert(Unknown::Resource);
            }
            all.widen(&range);
        }
        let all = Rc::new(all);
        argument.last.replace(Some((asker.traits.clone(), all.clone())));
        Ok(all)
    }

    pub(super) fn of_choices(
        &self,
        argument: &Argument,
        asker: &Asker<'_>,
    ) -> impl Iterator<Item = Result<Range, TooLong>> {
        argument.pieces().map(move |pieces| {
            let mut ranges = pieces.iter().map(|piece| self.of_piece(piece, asker));
            let mut range =
                ranges.next().transpose()?.map_or(Range::only(Level::Deny), Rc::unwrap_or_clone);
            for moved in ranges {
                range.lower(&*moved?, Unknown::Resource);
            }
            Ok(range)
        })
    }

    fn of_piece(
        &self,
        piece: &Piece,
        Asker { caller, traits }: &Asker<'_>,
    ) -> Result<Rc<Range>, TooLong> {
        let seen = if self.has_few_people {
            traits.clone()
        } else {
            self.bearing(piece)?.mask.shows(traits).collect()
        };
        if let Some(range) = piece.known.borrow().get(&seen) {
            return Ok(range.clone());
        }
        in_time(self.deadline)?;
        let range = Rc::new(self.policy.range(caller, &piece.probe));
        piece.known.borrow_mut().insert(seen, range.clone());
        Ok(range)
    }

    /// What each piece of `plan` can rest on.
    pub(super) fn bearings<'p>(&self, plan: &'p Plan) -> Result<Vec<&'p Bearing>, TooLong> {
        let of_arguments = plan.ways.iter().flatten().flat_map(|own| own.pieces()).flatten();
        plan.target
            .as_deref()
            .into_iter()
            .chain(of_arguments)
            .map(|own| self.bearing(own))
            .collect()
    }

    fn bearing<'p>(&self, piece: &'p Piece) -> Result<&'p Bearing, TooLong> {
        if piece.bearing.get().is_none() {
            in_time(self.deadline)?;
        }
        Ok(piece.bearing.get_or_init(|| self.policy.bearing(&piece.probe)))
    }
}

impl Argument {
    /// For each choice, the question about it and then any that only a move adds.
    fn pieces(&self) -> impl Iterator<Item = &Vec<Piece>> {
        let piece = |resources: Vec<Resource>| {
            let Probe { access, .. } = &self.probe;
            let access = match (&access.target, resources.first().and_then(|own| own.id.as_ref())) {
                (Target::Resource(_), Some(uri)) => Access::of_resource(&access.upstream, uri),
                _ => Access { resources, ..access.clone() },
            };
            Piece::new(Probe { access, ..self.probe })
        };
        self.choices.iter().zip(&self.pieces).map(move |(Choice { resources, .. }, pieces)| {
            pieces.get_or_init(|| {
                let path = resources.first().filter(|own| self.may_move && own.path);
                let moved = path.map(|own| vec![Resource { moved: true, ..own.clone() }]);
                [resources.clone()].into_iter().chain(moved).map(piece).collect()
            })
        })
    }
}

impl Piece {
    fn new(probe: Probe) -> Self {
        Self { probe, bearing: OnceCell::new(), known: RefCell::default() }
    }
}
