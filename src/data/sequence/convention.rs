//! The forms in which a model wants its tokens, their mask and their positions.

use super::Step;
use super::roles::{Role, Wiring};
use super::state::State;
use crate::data::callee::Callee;
use crate::error::Result;
use crate::libtorch::{Type, Value};
use tch::{Device, Kind, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Convention {
    /// `None` if a call takes any number.
    pub tokens_per_call: Option<usize>,
    token_kind: Kind,
    mask_width: MaskWidth,
    mask_kind: Kind,
    /// Whether positions have an axis for the batch.
    has_rows_of_positions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum MaskWidth {
    AllTokens,
    /// That of a buffer of fixed size, with zeros for what is not yet filled.
    Fixed(i64),
    NewTokens,
}

impl Convention {
    /// The likeliest first.
    pub fn candidates(callee: &Callee, wiring: &Wiring, state: &State) -> Vec<Self> {
        let example = |role| {
            let (_, argument) = wiring.arguments_for(role).next()?;
            callee.examples.iter().find(|input| input.name.as_ref() == Some(&argument.name))
        };
        let has = |role| wiring.roles.contains(&role);
        let example_length = example(Role::Tokens).and_then(|ids| ids.shape.last().copied());
        let mut lengths = vec![None];
        if has(Role::Tokens) && has(Role::State) {
            lengths.extend([Some(1), example_length.map(|length| length as usize)]);
        } else if has(Role::Tokens) {
            lengths.push(example_length.map(|length| length as usize));
        }
        let mut widths = vec![MaskWidth::AllTokens];
        if has(Role::Mask) {
            let buffer = state.slots.first().filter(|slot| !slot.first.shape.contains(&0));
            let sizes = buffer.into_iter().flat_map(|slot| &slot.first.shape);
            widths.extend(sizes.filter(|size| **size > 1).map(|size| MaskWidth::Fixed(*size)));
            widths.push(MaskWidth::NewTokens);
        }
        let mask_kinds = match example(Role::Mask) {
            Some(mask) => vec![mask.kind],
            None => vec![Kind::Int64, if has(Role::Mask) { Kind::Bool } else { Kind::Int64 }],
        };
        let position_rows = match example(Role::Positions) {
            Some(positions) => vec![positions.shape.len() == 2],
            None => {
                let is_flat = wiring.arguments_for(Role::Positions).any(|(_, argument)| {
                    argument.name.contains("cache") || argument.name == "input_pos"
                });
                vec![!is_flat, is_flat || !has(Role::Positions)]
            }
        };
        let token_kind = example(Role::Tokens).map_or(Kind::Int64, |ids| ids.kind);
        let mut all = Vec::new();
        for &tokens_per_call in &lengths {
            for &mask_width in &widths {
                for &mask_kind in &mask_kinds {
                    for &has_rows_of_positions in &position_rows {
                        let next = Self {
                            tokens_per_call,
                            token_kind,
                            mask_width,
                            mask_kind,
                            has_rows_of_positions,
                        };
                        all.extend((!all.contains(&next)).then_some(next));
                    }
                }
            }
        }
        all
    }

    /// The argument of this `role` and type, for `rows` copies of this step of the sequence `ids`.
    pub fn argument(
        &self,
        (role, ty): (Role, &Type),
        ids: &[i64],
        Step { from, to }: Step,
        rows: usize,
        device: Device,
    ) -> Result<Value> {
        let range = |from: usize, to: usize| {
            Tensor::f_arange_start(from as i64, to as i64, (Kind::Int64, device))
        };
        let in_rows = |row: Tensor| row.f_repeat([rows as i64, 1]);
        let tensor = match role {
            Role::Offset if *ty == Type::Int => return Ok((from as i64).into()),
            Role::Offset => range(from, from + 1)?.f_squeeze()?,
            Role::Positions if self.has_rows_of_positions => in_rows(range(from, to)?)?,
            Role::Positions => range(from, to)?,
            Role::Mask => {
                let places = match self.mask_width {
                    MaskWidth::AllTokens => range(0, to)?,
                    MaskWidth::Fixed(width) => range(0, width as usize)?,
                    MaskWidth::NewTokens => range(from, to)?,
                };
                in_rows(places.f_lt(to as i64)?.f_to_kind(self.mask_kind)?)?
            }
            _ => {
                let new = Tensor::f_from_slice(&ids[from..to])?.f_to_kind(self.token_kind)?;
                in_rows(new.f_to_device(device)?)?
            }
        };
        Ok((&tensor).into())
    }
}
