//! The arguments of an exported call as operands. Python is looser about types than TorchScript.

use super::Reader;
use super::schema::{Argument, kind_of};
use crate::data::Fault;
use crate::graph::{Node, Operand};
use crate::libtorch::{Literal, Type};

const STRIDED: u8 = 7;

impl Argument {
    /// Its value, if it is one constant.
    pub(super) fn constant(&self) -> Result<Option<Literal>, Fault> {
        Ok(Some(match self {
            Self::None(_) => Literal::None,
            Self::Int(value) => Literal::Int(*value),
            Self::Float(value) => Literal::Float(value.0),
            Self::Bool(value) => Literal::Bool(*value),
            Self::Str(text) => Literal::Str(text.clone()),
            Self::ScalarType(number) => Literal::of_kind(kind_of(*number)?),
            // TorchScript numbers them contiguous, preserved, channels last, and that in 3-d.
            Self::MemoryFormat(number) => {
                Literal::Int([0, 0, 2, 3].get(usize::from(*number)).copied().unwrap_or(1))
            }
            Self::Layout(STRIDED) => Literal::Int(0),
            Self::Layout(_) => {
                return Err("it uses sparse tensors, which cannot be imported".into());
            }
            Self::Device { kind } => {
                Literal::Device(if kind == "cpu" { "cpu" } else { "cuda" }.to_owned())
            }
            Self::SymInt(inner)
            | Self::SymFloat(inner)
            | Self::SymBool(inner)
            | Self::OptionalTensor(inner) => return inner.constant(),
            _ => return Ok(None),
        }))
    }

    /// The name of the one value that it stands for.
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Tensor(tensor) => Some(&tensor.name),
            Self::SymInt(inner)
            | Self::SymFloat(inner)
            | Self::SymBool(inner)
            | Self::OptionalTensor(inner) => inner.name(),
            _ => None,
        }
    }

    /// Of an input or a result.
    pub(super) fn ty(&self) -> Result<Type, Fault> {
        Ok(match (self, self.constant()?) {
            (_, Some(literal)) => literal.to_value()?.ty()?,
            (Self::SymInt(_), _) => Type::Int,
            (Self::SymFloat(_), _) => Type::Float,
            (Self::SymBool(_), _) => Type::Bool,
            _ => Type::Tensor,
        })
    }
}

fn required(ty: &Type) -> &Type {
    if let Type::Optional(inner) = ty { inner } else { ty }
}

impl Reader<'_> {
    pub(super) fn named(&self, name: &str) -> Result<Operand, Fault> {
        Ok(self
            .values
            .get(name)
            .cloned()
            .ok_or_else(|| format!("its graph reads `{name}`, which is not defined"))?)
    }

    pub(super) fn define(&mut self, argument: &Argument, value: Operand) -> Result<(), Fault> {
        let value = self.convert(value, &argument.ty()?)?;
        self.values.extend(argument.name().map(|name| (name.to_owned(), value)));
        Ok(())
    }

    pub(super) fn type_of(&self, operand: &Operand) -> Result<Type, Fault> {
        Ok(match operand {
            Operand::Value(port) => self.builder.graph.output(*port).ty.clone(),
            Operand::Weight(_) => Type::Tensor,
            Operand::Literal(literal) => literal.to_value()?.ty()?,
        })
    }

    pub(super) fn plumbing(&mut self, op: &str, inputs: Vec<Operand>) -> Result<Operand, Fault> {
        Ok(self.builder.plumbing(self.block, Node::call(op, inputs)?)?)
    }

    /// The items of a list, or else the argument alone.
    pub(super) fn items(&self, argument: &Argument) -> Result<Vec<Operand>, Fault> {
        if let Some(literal) = argument.constant()? {
            return Ok(vec![literal.into()]);
        }
        Ok(match argument {
            Argument::Tensors(all) => {
                all.iter().map(|tensor| self.named(&tensor.name)).collect::<Result<_, _>>()?
            }
            Argument::OptionalTensors(all) | Argument::SymList(all) => {
                all.iter().map(|item| self.items(item)).collect::<Result<Vec<_>, _>>()?.concat()
            }
            Argument::Ints(all) => all.iter().map(|item| (*item).into()).collect(),
            Argument::Floats(all) => all.iter().map(|item| item.0.into()).collect(),
            Argument::Bools(all) => all.iter().map(|item| (*item).into()).collect(),
            Argument::Strs(all) => all.iter().map(|item| item.as_str().into()).collect(),
            _ => vec![self.named(argument.name().ok_or("a graph stands where a value should")?)?],
        })
    }

    pub(super) fn operand(&mut self, argument: &Argument, wanted: &Type) -> Result<Operand, Fault> {
        let items = self.items(argument)?;
        match (required(wanted), &items[..]) {
            (Type::List(item), _) if !matches!(argument, Argument::None(_)) => {
                let items = items
                    .into_iter()
                    .map(|element| self.convert(element, item))
                    .collect::<Result<Vec<_>, _>>()?;
                let numbers: Option<Vec<i64>> =
                    items.iter().map(|element| element.literal()?.as_int()).collect();
                match numbers.filter(|_| **item == Type::Int) {
                    Some(numbers) => Ok(numbers.into()),
                    None => Ok(self.builder.pack(self.block, required(wanted).clone(), items)?),
                }
            }
            (_, [only]) => self.convert(only.clone(), wanted),
            _ => Err(format!("a list stands where a {wanted} should").into()),
        }
    }

    pub(super) fn convert(&mut self, value: Operand, wanted: &Type) -> Result<Operand, Fault> {
        let op = match (self.type_of(&value)?, required(wanted)) {
            (Type::Int, Type::Float) => "aten::Float.int",
            (Type::Number, Type::Float) => "aten::Float.Scalar",
            (Type::Bool, Type::Int | Type::Number) => "aten::Int.bool",
            (Type::Float, Type::Int) => "aten::Int.float",
            (Type::Number, Type::Int) => "aten::Int.Scalar",
            (Type::Number, Type::Bool) => {
                return self
                    .convert(value, &Type::Int)
                    .and_then(|whole| self.convert(whole, wanted));
            }
            (Type::Int, Type::Bool) => "aten::Bool.int",
            (Type::Tensor, Type::Bool) => "aten::Bool.Tensor",
            (Type::Bool, Type::Tensor) => "prim::NumToTensor.bool",
            (Type::Int | Type::Float | Type::Number, Type::Tensor) => "prim::NumToTensor.Scalar",
            _ => return Ok(value),
        };
        self.plumbing(op, vec![value])
    }
}
