//! Placeholders that each device fills in: `${device.id}`, `${label.KEY}` and `${var.NAME}`, each
//! with an optional `:-default`. Any other `${…}` is the container's own, and stays as it is.

use crate::protocol::labels;
use crate::protocol::names::VariableName;
use crate::sys::text::quote;

/// The plurals are here to be refused, rather than to reach a container as they stand.
const FAMILIES: [&str; 5] = ["device.", "label.", "var.", "labels.", "vars."];

/// Whether what follows a `${` is meant for the device.
pub fn is_placeholder(inside: &str) -> bool {
    FAMILIES.iter().any(|family| inside.starts_with(family))
}

/// Replaces each placeholder by `value(name, default)`. `$${var.x}` gives `${var.x}`.
pub fn expand(
    text: &str,
    mut value: impl FnMut(&str, Option<&str>) -> Result<String, String>,
) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        rest = after;
        if !is_placeholder(after) {
            expanded.extend([before, "${"]);
        } else if before.ends_with('$') {
            expanded.extend([before, "{"]);
        } else {
            let inside;
            (inside, rest) = after.split_once('}').ok_or("a placeholder has no closing }")?;
            let (name, default) =
                inside.split_once(":-").map_or((inside, None), |(n, d)| (n, Some(d)));
            check_name(name)?;
            expanded.extend([before, &value(name, default)?]);
        }
    }
    Ok(expanded + rest)
}

fn check_name(name: &str) -> Result<(), String> {
    match name.split_once('.') {
        Some(("device", "id")) => Ok(()),
        Some(("label", key)) => labels::check_key(key),
        Some(("var", name)) => name.parse::<VariableName>().map(drop),
        _ => Err(format!(
            "{} is unknown; use ${{device.id}}, ${{label.KEY}} or ${{var.NAME}}",
            quote(&format!("${{{name}}}"))
        )),
    }
}

/// Splits at each `separator` that is not inside a placeholder.
pub fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut parts, mut start, mut inside) = (Vec::new(), 0, false);
    for (at, c) in text.char_indices() {
        if c == separator && !inside {
            parts.push(&text[start..at]);
            start = at + c.len_utf8();
        }
        inside = (inside && c != '}') || text[at..].strip_prefix("${").is_some_and(is_placeholder);
    }
    parts.push(&text[start..]);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn fill(text: &str) -> Result<String, String> {
        expand(text, |name, default| match name {
            "var.loop" => Ok("${var.loop}".into()),
            _ => Ok(default.unwrap_or(name).to_uppercase()),
        })
    }

    #[test]
    fn only_our_placeholders_are_filled_and_values_are_not_read_again() {
        assert_eq!(
            fill("${device.id}/${label.a.io/b}:${var.x:-y}").unwrap(),
            "DEVICE.ID/LABEL.A.IO/B:Y"
        );
        assert_eq!(
            fill("$HOME ${HOME} $$ $${var.x} ${var.loop}").unwrap(),
            "$HOME ${HOME} $$ ${var.x} ${var.loop}"
        );
        for bad in ["${labels.site}", "${device.name}", "${var.a b}", "${var.x"] {
            assert!(fill(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn text_without_placeholders_is_untouched(text in "[${}a:.é-]{0,20}") {
            prop_assert_eq!(split(&text, ':').join(":"), text.clone());
            prop_assert_eq!(fill(&text), Ok(text));
        }
    }
}
