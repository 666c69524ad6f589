//! What is decided for a run and for each layer, as plain data. Text is made from it, and never
//! read back.

mod float_type;
mod layers;
mod optimization;
mod reason;
mod stored_as;
mod training_length;
mod treatment;

pub(crate) use float_type::{BFloat16Reason, FloatType};
pub(crate) use layers::{
    BlockReport, ClusterReport, Decision, KernelUse, LayerChange, LayerReport, Plan,
    QuantizerReport,
};
pub(crate) use optimization::Optimization;
pub(crate) use reason::{Exclusion, Reason};
pub(crate) use stored_as::{Numbers, StoredAs};
pub(crate) use training_length::TrainingLength;
pub(crate) use treatment::{Restored, Treatment};

/// A report's JSON has these as the words that its tables show.
macro_rules! serialize_as_text {
    ($($name:ty),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serialize_as_text!(FloatType, Reason, StoredAs, Treatment);
