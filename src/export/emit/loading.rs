//! `__getstate__` and `__setstate__`, with all that is computed on loading.

use super::{Emitter, SELF};
use crate::error::{Error, Result};
use crate::graph::{BlockId, NodeId, Operand, OutPort};
use crate::libtorch::{Argument, ScriptBlock, Signature, Statement, Type, Value, Variable};
use crate::ops::{Kind, Op};
use crate::weights::{Fragment, Term};

impl Emitter<'_> {
    /// The attribute that holds a load-time value.
    pub(super) fn keep(&mut self, variable: i64) -> String {
        let name = format!("w{}", self.computed.len());
        self.computed.entry(variable).or_insert(name).clone()
    }

    pub(super) fn load(&mut self, id: NodeId) -> Result<()> {
        let node = self.graph.node(id);
        let inputs = self.load_inputs(id)?;
        let ty = node.outputs[0].ty.clone();
        let variable = if node.blocks.is_empty() {
            self.load_call(&node.op, inputs, ty)
        } else {
            let blocks = node.blocks.iter().map(|block| self.load_block(*block));
            let blocks = blocks.collect::<Result<_>>()?;
            let branch = Statement { blocks, ..Statement::new(node.op.name(), inputs, vec![]) };
            self.while_loading(|emitter, loading| emitter.push(loading, branch, ty))
        };
        self.variables.insert(OutPort::first(id), variable);
        Ok(())
    }

    fn load_inputs(&mut self, id: NodeId) -> Result<Vec<i64>> {
        let node = self.graph.node(id);
        let inputs = node.inputs.iter().map(|input| match input {
            Operand::Value(port) => self.variable(*port),
            Operand::Literal(literal) => self.load_fragment(&literal.clone().into()),
            Operand::Weight(id) => {
                let form = self.store.form_of(&self.graph.weight(*id).encoding.to_fragment()?)?;
                self.load_fragment(&form)
            }
        });
        inputs.collect()
    }

    /// One side of a branch.
    fn load_block(&mut self, block: BlockId) -> Result<ScriptBlock> {
        let outer = std::mem::take(&mut self.loading);
        let known_outside = self.loaded.len();
        let graph = self.graph;
        for id in graph.nodes_in(block) {
            if graph.kind(id) == Kind::Output {
                self.loading.results = self.load_inputs(id)?;
            } else {
                self.load(id)?;
            }
        }
        self.loaded.truncate(known_outside);
        Ok(std::mem::replace(&mut self.loading, outer))
    }

    pub(super) fn load_fragment(&mut self, fragment: &Fragment) -> Result<i64> {
        Ok(match &fragment.0 {
            Term::Tensor(tensor) => {
                let name = self.store.name_of(tensor)?;
                self.restored(&name).id
            }
            Term::Literal(literal) => {
                let value = literal.to_value()?;
                self.load_once(format!("{literal:?}"), |emitter, loading| {
                    emitter.constant(loading, value)
                })
            }
            Term::Call(op, inputs) => {
                let inputs =
                    inputs.iter().map(|input| self.load_fragment(input)).collect::<Result<_>>()?;
                self.load_call(op, inputs, fragment.ty()?)
            }
            Term::Bound { .. } => {
                return Err(Error::internal("a stored fragment reads from a graph"));
            }
        })
    }

    /// The stored tensor of this name, as `__setstate__` takes it out of the state.
    pub(super) fn restored(&mut self, name: &str) -> Variable {
        let id = self.restored.get(name).copied().unwrap_or_else(|| self.fresh(Type::Tensor).id);
        self.restored.insert(name.to_owned(), id);
        Variable { id, ty: Type::Tensor }
    }

    fn load_call(&mut self, op: &Op, inputs: Vec<i64>, ty: Type) -> i64 {
        self.load_once(format!("{}{inputs:?}", op.full_name()), |emitter, loading| {
            emitter.push(loading, Statement::new(op.name(), inputs, vec![]), ty)
        })
    }

    fn load_once(
        &mut self,
        key: String,
        write: impl FnOnce(&mut Self, &mut ScriptBlock) -> i64,
    ) -> i64 {
        let variable = self.loaded.get(&key).copied().unwrap_or_else(|| self.while_loading(write));
        *self.loaded.entry(key).or_insert(variable)
    }

    pub(super) fn while_loading(
        &mut self,
        write: impl FnOnce(&mut Self, &mut ScriptBlock) -> i64,
    ) -> i64 {
        let mut loading = std::mem::take(&mut self.loading);
        let variable = write(self, &mut loading);
        self.loading = loading;
        variable
    }

    pub(super) fn get_state(&mut self, stored: &[&str]) -> (Signature, ScriptBlock) {
        let mut script = ScriptBlock::default();
        let state = Type::list(Type::Tensor);
        let items = stored.iter().map(|name| self.get(&mut script, name)).collect();
        let list = Statement::new("prim::ListConstruct", items, vec![]);
        script.results = vec![self.push(&mut script, list, state.clone())];
        (Signature { name: "__getstate__".to_owned(), arguments: vec![], result: state }, script)
    }

    pub(super) fn set_state(&mut self, stored: &[&str]) -> (Signature, ScriptBlock) {
        let mut script = ScriptBlock::default();
        let state = self.fresh(Type::list(Type::Tensor));
        let items: Vec<Variable> = stored.iter().map(|name| self.restored(name)).collect();
        let variables: Vec<i64> = items.iter().map(|item| item.id).collect();
        if !items.is_empty() {
            script.statements.push(Statement::new("prim::ListUnpack", vec![state.id], items));
        }
        for (name, mut variable) in stored.iter().zip(variables) {
            // What only saving needs again is not worth a GPU's memory.
            if self.follows_device && !self.read_directly.contains(*name) {
                let on_cpu = Statement::new("aten::cpu", vec![variable], vec![]);
                variable = self.push(&mut script, on_cpu, Type::Tensor);
            }
            set(&mut script, name, variable);
        }
        script.statements.append(&mut self.loading.statements);
        self.computed.iter().for_each(|(variable, name)| set(&mut script, name, *variable));
        self.vector_lists.iter().for_each(|(name, variable)| set(&mut script, name, *variable));
        for (name, value) in self.flags() {
            let variable = self.constant(&mut script, value.into());
            set(&mut script, name, variable);
        }
        script.results = vec![self.constant(&mut script, Value::none())];
        let arguments = vec![Argument::required("state", state.ty.clone())];
        script.parameters = vec![state];
        (Signature { name: "__setstate__".to_owned(), arguments, result: Type::None }, script)
    }
}

fn set(script: &mut ScriptBlock, name: &str, variable: i64) {
    let statement = Statement::new("prim::SetAttr", vec![SELF, variable], vec![]);
    script.statements.push(Statement { attribute: name.to_owned(), ..statement });
}
