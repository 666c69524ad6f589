//! Quantizers for the kernels that find each token's scale as they run. They have no range to fit
//! or to learn.

use super::format::Format;
use super::options::{Options, Role, Symmetry};
use super::placement::input_names;
use crate::error::Result;
use crate::graph::{Graph, Layer, Patch};
use crate::ops::ROUND_TOKENS;
use crate::runtime::{Hooks, InsertionPoint};
use crate::weights::TokenCodes;

pub(super) struct TokenQuantizer {
    /// Linear layers that read one value.
    layers: Vec<Layer>,
    pub format: Format,
}

impl TokenQuantizer {
    /// Each layer comes with the symmetry of its kernel's codes.
    pub fn place(graph: &Graph, options: &Options, layers: Vec<(Layer, Symmetry)>) -> Vec<Self> {
        let mut quantizers: Vec<Self> = Vec::new();
        for (layer, mode) in layers {
            let asked = options.format(Role::Activations, &input_names(graph, layer.input()));
            let format = Format { mode, per_channel: false, ..asked };
            let input = graph.operand(layer.input());
            let can_share = |other: &&mut Self| {
                let first = &other.layers[0];
                other.format == format
                    && graph.operand(first.input()) == input
                    && graph.precedes(first.node, layer.node)
                    && !graph.is_pinned(input)
            };
            match quantizers.iter_mut().find(can_share) {
                Some(shared) => shared.layers.push(layer),
                None => quantizers.push(Self { layers: vec![layer], format }),
            }
        }
        quantizers
    }

    pub fn points(&self) -> Vec<InsertionPoint> {
        self.layers.iter().map(|layer| InsertionPoint::Input(layer.input())).collect()
    }

    fn codes(&self) -> TokenCodes {
        TokenCodes::new(self.format.bits, self.format.mode == Symmetry::Symmetric)
    }

    pub fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        for point in self.points() {
            hooks.add(point, |tokens| self.codes().round(tokens));
        }
    }

    pub fn strip(&self, graph: &mut Graph) -> Result<()> {
        let first = self.layers[0].input();
        let input = graph.operand(first).clone();
        let mut patch = Patch::before(graph, first.node);
        let TokenCodes { max_code, is_symmetric } = self.codes();
        let name = InsertionPoint::Input(first).name(graph);
        let rounded = patch.call_as(
            name,
            ROUND_TOKENS,
            [input.clone(), max_code.into(), is_symmetric.into()],
        )?;
        patch.describe(&rounded, graph.example(&input));
        self.layers.iter().for_each(|layer| patch.set_input(layer.input(), rounded.clone()));
        graph.apply(patch)
    }
}
