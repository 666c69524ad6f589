//! A layer as a matrix product: one row of inputs, a patch, for each position of its output.

use crate::error::Result;
use crate::graph::Layer;
use tch::Tensor;

/// A view of an input in which the leading axes are positions and the rest are one patch.
pub(super) struct Patches {
    view: Tensor,
    positions: Vec<i64>,
}

impl Patches {
    pub fn of(layer: &Layer, input: &Tensor) -> Result<Self> {
        let Some(convolution) = &layer.convolution else {
            let view = input.f_reshape([-1, layer.shape[1]])?;
            return Ok(Self { positions: vec![view.size()[0]], view });
        };
        let padding: Vec<i64> = convolution.padding.iter().rev().flat_map(|p| [*p, *p]).collect();
        let mut view = with_batch_axis(layer, input)?;
        if padding.iter().any(|p| *p != 0) {
            view = view.f_constant_pad_nd(padding)?;
        }
        view = view.f_movedim(1, -1)?;
        for (axis, kernel) in layer.shape[2..].iter().enumerate() {
            let (dilation, stride) = (convolution.dilation[axis], convolution.stride[axis]);
            let windows = view.f_unfold(axis as i64 + 1, (kernel - 1) * dilation + 1, stride)?;
            view = windows.f_slice(-1, None, None, dilation)?;
        }
        Ok(Self { positions: view.size()[..layer.shape.len() - 1].to_vec(), view })
    }

    /// The layer's output, with one value per filter at each position.
    pub fn of_output(layer: &Layer, output: &Tensor) -> Result<Self> {
        let view = match layer.convolution {
            Some(_) => with_batch_axis(layer, output)?.f_movedim(1, -1)?,
            None => output.f_reshape([-1, layer.filters()])?,
        };
        Ok(Self { positions: view.size()[..view.dim() - 1].to_vec(), view })
    }

    pub fn count(&self) -> i64 {
        self.positions.iter().product()
    }

    /// The patches at the given flat positions, as rows.
    pub fn rows(&self, flat: &[i64]) -> Result<Tensor> {
        let (mut indices, mut stride) = (Vec::new(), self.count());
        for size in &self.positions {
            stride /= size;
            let along: Vec<i64> = flat.iter().map(|position| position / stride % size).collect();
            indices.push(Some(Tensor::f_from_slice(&along)?.f_to_device(self.view.device())?));
        }
        Ok(self.view.f_index(&indices)?.f_flatten(1, -1)?)
    }

    pub fn sum(&self) -> Result<Tensor> {
        let axes: Vec<i64> = (0..self.positions.len() as i64).collect();
        Ok(self.view.f_sum_dim_intlist(axes.as_slice(), false, None)?.f_flatten(0, -1)?)
    }

    /// The sum and the number of an input's patches, without visiting every sample's.
    pub fn sum_of(layer: &Layer, input: &Tensor) -> Result<(Tensor, i64)> {
        let batch = match layer.convolution {
            Some(_) => with_batch_axis(layer, input)?,
            None => input.f_reshape([-1, layer.shape[1]])?,
        };
        let patches = Self::of(layer, &batch.f_sum_dim_intlist(0, true, None)?)?;
        Ok((patches.sum()?, patches.count() * batch.size()[0]))
    }
}

fn with_batch_axis(layer: &Layer, tensor: &Tensor) -> Result<Tensor> {
    Ok(if tensor.dim() < layer.shape.len() {
        tensor.f_unsqueeze(0)?
    } else {
        tensor.shallow_clone()
    })
}
