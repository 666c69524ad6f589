//! The tensors that an export stores.

use crate::encoding::Origin;
use crate::encoding::{Encoding, cost};
use crate::encoding::{Fragment, ListedFragment, Packer, TensorIdentity, fresh_copy};
use crate::error::Result;
use crate::graph::Graph;
use indexmap::IndexMap;
use std::collections::HashMap;
use tch::{Device, Tensor};

/// The embedded graph and the emitted code share one store, so no tensor is written twice.
#[derive(Default)]
pub(super) struct Store {
    tensors: IndexMap<TensorIdentity, Tensor>,
    /// The tensors that are computed from stored ones on loading.
    packed: HashMap<TensorIdentity, Fragment>,
}

impl Store {
    /// Chooses the form of each of the graph's weights. It must outlive the store, which knows
    /// tensors by their addresses.
    pub fn new(graph: &Graph) -> Result<Self> {
        let (mut store, packer) = (Self::default(), Packer::new()?);
        for weight in graph.weight_ids().map(|id| graph.weight(id)) {
            let (values, _) = weight.encoding.factors();
            let fragment = match weight.encoding.origin() {
                Some(Origin::Custom { fragment, .. }) => fragment.clone(),
                Some(Origin::Groups(own)) => {
                    for part in [&own.codes, &own.zero_points] {
                        store.packed.insert(TensorIdentity::of(part)?, packer.pack(part)?);
                    }
                    own.expansion(&values.size(), &|part| store.form_of(part))?
                }
                None if weight.is_parameter && !weight.pinned && values.dim() > 1 => {
                    packer.pack(values)?
                }
                None => continue,
            };
            store.packed.insert(TensorIdentity::of(values)?, fragment);
        }
        Ok(store)
    }

    /// How the export gives `tensor` back.
    pub fn form_of(&self, tensor: &Tensor) -> Result<Fragment> {
        Ok(self.packed.get(&TensorIdentity::of(tensor)?).cloned().unwrap_or_else(|| tensor.into()))
    }

    pub fn bytes_of(&self, encoding: &Encoding) -> Result<u64> {
        let (values, scale) = encoding.factors();
        [values]
            .into_iter()
            .chain(scale)
            .map(|tensor| Ok(cost(&self.form_of(tensor)?) as u64))
            .sum()
    }

    pub fn list(&mut self, tensor: &Tensor) -> Result<ListedFragment> {
        ListedFragment::new(&self.form_of(tensor)?, &mut |part| self.name_of(part))
    }

    /// The attribute that will hold `tensor`.
    pub fn name_of(&mut self, tensor: &Tensor) -> Result<String> {
        let (index, _) =
            self.tensors.insert_full(TensorIdentity::of(tensor)?, tensor.shallow_clone());
        Ok(attribute_name(index))
    }

    /// A view would drag its whole storage into the file, so each tensor is copied.
    pub fn into_tensors(self) -> Result<Vec<(String, Tensor)>> {
        let copy = |(index, tensor): (usize, Tensor)| {
            Ok((attribute_name(index), fresh_copy(&tensor.f_detach()?, Device::Cpu)?))
        };
        self.tensors.into_values().enumerate().map(copy).collect()
    }
}

fn attribute_name(index: usize) -> String {
    format!("t{index}")
}
