//! A program's flat inputs and outputs as the arguments and the result of a method.

use super::Reader;
use super::schema::{
    Argument as Given, Body, GraphModule, InputSpec as Source, OutputSpec, Size, kind_of,
};
use super::tensors::Stored;
use super::tree::{Shape, Tree};
use crate::data::{Fault, InputSpec};
use crate::graph::{Method, Node, Operand};
use crate::libtorch::identifier;
use crate::libtorch::{Argument, Literal, Signature, Type};
use crate::ops::Op;

const MISFIT: &str = "its signature does not fit its graph";

/// The program's user inputs that are still to be taken, and the shapes of those that were.
struct Leaves<'a> {
    rest: std::vec::IntoIter<&'a Given>,
    body: &'a Body,
    examples: Vec<InputSpec>,
    /// The first tensor, and its batch size if that is fixed.
    first: Option<(String, Option<i64>)>,
}

impl Reader<'_> {
    /// Returns the inputs that the program was exported with.
    pub(super) fn method(
        mut self,
        name: String,
        module: &GraphModule,
        stored: &Stored,
    ) -> Result<Vec<InputSpec>, Fault> {
        let call = module
            .module_call_graph
            .first()
            .and_then(|root| root.signature.as_ref())
            .ok_or(MISFIT)?;
        let [inputs, outputs] = [&call.in_spec, &call.out_spec]
            .map(|spec| Tree::parse(spec, &module.treespec_namedtuple_fields));
        let (inputs, outputs, body) = (inputs?, outputs?, &module.graph);
        let mut given = Vec::new();
        for (source, input) in module.signature.input_specs.iter().zip(&body.inputs) {
            match source {
                Source::Parameter { parameter_name: path }
                | Source::Buffer { buffer_name: path }
                | Source::TensorConstant { tensor_constant_name: path } => {
                    let weight =
                        self.stored(stored, path, matches!(source, Source::Parameter { .. }))?;
                    self.define(input, weight)?;
                }
                Source::UserInput(_) | Source::ConstantInput(_) => given.push(input),
            }
        }
        let mut leaves =
            Leaves { rest: given.into_iter(), body, examples: Vec::new(), first: None };
        let arguments = self.arguments(
            &inputs,
            call.forward_arg_names.as_deref().unwrap_or_default(),
            &mut leaves,
        )?;
        if let Some((input, Some(size))) = &leaves.first {
            tracing::warn!(
                "the batch axis of `{input}` was exported as fixed at {size}, so the result may take no other size; \
                export with `dynamic_shapes` and at least two samples"
            );
        }
        self.nodes(body)?;
        let mut results = Vec::new();
        for (role, output) in module.signature.output_specs.iter().zip(&body.outputs) {
            let value = self.operand(output, &Type::Any)?;
            let target = match role {
                OutputSpec::UserOutput(_) => {
                    results.push(value);
                    continue;
                }
                OutputSpec::BufferMutation { buffer_name: path }
                | OutputSpec::ParameterMutation { parameter_name: path } => {
                    self.stored(stored, path, false)?
                }
                OutputSpec::UserInputMutation { user_input_name } => self.named(user_input_name)?,
            };
            self.plumbing("aten::copy_", vec![target, value])?;
        }
        let result = self.nest(&outputs, &mut results.into_iter())?;
        let signature = Signature { name, arguments, result: self.type_of(&result)? };
        self.builder.output(self.block, vec![result], true)?;
        self.builder.graph.methods.push(Method { signature, body: self.block });
        Ok(leaves.examples)
    }

    fn stored(
        &mut self,
        stored: &Stored,
        path: &str,
        is_parameter: bool,
    ) -> Result<Operand, Fault> {
        let tensor =
            stored.get(path).ok_or_else(|| format!("the archive has no data for `{path}`"))?;
        Ok(self.builder.weight(tensor, path, is_parameter)?.into())
    }

    /// Keyword inputs follow the positional ones.
    fn arguments(
        &mut self,
        inputs: &Tree,
        names: &[String],
        leaves: &mut Leaves,
    ) -> Result<Vec<Argument>, Fault> {
        let [positional, Tree { shape: Shape::Dict(keys), children: by_keyword }] =
            &inputs.children[..]
        else {
            return Err(MISFIT.into());
        };
        let names = (0..positional.children.len())
            .map(|at| names.get(at).cloned().unwrap_or(format!("arg{at}")));
        let names = names.chain(keys.iter().map(|key| key.as_str().unwrap_or_default().to_owned()));
        let (mut arguments, mut values, mut ahead) = (Vec::new(), Vec::new(), leaves.rest.clone());
        for (name, tree) in names.zip(positional.children.iter().chain(by_keyword)) {
            let first =
                ahead.as_slice().first().copied().filter(|_| matches!(tree.shape, Shape::Leaf));
            let default = first.map(Given::constant).transpose()?.flatten();
            let ty = type_of_tree(tree, &mut ahead)?;
            values.push((tree, self.builder.input(self.block, ty.clone(), true)?));
            arguments.push(Argument { default, ..Argument::required(&identifier(&name), ty) });
        }
        let last_required = arguments.iter().rposition(|argument| argument.default.is_none());
        arguments
            .iter_mut()
            .take(last_required.unwrap_or(0))
            .for_each(|argument| argument.default = None);
        for (argument, (tree, value)) in arguments.iter().zip(values) {
            self.take_apart(&argument.name, tree, value, leaves)?;
        }
        Ok(arguments)
    }

    fn take_apart(
        &mut self,
        path: &str,
        tree: &Tree,
        value: Operand,
        leaves: &mut Leaves,
    ) -> Result<(), Fault> {
        if matches!(tree.shape, Shape::Leaf) {
            return self.take_leaf(path, value, leaves);
        }
        for (at, child) in tree.children.iter().enumerate() {
            let key = if let Shape::Dict(keys) = &tree.shape {
                keys[at].clone()
            } else {
                Literal::Int(at as i64)
            };
            let op = match (&tree.shape, &key) {
                (Shape::Tuple(..), _) => "prim::TupleIndex",
                (Shape::Dict(_), Literal::Int(_)) => "aten::__getitem__.Dict_int",
                (Shape::Dict(_), _) => "aten::__getitem__.Dict_str",
                _ => "aten::__getitem__.t",
            };
            let path = format!(
                "{path}.{}",
                key.as_int()
                    .map_or(key.as_str().unwrap_or_default().to_owned(), |key| key.to_string())
            );
            let ty = type_of_tree(child, &mut leaves.rest.clone())?;
            let item = self.builder.plumbing(
                self.block,
                Node::new(Op::find(op)?, vec![value.clone(), key.into()], vec![ty.clone()]),
            )?;
            // An item of a mixed container must be told its own type.
            let is_mixed =
                matches!(self.type_of(&value)?, Type::List(own) | Type::Dict(_, own) if *own != ty);
            let item = if is_mixed {
                self.builder.plumbing(
                    self.block,
                    Node::new(Op::find("prim::unchecked_cast")?, vec![item], vec![ty]),
                )?
            } else {
                item
            };
            self.take_apart(&path, child, item, leaves)?;
        }
        Ok(())
    }

    fn take_leaf(&mut self, path: &str, value: Operand, leaves: &mut Leaves) -> Result<(), Fault> {
        let leaf = leaves.rest.next().ok_or(MISFIT)?;
        if let Some(constant) = leaf.constant()? {
            return self.require_equal(path, value, constant);
        }
        if let Given::Tensor(tensor) = leaf {
            let meta = leaves.body.tensor_values.get(&tensor.name).ok_or(MISFIT)?;
            let shape = meta.sizes.iter().map(|size| size.example().unwrap_or(2)).collect();
            leaves.examples.push(InputSpec::new(
                Some(path.to_owned()),
                shape,
                kind_of(meta.dtype)?,
            ));
            let fixed = meta
                .sizes
                .first()
                .filter(|size| matches!(size, Size::Fixed(_)))
                .and_then(Size::example);
            leaves.first.get_or_insert((path.to_owned(), fixed));
        }
        self.define(leaf, value)
    }

    /// Exporting bakes in an input that is no tensor, so any other value must fail.
    fn require_equal(
        &mut self,
        path: &str,
        value: Operand,
        constant: Literal,
    ) -> Result<(), Fault> {
        let op = match &constant {
            Literal::Int(_) => "aten::ne.int",
            Literal::Float(_) => "aten::ne.float",
            Literal::Bool(_) => "aten::ne.bool",
            Literal::Str(_) => "aten::ne.str",
            _ => return Ok(()),
        };
        let differs = self.plumbing(op, vec![value, constant.clone().into()])?;
        let (then, otherwise) = (self.builder.graph.add_block(), self.builder.graph.add_block());
        let message = format!("`{path}` was exported as {constant}, and can be nothing else");
        self.builder.append(
            then,
            Node::call(
                "prim::RaiseException",
                vec![message.as_str().into(), "builtins.ValueError".into()],
            )?,
        )?;
        [then, otherwise]
            .into_iter()
            .try_for_each(|block| self.builder.output(block, vec![], false))?;
        self.builder.append(
            self.block,
            Node {
                blocks: vec![then, otherwise],
                ..Node::new(Op::find("prim::If")?, vec![differs], vec![])
            },
        )?;
        Ok(())
    }

    fn nest(
        &mut self,
        tree: &Tree,
        leaves: &mut dyn Iterator<Item = Operand>,
    ) -> Result<Operand, Fault> {
        if matches!(tree.shape, Shape::Leaf) {
            return Ok(leaves.next().ok_or(MISFIT)?);
        }
        let mut items = tree
            .children
            .iter()
            .map(|child| self.nest(child, leaves))
            .collect::<Result<Vec<_>, _>>()?;
        let ty = tree.ty(items.iter().map(|item| self.type_of(item)).collect::<Result<_, _>>()?);
        if let Shape::Dict(keys) = &tree.shape {
            items =
                keys.iter().zip(items).flat_map(|(key, item)| [key.clone().into(), item]).collect();
        }
        Ok(self.builder.pack(self.block, ty, items)?)
    }
}

fn type_of_tree(tree: &Tree, leaves: &mut std::vec::IntoIter<&Given>) -> Result<Type, Fault> {
    if matches!(tree.shape, Shape::Leaf) {
        return leaves.next().ok_or(MISFIT)?.ty();
    }
    Ok(tree.ty(tree
        .children
        .iter()
        .map(|child| type_of_tree(child, leaves))
        .collect::<Result<_, _>>()?))
}
