//! The tensors that an export stores.

use crate::encoding::{TensorIdentity, fresh_copy};
use crate::error::Result;
use indexmap::IndexMap;
use tch::{Device, Tensor};

/// The embedded graph and the emitted code share one store, so no tensor is written twice.
#[derive(Default)]
pub(super) struct Store(IndexMap<TensorIdentity, Tensor>);

impl Store {
    /// The attribute that will hold `tensor`.
    pub fn name_of(&mut self, tensor: &Tensor) -> Result<String> {
        let (index, _) = self.0.insert_full(TensorIdentity::of(tensor)?, tensor.shallow_clone());
        Ok(attribute_name(index))
    }

    /// A view would drag its whole storage into the file, so each tensor is copied.
    pub fn into_tensors(self) -> Result<Vec<(String, Tensor)>> {
        let copy = |(index, tensor): (usize, Tensor)| {
            Ok((attribute_name(index), fresh_copy(&tensor.f_detach()?, Device::Cpu)?))
        };
        self.0.into_values().enumerate().map(copy).collect()
    }
}

fn attribute_name(index: usize) -> String {
    format!("t{index}")
}
