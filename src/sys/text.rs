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

/// Reads a file or pipe that a person wrote, of at most [`MAX_FILE_BYTES`], and [`decode`]s it.
pub fn read(path: &Path) -> io::Result<String> {
    read_from(File::open(path)?)
}

/// As [`read`], from standard input or any other source.
pub(crate) fn read_from(source: impl Read) -> io::Result<String> {
    refuse_nul(decode(&read_limited(source, MAX_FILE_BYTES)?))
}

/// As [`read`], for a file that a program wrote. A power cut can leave NUL bytes in one, and the
/// caller takes those for damage that it mends.
pub(crate) fn read_leniently(path: &Path) -> io::Result<String> {
    Ok(decode(&read_limited(File::open(path)?, MAX_FILE_BYTES)?))
}

pub(crate) fn refuse_nul(text: String) -> io::Result<String> {
    const CAUSE: &str = "it has NUL bytes, so it is UTF-16 without a byte-order mark, or damaged, or not text; save it as UTF-8";
    if text.contains('\0') { Err(io::Error::other(CAUSE)) } else { Ok(text) }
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

/// UTF-8, or the UTF-16 that a byte-order mark names, as text whose lines end in `\n`. Bytes of other
/// encodings become U+FFFD, which is harmless in a comment; readers refuse it in a value.
pub fn decode(bytes: &[u8]) -> String {
    #[cfg(feature = "operator")]
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    #[cfg(not(feature = "operator"))]
    let text = decode_with_std(bytes);
    // A tool may add a second mark, or DOS's end of file.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    // Two conversions of one file leave `\r\r\n`.
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

/// What `encoding_rs` does, without the 150 KB of other encodings that it would add to the agent.
#[cfg(any(test, not(feature = "operator")))]
fn decode_with_std(bytes: &[u8]) -> String {
    let (units, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, rest @ ..] => (rest.as_chunks().0, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest.as_chunks().0, u16::from_be_bytes),
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&units.iter().copied().map(unit).collect::<Vec<_>>())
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

/// A span in its one largest useful unit: `90s`, `12m`, `30h`, `4d`.
#[cfg(feature = "operator")]
pub(crate) fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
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

/// The end of a program's output, as one line.
pub(crate) fn last_words(output: &str, max_bytes: usize) -> String {
    let lines = Vec::from_iter(output.lines().map(str::trim).filter(|line| !line.is_empty()));
    ending(&lines[lines.len().saturating_sub(10)..].join(" | "), max_bytes)
}

/// `3 devices (a, b, c)`, naming only the first few.
#[cfg(feature = "operator")]
pub(crate) fn counted(items: &[impl std::fmt::Display], noun: &str) -> String {
    const NAMED: usize = 8;
    let names: Vec<String> = items.iter().take(NAMED).map(ToString::to_string).collect();
    let more = if items.len() > NAMED { ", …" } else { "" };
    match items.len() {
        0 => format!("no {noun}"),
        1 => format!("1 {noun} ({})", names[0]),
        all => format!("{all} {noun}s ({}{more})", names.join(", ")),
    }
}

#[cfg(feature = "operator")]
pub(crate) fn mebibytes(mib: u64) -> String {
    if mib < 1024 { format!("{mib} MiB") } else { format!("{:.1} GiB", mib as f64 / 1024.0) }
}

#[cfg(feature = "operator")]
pub(crate) fn bytes(count: u64) -> String {
    if count < 10 << 20 { format!("{} KiB", count.div_ceil(1024)) } else { mebibytes(count >> 20) }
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
        for bytes in [saved.as_bytes(), &little, &big, "a = \"é\"\rb = 2\r".as_bytes()] {
            assert_eq!(read_from(bytes).unwrap(), "a = \"é\"\nb = 2\n");
        }
        for unmarked in [&little[2..], &big[2..]] {
            let error = read_from(unmarked).unwrap_err().to_string();
            assert!(error.contains("UTF-16 without a byte-order mark"), "{error}");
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
        #[cfg(feature = "operator")]
        fn a_device_decodes_as_fleetctl_does(
            mark in prop::sample::select(vec![&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]),
            rest: Vec<[u8; 2]>,
        ) {
            let bytes = [mark, rest.as_flattened()].concat();
            let (library, ..) = encoding_rs::UTF_8.decode(&bytes);
            let own = decode_with_std(&bytes);
            prop_assert_eq!(own.trim_start_matches('\u{feff}'), library.trim_start_matches('\u{feff}'));
        }

        #[test]
        fn escaped_json_is_printable_and_means_the_same(text in "(.|[\\x00-\\x9f\u{202e}])*") {
            let json = escape_json(&serde_json::to_string(&text).unwrap());
            prop_assert!(!json.contains(is_unprintable));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
