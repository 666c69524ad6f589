//! The configs that are built in.

use crate::error::{Error, Result};

const RECIPES: &[(&str, &str)] = &[
    ("int8", include_str!("../../assets/recipes/int8.json")),
    ("int8-fast", include_str!("../../assets/recipes/int8-fast.json")),
    ("int8-weights", include_str!("../../assets/recipes/int8-weights.json")),
    ("int4", include_str!("../../assets/recipes/int4.json")),
    ("half", include_str!("../../assets/recipes/half.json")),
    ("cluster", include_str!("../../assets/recipes/cluster.json")),
    ("prune", include_str!("../../assets/recipes/prune.json")),
    ("prune-int8", include_str!("../../assets/recipes/prune-int8.json")),
    ("auto", include_str!("../../assets/recipes/auto.json")),
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|(name, _)| *name)
}

pub(super) fn text(name: &str) -> Result<&'static str> {
    RECIPES.iter().find(|(known, _)| *known == name).map(|(_, text)| *text).ok_or_else(|| {
        let known = names().collect::<Vec<_>>().join(", ");
        Error::Config(format!("there is no recipe `{name}`; the recipes are: {known}"))
    })
}
