//! What the path of a source file tells, and what of it may be shown to others.

/// Packages are installed right under these.
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];
/// Further parts of a path that mark code which the user did not write.
const LIBRARY_FOLDERS: [&str; 6] = [
    "/lib/python3",
    "/lib64/python3",
    "/torch_npu/",
    "/torchinductor_",
    "/huggingface/modules/",
    "/torch_compile_cache/",
];
/// What follows `/torch/` in a checkout of PyTorch, unlike in a folder of the user's by that name.
const TORCH_PARTS: [&str; 14] = [
    "_",
    "amp/",
    "autograd/",
    "cuda/",
    "distributed/",
    "distributions/",
    "functional.py",
    "fx/",
    "jit/",
    "nn/",
    "optim/",
    "serialization.py",
    "storage.py",
    "utils/",
];
const PYTHON_EXTENSIONS: [&str; 5] = ["py", "pyc", "pyw", "pyx", "ipynb"];

/// Whose code a frame is, best to blame first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Owner {
    User,
    Library,
    Native,
}

/// `file` in lower case, with forward slashes and a leading one.
pub(crate) fn normalise(file: &str) -> String {
    format!("/{}", file.replace('\\', "/").to_lowercase())
}

/// `path` is normalised.
pub(crate) fn owner_of(path: &str, function: &str) -> Owner {
    let is_generated = ["/<frozen ", "/<eval_with_key>"].iter().any(|tag| path.starts_with(tag));
    let in_torch = path
        .rsplit_once("/torch/")
        .is_some_and(|(_, rest)| TORCH_PARTS.iter().any(|part| rest.starts_with(part)));
    if !is_generated && !is_python(path, function) {
        Owner::Native
    } else if is_generated
        || in_torch
        || PACKAGE_FOLDERS.iter().chain(&LIBRARY_FOLDERS).any(|folder| path.contains(folder))
        || is_windows_standard_library(path)
    {
        Owner::Library
    } else {
        Owner::User
    }
}

/// Debug information names native code in endless ways, so it is Python that has to show itself.
fn is_python(path: &str, function: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    match name.rsplit_once('.') {
        Some((_, extension)) => PYTHON_EXTENSIONS.contains(&extension),
        // A script or a notebook's cell may have no extension, but neither has a C++ header.
        None => {
            !matches!(name, "" | "??" | "<unknown>" | "<artificial>" | "python" | "python3")
                && !path.contains("/include/")
                && !function.contains("::")
                && !function.contains("operator(")
        }
    }
}

/// On Windows it lies in a plain `Lib`, which only the folder above tells from a user's own.
fn is_windows_standard_library(path: &str) -> bool {
    let Some((home, _)) = path.rsplit_once("/lib/") else { return false };
    let (parent, name) = home.rsplit_once('/').unwrap_or_default();
    let is_python = ["python3", "cpython-", "anaconda", "miniconda", "miniforge"]
        .iter()
        .any(|prefix| name.starts_with(prefix));
    is_python || parent.ends_with("/envs")
}

/// `file` without where it lay. Any folder may bear its owner's name, on a cluster above all, so
/// only those within an installed package or below the working folder are kept.
pub(crate) fn without_place(file: &str) -> &str {
    if let Some((_, inside)) = PACKAGE_FOLDERS.iter().find_map(|folder| file.rsplit_once(folder)) {
        return inside.trim_start_matches(['/', '\\']);
    }
    let is_anchored = file.starts_with(['/', '\\', '~'])
        || ["..", ":/", ":\\", " /"].iter().any(|sign| file.contains(sign));
    if is_anchored { file.rsplit(['/', '\\']).next().unwrap_or(file) } else { file }
}
