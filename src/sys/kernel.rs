//! The small text files of `/proc` and `/sys`.

use std::path::Path;

/// The file's content without padding or a device tree's closing NUL, unless it is absent or empty.
pub fn read_value(path: impl AsRef<Path>) -> Option<String> {
    let bytes = std::fs::read(path).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let value = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    (!value.is_empty()).then(|| value.to_owned())
}

/// Another after each boot.
pub(crate) fn boot_id() -> String {
    read_value("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

#[cfg(test)]
pub mod tests {
    /// A temporary folder that holds `files`.
    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        root
    }
}
