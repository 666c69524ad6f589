//! An exported graph's calls as nodes.

use super::schema::{Argument, Body, Call, kind_of};
use super::{Reader, scopes};
use crate::data::Fault;
use crate::graph::{Node, NodeId, Operand, OutPort};
use crate::import::file::missing_operator;
use crate::libtorch::{Literal, Type};
use crate::ops::Op;

/// TorchScript's name for an operator of `torch.export`, or nothing for a mere assertion.
fn operator_name(target: &str) -> Option<String> {
    let name = target.trim_end_matches(".default").replacen('.', "::", 1);
    let renamed = match name.strip_prefix("aten::").unwrap_or_default() {
        own if own.starts_with("_assert_") || own.starts_with("sym_constrain_range") => {
            return None;
        }
        "sym_size.int" => "size.int",
        "sym_stride.int" => "stride.int",
        "sym_numel" => "numel",
        "sym_storage_offset" => "storage_offset",
        "sym_is_contiguous" => "is_contiguous.memory_format",
        "lift_fresh_copy" | "lift_fresh" => "clone",
        "detach_" => "detach",
        "_unsafe_view" => "reshape",
        "_local_scalar_dense" => "item",
        _ => return Some(name),
    };
    Some(format!("aten::{renamed}"))
}

impl Reader<'_> {
    pub(super) fn nodes(&mut self, body: &Body) -> Result<(), Fault> {
        for call in &body.nodes {
            let scope = scopes::scope(&call.metadata.nn_module_stack).unwrap_or(self.scope.clone());
            let results = match call.target.strip_prefix("torch.ops.") {
                Some(target) if target.starts_with("higher_order.") => self.control(call, scope)?,
                Some(target) => operator_name(target)
                    .map_or(Ok(Vec::new()), |name| self.operator(&name, call, body, &scope))?,
                None => vec![self.arithmetic(call)?],
            };
            for (output, result) in call.outputs.iter().zip(results) {
                self.define_all(output, result)?;
            }
        }
        Ok(())
    }

    pub(super) fn results(&self, id: NodeId) -> Vec<Operand> {
        self.builder.graph.output_ports(id).map(Operand::from).collect()
    }

    /// An export names each item of a list.
    fn define_all(&mut self, output: &Argument, result: Operand) -> Result<(), Fault> {
        let Argument::Tensors(tensors) = output else { return self.define(output, result) };
        let unpack = Node::new(
            Op::find("prim::ListUnpack")?,
            vec![result],
            vec![Type::Tensor; tensors.len()],
        );
        let node = self.builder.append(self.block, unpack)?;
        self.values.extend(
            tensors
                .iter()
                .enumerate()
                .map(|(index, tensor)| (tensor.name.clone(), OutPort { node, index }.into())),
        );
        Ok(())
    }

    fn operator(
        &mut self,
        name: &str,
        call: &Call,
        body: &Body,
        scope: &str,
    ) -> Result<Vec<Operand>, Fault> {
        let given = |name: &str| {
            call.inputs.iter().find(|input| input.name == name).map(|input| &input.arg)
        };
        let mut op = Op::find(name)
            .ok()
            .filter(|op| op.schema().is_some())
            .ok_or_else(|| missing_operator(name.split('.').next().unwrap_or(name)))?;
        // Python passes a number for a tensor, where TorchScript has an overload.
        let is_number = |argument: &Argument| {
            matches!(
                argument,
                Argument::Int(_) | Argument::Float(_) | Argument::SymInt(_) | Argument::SymFloat(_)
            )
        };
        if given("other").is_some_and(is_number)
            && op.arguments().iter().any(|own| own.name == "other" && own.ty == Type::Tensor)
        {
            op = Op::find(&name.replace(".Tensor", ".Scalar")).unwrap_or(op);
        }
        if let Some(stray) = call.inputs.iter().find(|input| op.position(&input.name).is_none()) {
            return Err(format!("{name} has no argument `{}` in this libtorch", stray.name).into());
        }
        let mut inputs = Vec::new();
        for argument in op.arguments() {
            // A number that stands for `True` would give integers.
            let made =
                call.outputs.first().and_then(|output| body.tensor_values.get(output.name()?));
            let fills_flags = argument.name == "dtype"
                && matches!(given("fill_value").or(given("s")), Some(Argument::Bool(_)));
            inputs.push(match (given(&argument.name), made.filter(|_| fills_flags)) {
                (_, Some(made)) => Literal::of_kind(kind_of(made.dtype)?).into(),
                (Some(given), _) => self.operand(given, &argument.ty)?,
                _ => argument
                    .default
                    .clone()
                    .ok_or_else(|| format!("a call of {name} lacks `{}`", argument.name))?
                    .into(),
            });
        }
        let mut node = Node::call(op.full_name(), inputs)?;
        self.builder.name(scope, &mut node);
        let id = self.builder.append(self.block, node)?;
        Ok(self.results(id))
    }

    /// Python's operators on sizes.
    fn arithmetic(&mut self, call: &Call) -> Result<Operand, Fault> {
        let mut inputs = call
            .inputs
            .iter()
            .map(|input| self.operand(&input.arg, &Type::Any))
            .collect::<Result<Vec<_>, _>>()?;
        let function = call
            .target
            .rsplit('.')
            .next()
            .unwrap_or_default()
            .trim_start_matches("_sym_")
            .trim_start_matches("sym_");
        let name = match (function, &inputs[..]) {
            ("pos", [value]) => return Ok(value.clone()),
            ("int" | "trunc", [value]) => return self.convert(value.clone(), &Type::Int),
            ("float", [value]) => return self.convert(value.clone(), &Type::Float),
            ("not", [_]) => return self.plumbing("aten::__not__", inputs),
            ("ite", [condition, then, otherwise]) => {
                let pair = self.builder.pack(
                    self.block,
                    Type::list(self.type_of(then)?),
                    vec![otherwise.clone(), then.clone()],
                )?;
                let inputs = vec![pair, self.convert(condition.clone(), &Type::Int)?];
                let pick =
                    Node::new(Op::find("aten::__getitem__.t")?, inputs, vec![self.type_of(then)?]);
                return Ok(self.builder.plumbing(self.block, pick)?);
            }
            ("truediv", _) => "aten::div".to_owned(),
            ("mod", _) => "aten::remainder".to_owned(),
            ("max" | "min" | "abs", _) => format!("prim::{function}"),
            ("and_" | "or_" | "lshift" | "rshift", _) => {
                format!("aten::__{}__", function.trim_end_matches('_'))
            }
            _ => format!("aten::{function}"),
        };
        let types =
            inputs.iter().map(|input| self.type_of(input)).collect::<Result<Vec<_>, _>>()?;
        let ty = [Type::Float, Type::Int]
            .into_iter()
            .find(|ty| types.contains(ty))
            .unwrap_or(Type::Bool);
        inputs =
            inputs.into_iter().map(|input| self.convert(input, &ty)).collect::<Result<_, _>>()?;
        let op = Op::find(&format!("{name}.{ty}"))
            .ok()
            .filter(|op| op.arguments().len() == inputs.len());
        self.plumbing(
            op.ok_or_else(|| {
                format!("it computes a size with `{}`, which cannot be imported", call.target)
            })?
            .full_name(),
            inputs,
        )
    }
}
