//! Finds which argument of a model takes images or sound, and in what form.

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
        let Some(input) = required(signature).find(|argument| !is_mask(argument)) else {
            return MediaInput::default();
        };
        let graph = self.graph.as_ref().ok();
        let checks = graph.and_then(|graph| graph.size_checks.get(&signature.name));
        let mut exported = checks.into_iter().flat_map(|checks| &checks.inputs);
        let exported = exported.find(|exported| is_part_of(&exported.name, input));
        let mask = required(signature).find(|argument| is_mask(argument));
        MediaInput {
            name: input.name.clone(),
            mask: mask.map(|mask| {
                (mask.name.clone(), self.exported_kind(signature, mask).unwrap_or(Kind::Int64))
            }),
            axes: exported.map(|input| input.axes.clone()).unwrap_or_default(),
            is_grey: (self.method_for(signature))
                .is_some_and(|(graph, method)| import::takes_grey(graph, &method)),
        }
    }

    /// What it takes if it normalises its own images, found by trying it on one of this `shape`.
    pub(super) fn pixel_range(&self, signature: &Signature, shape: [i64; 3]) -> Option<PixelRange> {
        let (graph, method) = self.method_for(self.receiver_of_media(signature))?;
        let input = required(&method.signature).find(|argument| !is_mask(argument))?;
        if self.exported_kind(&method.signature, input) == Some(Kind::Uint8) {
            return Some(PixelRange::Uint8);
        }
        import::raw_pixels(graph, &method, shape, (graph.float_kind(), self.device))
    }

    fn exported_kind(&self, signature: &Signature, argument: &Argument) -> Option<Kind> {
        let examples = import::example_inputs(self.graph.as_ref().ok()?, &signature.name)?;
        let is_own = |name: &String| is_part_of(name, argument);
        examples.iter().find(|example| example.name.iter().any(is_own)).map(|example| example.kind)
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

fn required(signature: &Signature) -> impl Iterator<Item = &Argument> {
    let arguments = signature.arguments.iter();
    arguments.filter(|argument| argument.default.is_none() && argument.ty.holds_tensors())
}

/// A decoder's mask is for its tokens.
fn is_mask(argument: &Argument) -> bool {
    let name = argument.name.to_lowercase();
    argument.ty == Type::Tensor
        && name.contains("mask")
        && !name.contains("dec")
        && !name.contains("masked")
}

/// The tensors within a list have dotted names.
fn is_part_of(tensor: &str, argument: &Argument) -> bool {
    tensor.split('.').next() == Some(&argument.name)
}
