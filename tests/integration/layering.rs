use std::path::Path;

/// From the top: a module may import only those after it.
const LAYERS: [&str; 9] =
    ["cli", "hub", "control", "agent", "tunnel", "config", "protocol", "net", "sys"];

fn source(folder: &Path) -> String {
    let read = |path: &Path| {
        if path.is_dir() { source(path) } else { std::fs::read_to_string(path).unwrap_or_default() }
    };
    std::fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn imports_point_down_and_the_operators_side_never_imports_the_agent() {
    let agent = LAYERS.iter().position(|layer| *layer == "agent").unwrap();
    for (index, layer) in LAYERS.iter().enumerate() {
        let code = source(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer));
        for forbidden in LAYERS[..index].iter().chain((index < agent).then_some(&"agent")) {
            assert!(!code.contains(&format!("crate::{forbidden}")), "{layer} imports {forbidden}");
        }
    }
}
