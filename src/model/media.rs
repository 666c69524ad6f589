//! What a model shows of the images or the sound that it takes.

use super::Model;
use crate::data::{MediaInput, PixelRange, encoder_of};
use crate::graph::{Graph, Method};
use crate::import;
use crate::libtorch::{Argument, Signature, Type};
use tch::Kind;

impl Model {
    /// `signature` is that of the method that data goes to.
    pub(super) fn media_input(&self, signature: &Signature) -> MediaInput {
        let signature = self.receiver_of_media(signature);
        let required = || {
            let arguments = signature.arguments.iter();
            arguments.filter(|argument| argument.default.is_none() && argument.ty.holds_tensors())
        };
        let is_mask = |argument: &&Argument| {
            let name = argument.name.to_lowercase();
            argument.ty == Type::Tensor && name.contains("mask") && !name.contains("dec")
        };
        let Some(input) = required().next() else { return MediaInput::default() };
        let graph = self.graph.as_ref().ok();
        let examples = graph.and_then(|graph| import::example_inputs(graph, &signature.name));
        let kind_of = |name: &str| {
            let mut examples = examples.iter().flatten();
            examples.find(|example| example.name.as_deref() == Some(name)).map(|found| found.kind)
        };
        let exported =
            graph.and_then(|graph| graph.size_checks.get(&signature.name)?.inputs.first());
        let mask = required().skip(1).find(is_mask);
        MediaInput {
            name: input.name.clone(),
            mask: mask.map(|mask| (mask.name.clone(), kind_of(&mask.name).unwrap_or(Kind::Int64))),
            axes: exported.map(|input| input.axes.clone()).unwrap_or_default(),
            is_grey: (self.method_for(signature))
                .is_some_and(|(graph, method)| import::takes_grey(graph, &method)),
        }
    }

    /// What it takes if it normalises its own images, found by trying it on one of this `shape`.
    pub(super) fn pixel_range(&self, signature: &Signature, shape: [i64; 3]) -> Option<PixelRange> {
        let (graph, method) = self.method_for(self.receiver_of_media(signature))?;
        let examples = import::example_inputs(graph, &method.signature.name).unwrap_or_default();
        if examples.first().is_some_and(|example| example.kind == Kind::Uint8) {
            return Some(PixelRange::Uint8);
        }
        import::raw_pixels(graph, &method, shape, (graph.float_kind(), self.device))
    }

    /// A decoder's images or sound go to its encoder.
    fn receiver_of_media<'a>(&'a self, signature: &'a Signature) -> &'a Signature {
        let encoder = encoder_of(&self.module.signatures, signature);
        encoder.filter(|_| signature.name.contains("decod")).unwrap_or(signature)
    }

    fn method_for(&self, signature: &Signature) -> Option<(&Graph, Method)> {
        let graph = self.graph.as_ref().ok()?;
        let body = graph.method(&signature.name).ok()?.body;
        Some((graph, Method { signature: signature.clone(), body }))
    }
}
