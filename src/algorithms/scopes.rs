//! Naming nodes in a config.

use super::{NamePattern, OneOrMany};
use crate::calibration::Context;
use crate::error::{Error, Result, suggestion};
use crate::graph::{Graph, Layer, with_short_names};
use crate::plan::Exclusion;
use crate::runtime::InsertionPoint;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::sync::LazyLock;

/// Ends the name of the first of the two layers that one is split into. It is in that one's scopes.
pub(super) const FACTOR_SUFFIX: &str = "/factor";

/// A whole name in its long or its short spelling, or `{re}` and an unanchored regex.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Scope {
    text: String,
    regex: Option<NamePattern>,
}

pub(crate) type Scopes = OneOrMany<Scope>;

impl Scope {
    /// `name` is a node's, or a quantizer's if it has a suffix such as `|WEIGHT`. A scope without
    /// such a suffix goes by the node alone.
    pub fn matches(&self, name: &str) -> bool {
        // `require_matches` has tried every name, and refused a regex that fails on one.
        self.try_match(name).unwrap_or(false)
    }

    fn try_match(&self, name: &str) -> Result<bool> {
        let node = name.rsplit_once('|').map_or(name, |(node, _)| node);
        let name = if self.names_a_quantizer() { name } else { node };
        let matches = |name: &str| {
            self.regex.as_ref().map_or(Ok(self.text == name), |regex| regex.is_in(name))
        };
        let whole = node
            .strip_suffix(FACTOR_SUFFIX)
            .map_or(name.to_owned(), |unsplit| name.replacen(node, unsplit, 1));
        let is_short = |name: &str| {
            self.regex.is_none() && !self.text.contains('[') && self.text == with_short_names(name)
        };
        Ok(is_short(name)
            || is_short(&whole)
            || matches(name)?
            || matches(&whole)?
            || matches(&nncf_spelling(&whole))?)
    }

    pub fn names_a_quantizer(&self) -> bool {
        ["|WEIGHT", "|OUTPUT", "|INPUT"].iter().any(|suffix| self.text.contains(suffix))
    }
}

impl Scopes {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|scope| scope.matches(name))
    }
}

/// The `scope_overrides` of an algorithm: other settings for some layers. Later ones win.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ScopeOverrides<T>(pub IndexMap<Scope, T>);

impl<T> Default for ScopeOverrides<T> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<T> ScopeOverrides<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.iter().rev().find(|(scope, _)| scope.matches(name)).map(|(_, settings)| settings)
    }

    /// An override on any layer that shares the weight counts.
    pub fn of_layer(&self, graph: &Graph, layer: &Layer) -> Option<&T> {
        let readers = graph.weight_readers(layer.weight).iter().map(|reader| reader.node);
        [layer.node].into_iter().chain(readers).find_map(|id| self.get(&graph.node(id).name))
    }
}

/// Why `name` is left out, if it is.
pub(crate) fn exclusion(name: &str, ignored: &Scopes, targets: &Scopes) -> Option<Exclusion> {
    if ignored.matches(name) {
        Some(Exclusion::Ignored)
    } else {
        (!targets.0.is_empty() && !targets.matches(name)).then_some(Exclusion::NotTargeted)
    }
}

/// A scope that matches nothing is a mistake, which would otherwise pass in silence.
pub(crate) fn require_matches<'a>(
    graph: &Graph,
    context: &Context,
    scopes: impl IntoIterator<Item = &'a Scope>,
) -> Result<()> {
    let names = LazyLock::new(|| -> Vec<String> {
        let names =
            |graph| InsertionPoint::all(graph).into_iter().map(move |point| point.name(graph));
        [graph, context.reference].into_iter().flat_map(names).collect()
    });
    for scope in scopes {
        let place = || place_of(&scope.text, context.config).unwrap_or_default();
        let answers = names.iter().map(|name| scope.try_match(name)).collect::<Result<Vec<_>>>();
        let answers = answers.map_err(|error| {
            Error::Config(format!("{}: {error}", place().trim_start_matches('.')))
        })?;
        if !answers.contains(&true) {
            let nodes = graph.nodes().into_iter().map(|id| graph.node(id).name.as_str());
            return Err(Error::Config(format!(
                "{}: the scope `{}` matches no node (`tchpress inspect` lists the layers){}",
                place().trim_start_matches('.'),
                scope.text,
                suggestion(&scope.text, nodes)
            )));
        }
    }
    Ok(())
}

/// The path to the first string or key in `json` that is `text`.
fn place_of(text: &str, json: &Json) -> Option<String> {
    match json {
        Json::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(at, item)| Some(format!("[{at}]{}", place_of(text, item)?))),
        Json::Object(entries) if entries.contains_key(text) => Some(String::new()),
        Json::Object(entries) => {
            entries.iter().find_map(|(key, item)| Some(format!(".{key}{}", place_of(text, item)?)))
        }
        _ => (json == text).then(String::new),
    }
}

/// NNCF renames the classes that it wraps.
pub(super) fn nncf_spelling(name: &str) -> String {
    const WRAPPED: [&str; 10] = [
        "Conv1d",
        "Conv2d",
        "Conv3d",
        "ConvTranspose1d",
        "ConvTranspose2d",
        "ConvTranspose3d",
        "Linear",
        "Embedding",
        "GroupNorm",
        "LayerNorm",
    ];
    let rename = |part: &str| match part.split_once('[') {
        Some(("BatchNorm2d", attribute)) => format!("NNCFBatchNorm[{attribute}"),
        Some((class, _)) if WRAPPED.contains(&class) => format!("NNCF{part}"),
        _ => part.to_owned(),
    };
    name.split('/').map(rename).collect::<Vec<_>>().join("/")
}

impl TryFrom<String> for Scope {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let regex =
            text.strip_prefix("{re}").map(|regex| regex.to_owned().try_into()).transpose()?;
        Ok(Self { text, regex })
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        scope.text
    }
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Scope {}

impl std::hash::Hash for Scope {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("Net/Conv2d[a]/conv2d_0", true)]
    #[case("Net/NNCFConv2d[a]/conv2d_0", true)]
    #[case("Net/NNCFConv2d[a]/conv2d_0|WEIGHT", true)]
    #[case("Net/Conv2d[a]/conv2d_0|OUTPUT", false)]
    #[case("Net/Conv2d[a]", false)]
    #[case("{re}NNCFConv2d", true)]
    #[case(r"{re}\[a\]/conv2d_0$", true)]
    #[case("{re}^Conv2d", false)]
    #[case(r"{re}^(?!.*\[a\]).*conv2d", false)]
    #[case(r"{re}^(?!.*\[b\]).*conv2d", true)]
    #[case(r"{re}(?<=\[a\]/)conv2d", true)]
    fn matching(#[case] scope: &str, #[case] expected: bool) {
        let scope = Scope::try_from(scope.to_owned()).unwrap();
        assert_eq!(scope.matches("Net/Conv2d[a]/conv2d_0|WEIGHT"), expected);
    }
}
