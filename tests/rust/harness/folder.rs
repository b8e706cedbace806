//! Checks that a version leaves a data folder alone.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::Version;

/// A checksum of each file but the temporary ones, which hold no data and which any start removes.
fn contents(folder: &Path) -> BTreeMap<PathBuf, u32> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(contents(&path));
        } else if path.extension().is_none_or(|extension| extension != "tmp") {
            found.insert(path.clone(), crc32fast::hash(&fs::read(path).unwrap()));
        }
    }
    found
}

/// Every command of `version` that opens `data` must fail, name `format` and the remedy, and change nothing.
pub async fn assert_refuses_folder(version: Version, data: &Path, format: u32) {
    let before = contents(data);
    let repairs = ["store repair", "store repair --accept-loss --alone"];
    for command in ["broker --metrics-port 0 --data", "store verify", "store dump"].into_iter().chain(repairs) {
        let ran = version.run(&format!("{command} {}", data.display()), "", b"").await;
        let explains = ran.stderr.contains(&format!("has format {format}")) && ran.stderr.contains("a newer version");
        assert!(ran.code == Some(1) && explains, "{command}: {ran:?}");
        assert_eq!(contents(data), before, "{command}");
    }
}
