//! The Python half, carried in the program so that any Python with torch can run it.

use std::path::Path;
use std::{fs, io};

/// The file that Python is given in place of the script.
pub(super) const ENTRY: &str = "_gpu_headroom_fit/__main__.py";

macro_rules! files {
    ($($name:literal)*) => {
        &[$((concat!($name, ".py"), include_str!(concat!("../../python/", $name, ".py")))),*]
    };
}

const FILES: &[(&str, &str)] = files!(
    "__init__" "__main__" "attention" "calls" "files" "host" "kernels" "ledger" "libraries"
    "loaders" "loops" "outside" "patches" "plan" "private" "ranks" "reads" "refusals" "run"
    "runtime" "script" "settings" "sites" "steps" "tensors" "values" "weights" "workspaces"
);

pub(super) fn unpack(home: &Path) -> io::Result<()> {
    let package = home.join(ENTRY).with_file_name("");
    fs::create_dir(&package)?;
    FILES.iter().try_for_each(|(name, source)| fs::write(package.join(name), source))
}

#[test]
fn every_module_is_carried() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python")).unwrap();
    for name in folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        assert!(!name.ends_with(".py") || FILES.iter().any(|file| file.0 == name), "{name}");
    }
}
