//! Asking one policy about many operations and many people. An operation is asked in pieces, its
//! tool and each of its arguments, and each piece is asked once for all whom its rules see alike.

use std::{
    cell::{OnceCell, RefCell},
    collections::{BTreeSet, HashMap},
    rc::Rc,
    time::Instant,
};

use serde_json::json;

use super::{
    TooLong,
    choices::{Choice, Choices, Form, in_short},
    in_time,
    operations::{Kind, Operation},
};
use crate::{
    lease::{Access, Identity, Resource, Target},
    policy::{Analysis, Bearing, Level, OPEN, Probe, Range, Trait, Unknown},
};

/// For so few people, finding out whom the rules see alike costs more than it saves.
const FEW_PEOPLE: usize = 4;
/// Past this many, a person's row does not say which resources they may name.
const MAX_CHOICES_TOLD: usize = 500;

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
    choices: Rc<[Choice]>,
    /// Some calls also need `read` on the path, since they may move it.
    may_move: bool,
    /// It is no argument, but a resource in the result.
    is_link: bool,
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
            Kind::Resource | Kind::Link => vec![Form::of_uris()],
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
                        [Choice { label, resources, alike: Vec::new() }].into(),
                        may_move,
                    );
                    Some(way)
                }))
            }
        };
        let is_of_uris = matches!(operation.kind, Kind::Resource | Kind::Link);
        let target = (!is_of_uris).then(|| {
            let probe = operation.probe(false);
            let name = self.name_of(&probe).to_string();
            self.targets.entry(name).or_insert_with(|| Piece::new(probe).into()).clone()
        });

        let (needs_approval, has_guarded_moves) =
            (table.approval && !is_of_uris, renames && self.policy.guards_moves());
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
        let is_link = operation.kind == Kind::Link;
        let name = json!([self.name_of(&probe), name, may_move, is_link]).to_string();
        let argument = || {
            let pieces = choices.iter().map(|_| OnceCell::new()).collect();
            Argument { probe, choices, may_move, is_link, pieces, last: None.into() }.into()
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

    fn of_argument(&self, argument: &Argument, asker: &Asker<'_>) -> Result<Rc<Range>, TooLong> {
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

    fn of_choices(
        &self,
        argument: &Argument,
        asker: &Asker<'_>,
    ) -> impl Iterator<Item = Result<Range, TooLong>> {
        argument.pieces().map(move |pieces| self.of_choice(pieces, asker))
    }

    fn of_choice(&self, pieces: &[Piece], asker: &Asker<'_>) -> Result<Range, TooLong> {
        let mut ranges = pieces.iter().map(|piece| self.of_piece(piece, asker));
        let mut range =
            ranges.next().transpose()?.map_or(Range::only(Level::Deny), Rc::unwrap_or_clone);
        for moved in ranges {
            let moved = moved?;
            range.note_part("moved", &moved);
            range.lower(&moved, Unknown::Resource);
        }
        Ok(range)
    }

    /// What a call gets with each of the plan's choices that is `wanted`, if its other arguments are
    /// the best that it can name. A plan without arguments has one answer, with an empty label.
    pub(super) fn by_choice<'p>(
        &self,
        plan: &'p Plan,
        asker: &Asker<'_>,
        mut wanted: impl Iterator<Item = bool>,
    ) -> Result<Vec<(&'p str, Range)>, TooLong> {
        let (target, arguments) =
            (self.of_target(plan, asker)?, || plan.ways.iter().flatten().enumerate());
        let mut found = Vec::from_iter(arguments().next().is_none().then(|| ("", target.clone())));
        for (at, argument) in arguments() {
            let mut rest = target.clone();
            for (_, other) in arguments().filter(|(own, _)| *own != at) {
                rest.narrow(&Range::only(self.of_argument(other, asker)?.best));
            }
            for (choice, pieces) in argument.choices.iter().zip(argument.pieces()) {
                if wanted.next() == Some(true) {
                    let mut range = rest.clone();
                    if rest.best > Level::Deny {
                        let own = self.of_choice(pieces, asker)?;
                        range.narrow(&own);
                        range.note_part("tool", &target);
                        range.note_part("resource", &own);
                    }
                    found.push((&*choice.label, range));
                }
            }
        }
        Ok(found)
    }

    /// The resources that a call may name, and the exceptions to those, where that is quick to tell.
    pub(super) fn resources(
        &self,
        plan: &Plan,
        asker: &Asker<'_>,
    ) -> Result<(Vec<String>, Vec<String>), TooLong> {
        if !self.has_few_people || plan.choices().nth(MAX_CHOICES_TOLD).is_some() {
            return Ok(Default::default());
        }
        let mut allowed = BTreeSet::new();
        for argument in plan.ways.iter().flatten() {
            for (choice, range) in argument.choices.iter().zip(self.of_choices(argument, asker)) {
                allowed.extend((range?.best > Level::Deny).then_some(&*choice.label));
            }
        }
        Ok(in_short(&allowed, plan.choices()))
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

    /// What the plan's tool can rest on, and then what each of its choices can.
    pub(super) fn bearings<'p>(&self, plan: &'p Plan) -> Result<Vec<Vec<&'p Bearing>>, TooLong> {
        let target = plan.target.as_deref().map_or(&[][..], std::slice::from_ref);
        let choices = plan.ways.iter().flatten().flat_map(|own| own.pieces()).map(Vec::as_slice);
        let of = |pieces: &'p [Piece]| pieces.iter().map(|own| self.bearing(own)).collect();
        [target].into_iter().chain(choices).map(of).collect()
    }

    fn bearing<'p>(&self, piece: &'p Piece) -> Result<&'p Bearing, TooLong> {
        if piece.bearing.get().is_none() {
            in_time(self.deadline)?;
        }
        Ok(piece.bearing.get_or_init(|| self.policy.bearing(&piece.probe)))
    }
}

impl Plan {
    pub(super) fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.ways.iter().flatten().flat_map(|argument| &*argument.choices)
    }
}

impl Argument {
    /// For each choice, the question about it and then any that only a move adds.
    fn pieces(&self) -> impl Iterator<Item = &Vec<Piece>> {
        let piece = |resources: Vec<Resource>| {
            let Probe { access, .. } = &self.probe;
            let access = match (&access.target, resources.first().and_then(|own| own.id.as_ref())) {
                (Target::Resource(_), Some(uri)) => Access::of_resource(&access.upstream, uri),
                (_, Some(uri)) if self.is_link => {
                    Access { links: vec![uri.clone()], ..access.clone() }
                }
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
