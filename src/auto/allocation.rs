//! The choice with the least estimated error within a size and a time.

use super::menu::{Choice, Estimate, Menu};
use crate::config::SearchMethod;
use crate::search::{self, Choices, Step};

/// Each method is another pass over the data, and estimates are not this exact. So a method is left
/// out if the error is at most this many times as large without it.
const ERROR_OF_A_SIMPLER_CHOICE: f64 = 1.1;

/// On the sums over the layers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub bytes: Option<f64>,
    pub milliseconds: Option<f64>,
}

impl Limits {
    pub fn allow(self, estimate: Estimate) -> bool {
        self.bytes.is_none_or(|limit| estimate.bytes <= limit)
            && self.milliseconds.is_none_or(|limit| estimate.milliseconds <= limit)
    }

    /// The same kinds of limit, which nothing meets.
    pub fn impossible(self) -> Self {
        Self { bytes: self.bytes.map(|_| -1.0), milliseconds: self.milliseconds.map(|_| -1.0) }
    }
}

/// If the limits are out of reach, it is the choice that comes nearest, whatever they are.
pub(super) fn allocate(menu: &Menu, limits: Limits) -> Choice {
    let mut methods = SearchMethod::ALL.to_vec();
    let mut best = Allocation::run(menu, limits, &methods);
    if !limits.allow(best.total) {
        return Allocation::run(menu, limits.impossible(), &methods).choice;
    }
    let most_error = ERROR_OF_A_SIMPLER_CHOICE * best.total.error;
    for method in SearchMethod::ALL {
        let fewer: Vec<SearchMethod> =
            methods.iter().copied().filter(|other| *other != method).collect();
        let simpler = Allocation::run(menu, limits, &fewer);
        if limits.allow(simpler.total) && simpler.total.error <= most_error {
            methods = fewer;
            best = simpler;
        }
    }
    best.choice
}

/// The estimate after each step, from no change to the most.
pub(super) fn front(menu: &Menu, limits: Limits) -> Vec<Estimate> {
    Allocation::run(menu, limits.impossible(), &SearchMethod::ALL).path
}

struct Allocation<'a> {
    menu: &'a Menu,
    limits: Limits,
    methods: Vec<SearchMethod>,
    choice: Choice,
    start: Estimate,
    total: Estimate,
    path: Vec<Estimate>,
    affected: Vec<Vec<usize>>,
    /// For each part, what each of its options would change. A step on the same layers outdates it.
    changes: Vec<Option<Vec<(usize, Estimate)>>>,
}

impl<'a> Allocation<'a> {
    fn run(menu: &'a Menu, limits: Limits, methods: &[SearchMethod]) -> Self {
        let choice = menu.nothing();
        let start = menu.estimate(&choice);
        let mut allocation = Self {
            menu,
            limits,
            methods: methods.to_vec(),
            choice,
            start,
            total: start,
            path: vec![start],
            affected: menu.parts.iter().map(|part| part.affected_layers()).collect(),
            changes: vec![None; menu.parts.len()],
        };
        search::allocate(&mut allocation);
        allocation
    }

    fn changes_of(&mut self, part: usize) -> Vec<(usize, Estimate)> {
        let Self { menu, choice, affected, methods, .. } = self;
        let sum = |choice: &Choice| {
            affected[part].iter().map(|layer| menu.estimate_layer(*layer, choice)).sum::<Estimate>()
        };
        let now = sum(choice);
        let taken = choice[part];
        let mut changes = Vec::new();
        for (at, option) in menu.parts[part].options.iter().enumerate() {
            choice[part] = Some(at);
            let then = sum(choice);
            let change = Estimate {
                error: then.error - now.error,
                bytes: then.bytes - now.bytes,
                milliseconds: then.milliseconds - now.milliseconds,
            };
            // A step that gave back size for time could be undone by the next, without end.
            let grows = self.limits.bytes.is_some() && change.bytes > 0.0
                || self.limits.milliseconds.is_some() && change.milliseconds > 0.0;
            changes.extend(
                (methods.contains(&option.action.method()) && !grows).then_some((at, change)),
            );
        }
        choice[part] = taken;
        changes
    }

    /// Any option may come next, as a part's error need not grow evenly with what it saves.
    fn best_step(&mut self, part: usize) -> Option<(usize, Estimate, Step)> {
        let changes = self.changes[part].take().unwrap_or_else(|| self.changes_of(part));
        // To save more than is needed is worth nothing, so the last step is not a large one.
        let progress = |saved: f64, total: f64, start: f64, limit: Option<f64>| {
            limit.map_or(0.0, |limit| {
                saved.min(total - limit).max(0.0) / start.max(f64::MIN_POSITIVE)
            })
        };
        let Self { total, start, limits, .. } = *self;
        let step = |&(option, change): &(usize, Estimate)| {
            let amount = progress(-change.bytes, total.bytes, start.bytes, limits.bytes)
                + progress(
                    -change.milliseconds,
                    total.milliseconds,
                    start.milliseconds,
                    limits.milliseconds,
                );
            (amount > 1e-12).then_some((option, change, Step { error: change.error, amount }))
        };
        let price = |(.., step): &(usize, Estimate, Step)| step.error / step.amount;
        let best = changes.iter().filter_map(step).min_by(|a, b| price(a).total_cmp(&price(b)));
        self.changes[part] = Some(changes);
        best
    }
}

impl Choices for Allocation<'_> {
    fn parts(&self) -> usize {
        self.choice.len()
    }

    fn is_settled(&self) -> bool {
        self.limits.allow(self.total)
    }

    fn next_step(&mut self, part: usize) -> Option<Step> {
        self.best_step(part).map(|(.., step)| step)
    }

    fn take_step(&mut self, part: usize) {
        let Some((option, change, _)) = self.best_step(part) else { return };
        self.choice[part] = Some(option);
        self.total = [self.total, change].into_iter().sum();
        self.path.push(self.total);
        for &layer in &self.affected[part] {
            self.menu.parts_of(layer).iter().for_each(|other| self.changes[*other] = None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::costs::LayerTime;
    use super::super::menu::{Action, MenuLayer, Offer, Part};
    use super::*;
    use crate::algorithms::offers::{Reduction, Rounding, RoundingOffer};
    use crate::testing::seeded;
    use proptest::prelude::*;
    use rstest::rstest;

    /// Three layers of 100 by 100 weights in 8 bits, that take 1 ms each. The last two are a block, with
    /// channels between them.
    fn menu([rounding, narrowing, block, rank]: [f64; 4]) -> Menu {
        let time = LayerTime { milliseconds: 1.0, fixed_share: 0.0 };
        let layer = |at| MenuLayer {
            name: format!("layer{at}"),
            filters: 100.0,
            inputs: 100.0,
            bytes: 1e4,
            time,
        };
        let round = |bits: u32| {
            let error = rounding * 4f64.powi(4 - bits as i32);
            let offer = RoundingOffer {
                rounding: Rounding::Bits(bits),
                error,
                bits_per_weight: bits.into(),
                bytes_per_filter: 0.0,
            };
            Offer { action: Action::Round(offer), error }
        };
        let narrow = |level: f64| Offer {
            action: Action::Narrow { level, losses: vec![(1, [0.0, level]), (2, [level, 0.0])] },
            error: narrowing * level * level,
        };
        let mut parts: Vec<Part> =
            (0..3).map(|at| Part { layers: vec![at], options: [4, 2].map(round).into() }).collect();
        parts.extend([
            Part { layers: vec![1], options: [0.25, 0.5, 0.75].map(narrow).into() },
            Part {
                layers: vec![1, 2],
                options: vec![Offer { action: Action::RemoveBlock, error: block }],
            },
            Part {
                layers: vec![0],
                options: vec![Offer { action: Action::Reduce(Reduction::Rank(25)), error: rank }],
            },
        ]);
        Menu::new((0..3).map(layer).collect(), parts)
    }

    fn every_choice(menu: &Menu) -> Vec<Choice> {
        menu.parts.iter().fold(vec![Vec::new()], |starts, part| {
            let options = || [None].into_iter().chain((0..part.options.len()).map(Some));
            starts
                .iter()
                .flat_map(|start| options().map(move |option| [&start[..], &[option]].concat()))
                .collect()
        })
    }

    #[rstest]
    #[case::bits_for_size([1.0, 99.0, 99.0, 99.0], Some(15e3), None, &[SearchMethod::Bits], [15e3, 3.0])]
    #[case::bits_save_no_time([0.0, 4.0, 99.0, 99.0], None, Some(2.0), &[SearchMethod::Channels], [20e3, 2.0])]
    #[case::an_idle_block([1.0, 99.0, 0.1, 99.0], None, Some(2.0), &[SearchMethod::Blocks], [10e3, 1.0])]
    #[case::a_low_rank([1.0, 99.0, 99.0, 0.1], None, Some(2.6), &[SearchMethod::Rank], [25e3, 2.5])]
    #[case::both([1.0, 99.0, 99.0, 0.1], Some(15e3), Some(2.6), &[SearchMethod::Bits, SearchMethod::Rank], [15e3, 2.5])]
    fn the_method_with_the_least_error_is_taken(
        #[case] errors: [f64; 4],
        #[case] bytes: Option<f64>,
        #[case] milliseconds: Option<f64>,
        #[case] methods: &[SearchMethod],
        #[case] costs: [f64; 2],
    ) {
        let menu = menu(errors);
        let choice = allocate(&menu, Limits { bytes, milliseconds });
        let mut used: Vec<_> =
            menu.chosen(&choice).map(|(_, option)| option.action.method()).collect();
        used.dedup();
        let estimate = menu.estimate(&choice);
        assert_eq!(used, methods);
        assert!(estimate.bytes <= costs[0] && estimate.milliseconds == costs[1], "{estimate:?}");
    }

    proptest! {
        #![proptest_config(seeded(200))]
        #[test]
        fn limits_are_met_whenever_any_choice_meets_them(
            errors in prop::array::uniform4(0.1..10.0),
            bytes in prop::option::of(500.0..3e4),
            milliseconds in prop::option::of(0.2..3.0),
        ) {
            let menu = menu(errors);
            let limits = Limits { bytes, milliseconds };
            let found = menu.estimate(&allocate(&menu, limits));

            let estimates = every_choice(&menu).into_iter().map(|choice| menu.estimate(&choice));
            let least = estimates.filter(|other| limits.allow(*other)).map(|other| other.error).reduce(f64::min);
            prop_assert_eq!(limits.allow(found), least.is_some());
            // Greedy steps are not exact, least of all among a few large ones.
            prop_assert!(least.is_none_or(|least| found.error <= 3.0 * least + 1e-9), "{found:?} {least:?}");
        }
    }
}
