//! Names in TorchScript's source.

const KEYWORDS: &str = "False None NoneType True and as assert break class continue def del elif else for from global \
    if import in is not or pass raise return self while with";

/// The nearest name that TorchScript's source can have.
pub(crate) fn identifier(name: &str) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let is_fit = plain.starts_with(|c: char| !c.is_ascii_digit())
        && !KEYWORDS.split_whitespace().any(|word| word == plain);
    if is_fit { plain } else { format!("_{plain}") }
}
