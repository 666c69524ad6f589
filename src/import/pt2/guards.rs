//! What a program demands of its inputs' sizes, as a block of assertions. They follow those of
//! `ExportedProgram.module()`, and hold each tensor to its rank as well.

use super::Reader;
use super::expression::{Expression, Linear, with_names};
use super::interface::{Inputs, Leaf};
use super::schema::{Argument, Body, Exported, Size, kind_of};
use crate::data::Fault;
use crate::graph::{ExportedAxis, ExportedInput, Operand};
use crate::libtorch::{Literal, Type};
use std::collections::{HashMap, HashSet};

/// Exporting assumes that no axis is 0 or 1, and PyTorch then lets both through.
const UNCHECKED_MINIMUM: i64 = 2;

/// One axis of an input, or with no axis an input that is a number.
#[derive(Clone, Copy)]
struct InputSize<'a> {
    leaf: &'a Leaf<'a>,
    axis: Option<i64>,
}

impl InputSize<'_> {
    fn label(self) -> String {
        let path = &self.leaf.path;
        self.axis.map_or(path.clone(), |axis| format!("{path}.size({axis})"))
    }
}

/// Where a symbol's value comes from: `place` has the size `factor * symbol + offset`.
#[derive(Clone, Copy)]
struct SymbolSource<'a> {
    place: InputSize<'a>,
    factor: i64,
    offset: i64,
}

impl SymbolSource<'_> {
    fn shifted_label(self) -> String {
        let size = self.place.label();
        if self.offset == 0 { size } else { format!("({size} - {})", self.offset) }
    }

    fn label(self) -> String {
        let shifted = self.shifted_label();
        if self.factor == 1 { shifted } else { format!("({shifted} / {})", self.factor) }
    }
}

pub(super) struct Guards<'a, 'b> {
    reader: Reader<'b>,
    inputs: &'a Inputs<'a>,
    symbols: HashMap<String, SymbolSource<'a>>,
    /// By the text of each computation, as guards repeat their parts often.
    computed: HashMap<String, Operand>,
    asserted: HashSet<String>,
}

impl<'a, 'b> Guards<'a, 'b> {
    /// Fills the reader's block, and returns each symbol in terms of the inputs, for messages.
    pub fn write(
        reader: Reader<'b>,
        inputs: &'a Inputs<'a>,
        program: &Exported,
        tensors: &[ExportedInput],
    ) -> Result<HashMap<String, String>, Fault> {
        let mut guards = Self {
            reader,
            inputs,
            symbols: HashMap::new(),
            computed: HashMap::new(),
            asserted: HashSet::new(),
        };
        for (leaf, tensor) in inputs.leaves.iter().filter(|leaf| leaf.is_tensor()).zip(tensors) {
            guards.fixed_axes(leaf, tensor)?;
        }
        guards.related_axes(&program.graph_module.graph)?;
        for (text, range) in &program.range_constraints {
            // Other symbols stand for sizes that depend on values, which the graph itself checks.
            let Some(size) = Expression::parse(text).and_then(|size| guards.value(&size).ok())
            else {
                continue;
            };
            // A sum of axes, such as the tokens in a cache and the new ones, has that minimum for each.
            let terms = text.split(" + ").filter(|term| guards.symbols.contains_key(*term)).count();
            let unchecked = UNCHECKED_MINIMUM * terms.max(1) as i64;
            let least = range.min_val.as_i64().filter(|least| *least > unchecked);
            let bounds = [("ge", "least", least), ("le", "most", range.max_val.as_i64())];
            for (comparison, side, bound) in bounds {
                let Some(bound) = bound else { continue };
                let holds = guards.compute(comparison, vec![size.clone(), bound.into()])?;
                guards.assert(
                    holds,
                    &format!("`{}` must be at {side} {bound}", guards.spell(text)),
                )?;
            }
        }
        for text in &program.guards_code {
            let spelled = guards.spell(text);
            match Expression::parse(text).and_then(|guard| guards.value(&guard).ok()) {
                Some(holds) => guards.assert(holds, &format!("`{spelled}` must hold"))?,
                None => tracing::warn!(
                    "the model was exported for inputs with `{spelled}`, which tchpress cannot check"
                ),
            }
        }
        guards.reader.builder.output(guards.reader.block, Vec::new(), false)?;
        Ok(guards.symbols.into_iter().map(|(symbol, source)| (symbol, source.label())).collect())
    }

    fn fixed_axes(&mut self, leaf: &Leaf, tensor: &ExportedInput) -> Result<(), Fault> {
        let demand = format!("`{}` must have the shape {}", leaf.path, tensor.pattern());
        let rank = self.reader.plumbing("aten::dim", vec![leaf.value.clone()])?;
        let has_rank = self.compute("eq", vec![rank, (tensor.axes.len() as i64).into()])?;
        self.assert(has_rank, &demand)?;
        let mut all: Option<Operand> = None;
        for (at, axis) in (0..).zip(&tensor.axes).filter(|(_, axis)| axis.is_fixed) {
            let size = self.size(InputSize { leaf, axis: Some(at) })?;
            let fits = self.compute("eq", vec![size, axis.example.into()])?;
            all = Some(match all {
                Some(earlier) => self.compute("and_", vec![earlier, fits])?,
                None => fits,
            });
        }
        all.map_or(Ok(()), |all| self.assert(all, &demand))
    }

    /// Gives each symbol a source, and holds the axes that share one to it. The program's guards
    /// cover the axes that depend on several.
    fn related_axes(&mut self, body: &Body) -> Result<(), Fault> {
        let mut axes: Vec<(InputSize, Linear)> = Vec::new();
        for leaf in &self.inputs.leaves {
            for (axis, size) in sizes_of(leaf, body) {
                axes.extend(size.as_linear().map(|size| (InputSize { leaf, axis }, size)));
            }
        }
        axes.sort_by_key(|(_, size)| (size.factor, size.offset) != (1, 0));
        for (place, Linear { symbol, factor, offset }) in axes {
            let is_source = !self.symbols.contains_key(&symbol);
            let source =
                *self.symbols.entry(symbol).or_insert(SymbolSource { place, factor, offset });
            if is_source {
                continue;
            }
            if factor % source.factor != 0 {
                let size = self.size(source.place)?;
                let shifted = self.compute("sub", vec![size, source.offset.into()])?;
                let rest = self.compute("mod", vec![shifted, source.factor.into()])?;
                let is_whole = self.compute("eq", vec![rest, 0.into()])?;
                let demand =
                    format!("`{}` must be a multiple of {}", source.shifted_label(), source.factor);
                self.assert(is_whole, &demand)?;
            }
            let wanted = self.linear(source, factor, offset)?;
            let mut text = source.label();
            if factor != 1 {
                text = format!("{factor}*{text}");
            }
            if offset != 0 {
                text = format!(
                    "{text} {} {}",
                    if offset < 0 { '-' } else { '+' },
                    offset.unsigned_abs()
                );
            }
            let size = self.size(place)?;
            let holds = self.compute("eq", vec![size, wanted])?;
            self.assert(holds, &format!("`{}` must equal `{text}`", place.label()))?;
        }
        Ok(())
    }

    fn source(&self, name: &str) -> Option<SymbolSource<'a>> {
        self.symbols.get(name).copied().or_else(|| {
            let (part, axis) = match name.rsplit_once(".size()[") {
                Some((part, axis)) => (part, Some(axis.strip_suffix(']')?.parse().ok()?)),
                None => (name, None),
            };
            let leaf = self.inputs.leaf_at(&keys(part.strip_prefix('L')?))?;
            let place = InputSize { leaf, axis };
            (leaf.is_tensor() == axis.is_some()).then_some(SymbolSource {
                place,
                factor: 1,
                offset: 0,
            })
        })
    }

    fn spell(&self, text: &str) -> String {
        with_names(text, |name| Some(self.source(name)?.label()))
    }

    fn value(&mut self, expression: &Expression) -> Result<Operand, Fault> {
        if let Some(Linear { symbol, factor, offset }) = expression.as_linear()
            && let Some(source) = self.symbols.get(&symbol)
        {
            return self.linear(*source, factor, offset);
        }
        match expression {
            Expression::Constant(literal) => Ok(literal.clone().into()),
            Expression::Name(name) => {
                self.size(self.source(name).ok_or("it is no input's size")?.place)
            }
            Expression::Call(function, arguments) => {
                let inputs = arguments.iter().map(|argument| self.value(argument));
                let inputs = inputs.collect::<Result<_, _>>()?;
                self.compute(function, inputs)
            }
        }
    }

    /// `factor * symbol + offset`. As in PyTorch, an axis of `2 * n` may be odd if `n` is no axis itself.
    fn linear(&mut self, source: SymbolSource, factor: i64, offset: i64) -> Result<Operand, Fault> {
        let (factor, divisor) = match factor % source.factor {
            0 => (factor / source.factor, 1),
            _ => (factor, source.factor),
        };
        let steps = [
            ("sub", source.offset, 0),
            ("floordiv", divisor, 1),
            ("mul", factor, 1),
            ("add", offset, 0),
        ];
        let mut steps = steps.into_iter().filter(|(_, number, neutral)| number != neutral);
        let size = self.size(source.place)?;
        steps.try_fold(size, |value, (function, number, _)| {
            self.compute(function, vec![value, number.into()])
        })
    }

    fn size(&mut self, InputSize { leaf, axis }: InputSize) -> Result<Operand, Fault> {
        let Some(axis) = axis else { return Ok(leaf.value.clone()) };
        let inputs = vec![leaf.value.clone(), axis.into()];
        self.once(format!("size{inputs:?}"), |reader| reader.plumbing("aten::size.int", inputs))
    }

    fn compute(&mut self, function: &str, inputs: Vec<Operand>) -> Result<Operand, Fault> {
        self.once(format!("{function}{inputs:?}"), |reader| reader.arithmetic(function, inputs))
    }

    fn once(
        &mut self,
        key: String,
        write: impl FnOnce(&mut Reader) -> Result<Operand, Fault>,
    ) -> Result<Operand, Fault> {
        let value = self.computed.get(&key).cloned().map_or_else(|| write(&mut self.reader), Ok)?;
        Ok(self.computed.entry(key).or_insert(value).clone())
    }

    fn assert(&mut self, condition: Operand, demand: &str) -> Result<(), Fault> {
        if !self.asserted.insert(format!("{condition:?}")) {
            return Ok(());
        }
        self.reader.assert(condition, demand)
    }
}

impl Reader<'_> {
    pub(super) fn assert(&mut self, condition: Operand, demand: &str) -> Result<(), Fault> {
        let condition = self.convert(condition, &Type::Bool)?;
        if condition != true.into() {
            let message = format!(
                "{demand}, as the model was exported (compressing with --any-size lifts this check)"
            );
            self.builder.append(self.block, crate::graph::Node::assertion(condition, &message)?)?;
        }
        Ok(())
    }

    /// An assertion within the graph, whose message PyTorch words in its own symbols.
    pub(super) fn assert_within(&mut self, condition: Operand, message: &str) -> Result<(), Fault> {
        let expression = message
            .strip_prefix("Runtime assertion failed for expression ")
            .and_then(|rest| rest.split(" on node '").next());
        let text =
            with_names(expression.unwrap_or(message), |name| self.symbols.get(name).cloned());
        self.assert(condition, &format!("`{text}` must hold"))
    }
}

/// The tensors among the inputs.
pub(super) fn exported_inputs(
    inputs: &Inputs,
    program: &Exported,
) -> Result<Vec<ExportedInput>, Fault> {
    let axis = |size: &Size| ExportedAxis {
        example: size.example().unwrap_or(2),
        is_fixed: matches!(size, Size::Fixed(_)),
        most: size.as_linear().and_then(|Linear { symbol, factor, offset }| {
            let most = program.range_constraints.get(&symbol)?.max_val.as_i64()?;
            most.checked_mul(factor)?.checked_add(offset)
        }),
    };
    let mut tensors = Vec::new();
    for leaf in &inputs.leaves {
        let Argument::Tensor(tensor) = leaf.given else { continue };
        let meta = program.graph_module.graph.tensor_values.get(&tensor.name);
        let meta = meta.ok_or_else(|| format!("its input `{}` has no shape", leaf.path))?;
        kind_of(meta.dtype).map_err(|cause| format!("its input `{}`: {cause}", leaf.path))?;
        let axes = meta.sizes.iter().map(axis).collect();
        tensors.push(ExportedInput { name: leaf.path.clone(), dtype: meta.dtype, axes });
    }
    Ok(tensors)
}

fn sizes_of<'a>(leaf: &Leaf, body: &'a Body) -> Vec<(Option<i64>, &'a Size)> {
    let Some(name) = leaf.given.name() else { return Vec::new() };
    match body.tensor_values.get(name) {
        Some(meta) => (0..).map(Some).zip(&meta.sizes).collect(),
        None => body.sym_int_values.get(name).map(|size| (None, size)).into_iter().collect(),
    }
}

/// The steps of a path such as `['batch'].ids[0]`.
fn keys(mut path: &str) -> Vec<Literal> {
    let mut keys = Vec::new();
    while let Some((first, rest)) = path.split_at_checked(1) {
        let (key, after) = match first {
            "[" => rest.split_once(']').unwrap_or((rest, "")),
            _ => rest.split_at(rest.find(['[', '.']).unwrap_or(rest.len())),
        };
        let text = || Literal::Str(key.trim_matches(['\'', '"']).to_owned());
        keys.push(key.parse().map_or_else(|_| text(), Literal::Int));
        path = after;
    }
    keys
}
