//! Text on its way in (files as people save them) and out (safe for a terminal).

use std::borrow::Cow;
use std::error::Error;
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

/// The most that is read of any file that people write.
pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a file or pipe of at most [`MAX_FILE_BYTES`] and [`decode`]s it.
pub fn read(path: &Path) -> io::Result<String> {
    Ok(decode(&read_limited(File::open(path)?, MAX_FILE_BYTES)?))
}

/// Reads to the end, giving up as soon as there is more than `limit`.
pub fn read_limited(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("larger than the limit of {} KiB", limit / 1024)));
    }
    Ok(bytes)
}

/// UTF-8 or UTF-16, with or without a byte order mark and with any line ending, as plain `\n` text.
/// Bytes of other encodings become U+FFFD, which is harmless in a comment; readers refuse it in a
/// value.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    // Two conversions of one file leave `\r\r\n`.
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

/// `1m 30s`, or a bare number of seconds.
pub fn duration(given: &str) -> Result<Duration, String> {
    let parsed = match given.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(given.trim()).ok(),
    };
    parsed.ok_or_else(|| {
        format!("{} is not a duration; write it like \"30s\" or \"5m\"", quote(given))
    })
}

/// Whether a character can move the cursor, start an escape sequence, or reorder or hide text.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with everything unprintable spelt out.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unprintable(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// The same JSON, with the unprintable characters that JSON allows in strings as `\u` escapes.
pub fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && is_unprintable(c) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// The start of `text`, ending in `…` if it was longer than `max_bytes`.
pub fn shorten(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return Cow::Borrowed(text);
    }
    Cow::Owned(format!("{}…", &text[..text.floor_char_boundary(max_bytes)]))
}

/// The end of `text`, starting with `…` if it was longer than `max_bytes`.
pub fn ending(text: &str, max_bytes: usize) -> String {
    match text.len().saturating_sub(max_bytes) {
        0 => text.to_owned(),
        excess => format!("…{}", &text[text.ceil_char_boundary(excess)..]),
    }
}

/// Someone's text, quoted and bounded, for use inside a message.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", escape(&shorten(text, 80)))
}

/// The candidate that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = shorten(word, 80).to_lowercase().replace('-', "_");
    candidates
        .into_iter()
        .map(|candidate| {
            (strsim::jaro_winkler(&word, &candidate.to_lowercase().replace('-', "_")), candidate)
        })
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Says that `given` is none of `choices`, and what was probably meant.
pub fn not_one_of(given: &str, choices: &[&str]) -> String {
    format!("{} is unknown; {}", quote(given), suggest(given, choices))
}

/// A likely correction of `given`, or else all the choices.
pub fn suggest(given: &str, choices: &[&str]) -> String {
    match closest(given, choices.iter().copied()) {
        Some(meant) => format!("did you mean \"{meant}\"?"),
        None => format!("the choices are {}", choices.join(", ")),
    }
}

/// An error and its causes on one line, leaving out a cause that its parent already quotes.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            let _ = write!(line, ": {cause}");
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn files_from_windows_read_like_clean_ones() {
        let saved = "\u{feff}a = \"é\"\r\nb = 2\r\n";
        let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.as_bytes(), &little, &big, &little[2..], &big[2..]] {
            assert_eq!(decode(bytes), "a = \"é\"\nb = 2\n");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "larger than the limit of 1024 KiB");
    }

    #[test]
    fn escapes_spell_out_terminal_controls() {
        assert_eq!(escape("a\x1b[2J\n\u{9b}\u{202e}é"), "a\\u{1b}[2J\\n\\u{9b}\\u{202e}é");
    }

    proptest! {
        #[test]
        fn escaped_json_is_printable_and_means_the_same(text in "(.|[\\x00-\\x9f\u{202e}])*") {
            let json = escape_json(&serde_json::to_string(&text).unwrap());
            prop_assert!(!json.contains(is_unprintable));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
