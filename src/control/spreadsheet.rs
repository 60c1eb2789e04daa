//! CSV, for spreadsheets: the listings that they open, and the variables that they save.

use crate::config::document::{Place, Problem, Problems};
use crate::control::store::records::parse_variable;
use crate::protocol::names::{DeviceId, VariableName};
use crate::sys::text::{self, quote};
use std::collections::BTreeMap;
use std::path::Path;

/// What a spreadsheet takes for the start of a formula, in either width.
const FORMULA: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// What people call the column of devices.
const DEVICE_COLUMNS: [&str; 5] = ["device", "id", "device_id", "device-id", "device id"];

fn needs_guard(cell: &str) -> bool {
    let is_number = cell
        .strip_prefix('-')
        .is_some_and(|rest| rest.bytes().all(|it| it.is_ascii_digit() || it == b'.'));
    cell.trim_start_matches(|c: char| c == '\'' || c.is_whitespace()).starts_with(FORMULA)
        && !is_number
}

/// A cell that could be taken for a formula gets an apostrophe first, which [`variables`] takes off. Every
/// cell is quoted, since a spreadsheet that splits at `;` would otherwise start a new cell inside one.
pub(crate) fn write(rows: impl Iterator<Item = Vec<String>>) -> anyhow::Result<Vec<u8>> {
    let mut out =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    for row in rows {
        out.write_record(row.iter().map(|cell| {
            let line = |line: &str| Vec::from_iter(line.split('\t').map(text::escape)).join("\t");
            let lines = Vec::from_iter(cell.split('\n').map(line)).join("\n");
            if needs_guard(&lines) { format!("'{lines}") } else { lines }
        }))?;
    }
    Ok(out.into_inner()?)
}

pub(crate) type Variables = BTreeMap<DeviceId, BTreeMap<VariableName, String>>;

/// Reads a row for each device with a column for each variable, or the three columns of `var list`.
/// An empty cell of the first form sets nothing.
pub(crate) fn variables(file: &Path, source: &str) -> Result<Variables, Problems> {
    let at = |line: u64, message: String| {
        Place { line: line as usize, ..Place::whole(file) }.problem(message)
    };
    // Excel's own way to name the separator.
    let (skipped, source) = match source.split_once('\n') {
        Some((first, rest)) if first.trim_matches('"').starts_with("sep=") => (1, rest),
        _ => (0, source),
    };
    // No name has one of these in it, so the header's first is the file's.
    let separator = source.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader = reader(source, separator);
    let rows = reader
        .records()
        .flatten()
        .map(|row| (row.position().map_or(0, csv::Position::line) + skipped, row));
    let mut rows = rows.filter(|(_, row)| row.iter().any(|cell| !cell.trim().is_empty()));
    let (first, header) = rows.next().ok_or_else(|| Place::whole(file).problem("it is empty"))?;
    let header = Vec::from_iter(header.iter().map(str::trim));
    let column = |names: &[&str]| {
        header.iter().position(|name| names.contains(&name.to_lowercase().as_str()))
    };
    let device = DEVICE_COLUMNS.iter().find_map(|name| column(&[name])).ok_or_else(|| {
        at(first, "the first row names the columns: `device`, and then each variable".into())
    })?;
    let is_long = header.iter().filter(|name| !name.is_empty()).count() == 3;
    let long = column(&["name"]).zip(column(&["value"])).filter(|_| is_long);

    let (mut all, mut problems) = (Variables::new(), Vec::<Problem>::new());
    if let Some(open) = unclosed(source, separator) {
        return Err(at(open + skipped, "a quote is not closed".into()).into());
    }
    for (index, name) in header
        .iter()
        .enumerate()
        .filter(|(at, name)| *at != device && !name.is_empty() && long.is_none())
    {
        name.parse::<VariableName>().map_err(|cause| at(first, cause))?;
        if header[..index].contains(name) {
            return Err(at(first, format!("two columns are named {name}")).into());
        }
    }
    for (line, row) in rows {
        let cell = |at: usize| row.get(at).unwrap_or_default();
        let pairs = match long {
            Some((name, value))
                if (0..row.len())
                    .all(|at| [device, name, value].contains(&at) || cell(at).is_empty()) =>
            {
                vec![(cell(name).trim(), cell(value))]
            }
            Some(_) => vec![("", "")],
            None => {
                let filled =
                    (0..row.len()).filter(|at| *at != device && !cell(*at).trim().is_empty());
                filled
                    .map(|at| (header.get(at).copied().unwrap_or_default(), cell(at).trim()))
                    .collect()
            }
        };
        let read = cell(device).trim().parse::<DeviceId>().and_then(|id| {
            pairs
                .into_iter()
                .try_for_each(|(name, value)| set(all.entry(id.clone()).or_default(), name, value))
        });
        problems.extend(read.err().map(|cause| at(line, cause)));
    }
    match problems.is_empty() {
        true if all.is_empty() => Err(Place::whole(file).problem("it has no value to set").into()),
        true => Ok(all),
        false => Err(Problems(problems)),
    }
}

fn reader(source: &str, separator: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(source.as_bytes())
}

/// The line of a quoted cell that runs to the end. The reader would take all that follows for its value.
fn unclosed(source: &str, separator: u8) -> Option<u64> {
    let marked = format!("{source}\n\0");
    let mut reader = reader(&marked, separator);
    let last = reader.records().flatten().last()?;
    (last.as_slice() != "\0").then(|| last.position().map(csv::Position::line))?
}

/// A formula's error, or a long number that has lost its last digits, such as `4.00638E+12`.
fn is_mangled(value: &str) -> bool {
    let is_rounded = value.split_once("E+").is_some_and(|(digits, power)| {
        digits.replace(',', ".").parse::<f64>().is_ok()
            && power.parse::<u8>().is_ok_and(|power| power > 10)
    });
    is_rounded || ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"].contains(&value)
}

fn set(own: &mut BTreeMap<VariableName, String>, name: &str, value: &str) -> Result<(), String> {
    if name.is_empty() {
        return Err(
            "a value has no variable's name over it; put a value that has a comma in quotes".into(),
        );
    } else if value.contains(char::REPLACEMENT_CHARACTER) {
        return Err(format!("{} is not UTF-8; save the file as \"CSV UTF-8\"", quote(value)));
    } else if is_mangled(value) {
        return Err(format!(
            "{} is what a spreadsheet has made of a value; format the column as text, and enter it again",
            quote(value)
        ));
    }
    let value = value.strip_prefix('\'').filter(|rest| needs_guard(rest)).unwrap_or(value);
    let name: VariableName = name.parse()?;
    let (name, value) = parse_variable(&format!("{name}={value}"))?;
    match own.insert(name.clone(), value.clone()) {
        Some(other) if other != value => {
            Err(format!("{name} has two values for this device; keep one"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(source: &str) -> String {
        match variables(Path::new("v.csv"), &text::decode(source.as_bytes())) {
            Ok(all) => serde_json::to_string(&all).unwrap(),
            Err(problems) => problems.to_string(),
        }
    }

    #[test]
    fn files_as_spreadsheets_save_them_read_alike() {
        for source in [
            "device,shop,till\na,\"Rue; A, 1\",007\nb,,2\n",
            "\u{feff}Device;shop;till;;\r\na;\"Rue; A, 1\";007;;\r\n;;;;\r\n b ;;2",
            "sep=;\nshop;ID;till\n\"Rue; A, 1\";a;007\n\n;b;2\n",
            "device\tshop\ttill\ra\tRue; A, 1\t007\rb\t\t2\r",
            "DEVICE,NAME,VALUE\na,shop,\"Rue; A, 1\"\na,till,007\nb,till,2\nb,till,2\n",
        ] {
            assert_eq!(
                read(source),
                r#"{"a":{"shop":"Rue; A, 1","till":"007"},"b":{"till":"2"}}"#,
                "{source:?}"
            );
        }
    }

    #[test]
    fn each_mistake_has_its_line() {
        for (source, words) in [
            ("a,1\nb,2\n", "v.csv:1: the first row names"),
            ("device,x\na,1\na,2\n", "v.csv:3: x has two values"),
            ("device,x\na,1,5\n", "v.csv:2: a value has no variable's name"),
            ("device,name,value\na,x,1,5\n", "v.csv:2: a value has no variable's name"),
            ("device,x\na,\"1\nb,2\n", "v.csv:2: a quote is not closed"),
            ("device,x\n,1\n", "v.csv:2:"),
            ("device,x\na,caf\u{fffd}\n", "CSV UTF-8"),
            ("device,x\na, \n", "no value"),
            ("device,x\na,4.00638E+12\n", "format the column as text"),
            ("device,shop name\na,1\n", "v.csv:1:"),
        ] {
            assert!(read(source).contains(words), "{source:?}: {}", read(source));
        }
    }

    #[test]
    fn no_cell_is_a_formula_and_each_reads_back() {
        for value in [
            "=1+1",
            " @cmd",
            "-2+3",
            "+33 1",
            "'=x",
            "-5",
            "a;=b",
            "two\n\tlines \"q\"",
            "'plain",
            "5\" disk",
        ] {
            let rows = [["DEVICE", "NAME", "VALUE"], ["a", "x", value]]
                .map(|row| Vec::from(row.map(String::from)));
            let written = String::from_utf8(write(rows.into_iter()).unwrap()).unwrap();
            let cell = written.split_once("\"x\",\"").unwrap().1;
            assert!(value == "-5" || !cell.trim_start().starts_with(FORMULA), "{written}");
            assert_eq!(read(&written), serde_json::json!({ "a": { "x": value } }).to_string());
        }
    }
}
