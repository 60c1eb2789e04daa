//! A command in one text, split as Compose splits it. That is not quite as a shell would: a backslash
//! is dropped even in double quotes, `\n` and `\t` are escapes, and the command ends at a bare
//! `;`, `&`, `|`, `<` or `>`.

/// The words, and whether something was cut off after them. None if Compose refuses it.
pub(super) fn split(line: &str) -> Option<(Vec<String>, bool)> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let (mut quote, mut substitution) = (None, None);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        let is_bare = quote.is_none() && substitution.is_none();
        let kept = match c {
            '\\' if quote != Some('\'') => match chars.next()? {
                'n' => Some('\n'),
                't' => Some('\t'),
                shielded => Some(shielded),
            },
            ' ' | '\t' | '\r' | '\n' if is_bare => {
                words.extend(word.take());
                continue;
            }
            ';' | '&' | '|' | '<' | '>' if is_bare => {
                // A number before it is a descriptor.
                words.extend(word.filter(|word| c != '>' || word.parse::<u64>().is_err()));
                return Some((words, true));
            }
            '"' | '\'' if substitution.is_none() && quote.is_none_or(|open| open == c) => {
                quote = quote.xor(Some(c));
                None
            }
            '`' | ')' if substitution == Some(c) => substitution.take(),
            '`' if is_bare => Some(*substitution.insert(c)),
            '(' if is_bare && word.as_ref().is_some_and(|word| word.ends_with('$')) => {
                substitution = Some(')');
                Some(c)
            }
            '(' | ')' if is_bare => return None,
            _ => Some(c),
        };
        word.get_or_insert_default().extend(kept);
    }
    words.extend(word);
    quote.or(substitution).is_none().then_some((words, false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_splits_as_under_compose() {
        for (line, expected, is_cut) in [
            (
                r#"sh -c "a\qb \"c\"" 'd\n' '' #e"#,
                &["sh", "-c", "aqb \"c\"", r"d\n", "", "#e"][..],
                false,
            ),
            ("a `b 'c'` $(d \"e\";f)", &["a", "`b 'c'`", "$(d \"e\";f)"], false),
            ("serve 2>&1 | tee", &["serve"], true),
            ("a 'b;' c;d", &["a", "b;", "c"], true),
        ] {
            assert_eq!(
                split(line),
                Some((expected.iter().map(|word| word.to_string()).collect(), is_cut))
            );
        }
        for bad in ["a \"b", "a (b)", "a\\", "a $(b"] {
            assert!(split(bad).is_none(), "{bad}");
        }
    }
}
