//! Packs the real tokens together where values enter a region, and spreads them out where they leave.
//!
//! The nodes inside stay as they are, and see one sample of all real tokens. A call with little or no
//! padding takes the other side of each branch, and copies nothing.

use super::mask::{Kept, Mask};
use crate::algorithms::input_scaling::sources;
use crate::error::Result;
use crate::graph::{Graph, InPort, Node, Operand, OutPort, Patch, Purpose};
use crate::libtorch::Type;
use crate::ops::{Kind, Precision};
use crate::optimize::tokens::{Need, Region};
use indexmap::IndexMap;

/// oneDNN compiles its kernels for each new number of rows, so there are only multiples of this.
const ROW_MULTIPLE: i64 = 8;
/// With more than this share of real tokens, the copies would cost more than they save.
const MOST_REAL_SHARE: f64 = 0.85;

pub(super) fn pack(graph: &mut Graph, region: &Region, mask: Mask, kept: Kept) -> Result<()> {
    let entries = region.entries(graph);
    let Some(first) = entries.keys().next() else { return Ok(()) };
    let mut patch = Patch::before(graph, region.nodes[0]);
    let sizes = region.keep_sizes(graph, &mut patch, *first)?;
    let packing = Packing::new(&mut patch, mask, kept, sizes)?;

    let mut exits: IndexMap<OutPort, Vec<InPort>> = IndexMap::new();
    for exit in
        region.exits(graph).into_iter().filter(|exit| Need::of(graph, *exit) == Need::Values)
    {
        if let Some(value) = graph.operand(exit).value() {
            exits.entry(value).or_default().push(exit);
        }
    }
    for (value, readers) in exits {
        patch.move_after(graph, value.node);
        let spread = packing.spread(&mut patch, value.into())?;
        patch.describe(&spread, graph.example(&value.into()));
        readers.into_iter().for_each(|reader| patch.set_input(reader, spread.clone()));
    }
    let mut spare_quantizers = Vec::new();
    for (value, readers) in entries {
        patch.move_before(readers[0].node);
        let mut packed = packing.gather(&mut patch, value.into())?;
        patch.describe(&packed, graph.example(&value.into()));
        // A kernel must still find its quantizer, past operators that only move values.
        if let Some((quantizer, is_spare)) = quantizer_before(graph, &readers) {
            let mut copy = graph.node(quantizer.node).clone();
            copy.inputs[0] = packed;
            packed = OutPort::first(patch.add(copy)).into();
            patch.describe(&packed, graph.example(&value.into()));
            spare_quantizers.extend(is_spare.then_some(quantizer));
        }
        readers.into_iter().for_each(|reader| patch.set_input(reader, packed.clone()));
    }
    graph.apply(patch)?;
    for quantizer in spare_quantizers {
        let mut patch = Patch::before(graph, quantizer.node);
        patch.replace(quantizer, graph.node(quantizer.node).inputs[0].clone());
        graph.apply(patch)?;
    }
    Ok(())
}

/// The quantizer whose values these readers of one value get, and whether nothing else does.
fn quantizer_before(graph: &Graph, readers: &[InPort]) -> Option<(OutPort, bool)> {
    let mut reader_count = readers.len();
    let mut is_spare = true;
    for source in sources(graph, readers[0]) {
        let node = graph.node(source.node);
        is_spare &= graph.value_readers(source).len() == reader_count && node.outputs.len() == 1;
        reader_count = 1;
        match node.kind() {
            Kind::FakeQuantize if node.argument("axis").is_none() && !node.rounds_tokens() => {
                return Some((source, is_spare));
            }
            kind if kind.precision() == Precision::Agnostic || kind == Kind::Unpack => {}
            _ => return None,
        }
    }
    None
}

struct Packing {
    is_worth_it: Operand,
    /// For each packed row, its place among all tokens.
    rows: Operand,
    /// For each token, its packed row. Padding gets one of its own sample's, so that no NaN in a
    /// sample can reach another.
    places: Operand,
    /// The numbers of samples and of tokens in each.
    sizes: [Operand; 2],
}

impl Packing {
    fn new(patch: &mut Patch, mask: Mask, kept: Kept, sizes: [Operand; 2]) -> Result<Self> {
        let marked = patch.call("aten::count_nonzero", [mask.value.into()])?;
        let is_worth_it = is_worth_it(patch, mask, marked.clone(), &sizes)?;
        // Nothing reads what the other side gives. Were it the mask, that would look like indices to
        // whoever follows the inputs through the file's code.
        let mut if_worth_it = |compute: &dyn Fn(&mut Patch) -> Result<Operand>| {
            patch.branch(is_worth_it.clone(), compute, |_| Ok(marked.clone()))
        };
        let kept = if_worth_it(&|patch| {
            let real = mask.real_tokens(patch)?;
            kept.add(patch, real)
        })?;
        let rows = if_worth_it(&|patch| rows(patch, kept.clone()))?;
        let places = if_worth_it(&|patch| places(patch, kept.clone()))?;
        Ok(Self { is_worth_it, rows, places, sizes })
    }

    fn gather(&self, patch: &mut Patch, tokens: Operand) -> Result<Operand> {
        self.change(patch, tokens, |patch, all| {
            let picked = patch.call("aten::index_select", [all, 0.into(), self.rows.clone()])?;
            patch.call("aten::unsqueeze", [picked, 0.into()])
        })
    }

    fn spread(&self, patch: &mut Patch, packed: Operand) -> Result<Operand> {
        self.change(patch, packed, |patch, rows| {
            let all = patch.call("aten::index_select", [rows, 0.into(), self.places.clone()])?;
            let sizes = patch.list(Type::Int, self.sizes.to_vec())?;
            patch.call("aten::unflatten.int", [all, 0.into(), sizes])
        })
    }

    /// `change` gets the tensor's rows as a matrix.
    fn change(
        &self,
        patch: &mut Patch,
        tensor: Operand,
        change: impl FnOnce(&mut Patch, Operand) -> Result<Operand>,
    ) -> Result<Operand> {
        let then = |patch: &mut Patch| {
            let rows =
                patch.call("aten::flatten.using_ints", [tensor.clone(), 0.into(), 1.into()])?;
            change(patch, rows)
        };
        let result = patch.branch(self.is_worth_it.clone(), then, |_| Ok(tensor.clone()))?;
        patch.set_purpose(&result, Purpose::Packing);
        Ok(result)
    }
}

/// A mask that broadcasts, or that covers earlier tokens too, has other sizes than the tokens.
fn is_worth_it(
    patch: &mut Patch,
    mask: Mask,
    marked: Operand,
    sizes: &[Operand; 2],
) -> Result<Operand> {
    let value = Operand::from(mask.value);
    let all = patch.call("aten::numel", [value.clone()])?;
    let mut real = patch.call("aten::Int.Tensor", [marked])?;
    if mask.marks_padding {
        real = patch.call("aten::sub.int", [all.clone(), real])?;
    }
    let rows = patch.call("aten::add.int", [real, ROW_MULTIPLE.into()])?;
    let most = patch.call("aten::mul.int_float", [all, MOST_REAL_SHARE.into()])?;
    let saves = patch.call("aten::le.int_float", [rows, most])?;
    let own = Node {
        outputs: vec![Type::list(Type::Int).into()],
        ..Node::call("aten::size", vec![value])?
    };
    let own = OutPort::first(patch.add(own)).into();
    let sizes = patch.list(Type::Int, sizes.to_vec())?;
    let fits = patch.call("aten::eq.int_list", [own, sizes])?;
    patch.call("aten::__and__.bool", [saves, fits])
}

fn rows(patch: &mut Patch, kept: Operand) -> Result<Operand> {
    let flags = patch.call("aten::flatten.using_ints", [kept])?;
    let column = patch.call("aten::nonzero", [flags])?;
    let rows = patch.call("aten::flatten.using_ints", [column])?;
    let count = patch.call("aten::numel", [rows.clone()])?;
    let negative = patch.call("aten::neg.int", [count])?;
    let missing = patch.call("aten::remainder.int", [negative, ROW_MULTIPLE.into()])?;
    let ends = patch.list(Type::Int, vec![0.into(), missing])?;
    patch.call("aten::constant_pad_nd", [rows, ends])
}

fn places(patch: &mut Patch, kept: Operand) -> Result<Operand> {
    let counts =
        patch.call("aten::sum.dim_IntList", [kept.clone(), vec![1].into(), true.into()])?;
    let ends = patch.call("aten::cumsum", [counts.clone(), 0.into()])?;
    let starts = patch.call("aten::sub.Tensor", [ends, counts])?;
    let so_far = patch.call("aten::cumsum", [kept, 1.into()])?;
    let latest = patch.call("aten::sub.Scalar", [so_far, 1.into()])?;
    let within = patch.call("aten::clamp_min", [latest, 0.into()])?;
    let places = patch.call("aten::add.Tensor", [within, starts])?;
    patch.call("aten::flatten.using_ints", [places])
}
