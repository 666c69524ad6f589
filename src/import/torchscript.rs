//! A TorchScript module's statements to nodes, with NNCF's names.

use crate::encoding::TensorIdentity;
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, Method, Node, Operand, OutPort, Weight, WeightId};
use crate::libtorch::{Literal, Module, ScriptBlock, Statement, Tag, Type, Value, Variable};
use crate::ops::{Kind, Op, python_spelling};
use std::collections::HashMap;

pub(super) fn read(module: &Module) -> Result<Graph> {
    let mut reader = Reader::default();
    reader.graph.class_name = module.class_name.clone();
    let mut signatures = module.signatures.clone();
    // Calls are numbered across methods, and `forward` must get the numbers that NNCF gives it.
    signatures.sort_by_key(|signature| signature.name != "forward");
    for signature in signatures {
        let script = module.read(&signature.name).map_err(|error| {
            Error::Model(format!("method `{}` cannot be imported: {error}", signature.name))
        })?;
        reader.operands.clear();
        let body = reader.block(script, true)?;
        reader.graph.methods.push(Method { signature, body });
    }
    reader
        .graph
        .check()
        .map_err(|fault| Error::Model(format!("it cannot be imported: {fault}")))?;
    Ok(reader.graph)
}

#[derive(Default)]
struct Reader {
    graph: Graph,
    operands: HashMap<i64, Operand>,
    weights: HashMap<TensorIdentity, WeightId>,
    calls: HashMap<String, usize>,
}

impl Reader {
    fn block(&mut self, script: ScriptBlock, is_method: bool) -> Result<BlockId> {
        let block = self.graph.add_block();
        let name =
            |reader: &mut Self, stem| if is_method { reader.number(stem) } else { String::new() };
        for parameter in script.parameters {
            let mut node = Node::new(Op::find("prim::Param")?, vec![], vec![parameter.ty.clone()]);
            node.name = name(self, "/nncf_model_input");
            self.append(block, node, &[parameter]);
        }
        for statement in script.statements {
            self.statement(block, statement)?;
        }
        let mut node = Node::new(Op::find("prim::Return")?, self.read(&script.results)?, vec![]);
        node.name = name(self, "/nncf_model_output");
        self.graph.append(block, node);
        Ok(block)
    }

    fn statement(&mut self, block: BlockId, statement: Statement) -> Result<()> {
        let Statement { kind, overload, scope, inputs, outputs, blocks, .. } = statement;
        if let ("prim::Constant", [output]) = (kind.as_str(), outputs.as_slice()) {
            let Statement { constant, attribute, is_parameter, .. } = statement;
            let operand = self.constant(block, &constant, &attribute, is_parameter)?;
            self.operands.insert(output.id, operand);
            return Ok(());
        }
        let scope = format!("{}{scope}", self.graph.class_name);
        let op = match overload.filter(|_| !Op::is_structural(&kind)) {
            Some(overload) if !overload.is_empty() => Op::find(&format!("{kind}.{overload}")),
            _ => Op::find(&kind),
        };
        let op = op.map_err(|_| {
            Error::Model(format!("{scope} uses {kind}, which cannot be imported; trace the model"))
        })?;
        let types = outputs.iter().map(|output| output.ty.clone()).collect();
        let mut node = Node::new(op, self.read(&inputs)?, types);
        let gives_tensors = outputs.iter().any(|output| output.ty.holds_tensors());
        if gives_tensors && !matches!(node.kind(), Kind::Pack | Kind::Unpack) {
            node.name = self.number(&format!("{scope}/{}", spelling(&node)));
        }
        for inner in blocks {
            node.blocks.push(self.block(inner, false)?);
        }
        self.append(block, node, &outputs);
        Ok(())
    }

    fn constant(
        &mut self,
        block: BlockId,
        value: &Value,
        path: &str,
        is_parameter: bool,
    ) -> Result<Operand> {
        if let Some(literal) = Literal::from_value(value)? {
            return Ok(literal.into());
        }
        let pack = match value.tag() {
            Tag::Tensor => return Ok(self.weight(value, path, is_parameter)?.into()),
            Tag::List => "prim::ListConstruct",
            Tag::Tuple => "prim::TupleConstruct",
            Tag::Dict => "prim::DictConstruct",
            _ => {
                return Err(Error::Model(format!(
                    "`{path}` is a {}, which cannot be imported",
                    value.ty()?
                )));
            }
        };
        let mut items = Vec::new();
        for (index, item) in value.items()?.iter().enumerate() {
            items.push(self.constant(block, item, &format!("{path}.{index}"), is_parameter)?);
        }
        let types: Vec<Type> = vec![value.ty()?];
        Ok(OutPort::first(self.graph.append(block, Node::new(Op::find(pack)?, items, types)))
            .into())
    }

    fn weight(&mut self, value: &Value, path: &str, is_parameter: bool) -> Result<WeightId> {
        let tensor = value.tensor()?.f_detach()?;
        let name = if path.is_empty() {
            format!("constant_{}", self.weights.len())
        } else {
            path.to_owned()
        };
        if tensor.is_sparse() || tensor.is_mkldnn() {
            return Err(Error::Model(format!(
                "`{name}` is not a dense tensor, so it cannot be imported"
            )));
        }
        Ok(*self.weights.entry(TensorIdentity::of(&tensor)?).or_insert_with(|| {
            self.graph.add_weight(Weight { is_parameter, ..Weight::parameter(name, tensor) })
        }))
    }

    fn read(&self, ids: &[i64]) -> Result<Vec<Operand>> {
        let operands: Option<_> = ids.iter().map(|id| self.operands.get(id).cloned()).collect();
        operands.ok_or_else(|| {
            Error::Model(
                "it sets an attribute or uses a C++ object as it runs, which cannot be imported"
                    .to_owned(),
            )
        })
    }

    fn append(&mut self, block: BlockId, node: Node, outputs: &[Variable]) {
        let id = self.graph.append(block, node);
        let ports = self.graph.output_ports(id).map(Operand::from);
        self.operands.extend(outputs.iter().map(|output| output.id).zip(ports));
    }

    fn number(&mut self, stem: &str) -> String {
        let calls = self.calls.entry(stem.to_owned()).or_default();
        *calls += 1;
        format!("{stem}_{}", *calls - 1)
    }
}

fn spelling(node: &Node) -> String {
    match super::normalize::convolution_name(node) {
        Some(name) => name,
        None => python_spelling(node.op.name()).to_owned(),
    }
}
