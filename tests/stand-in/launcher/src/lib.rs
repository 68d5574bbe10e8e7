//! Builds a stand-in library and shows it to a child process.
//!
//! A process keeps the first vendor library that it loads, so a stand-in is only ever given to a
//! child. The `HEADROOM_STAND_IN_*` variables that set it up are listed in `stand-in-core`; inside
//! the child, [`Controls`] steers it.
//!
//! ```no_run
//! # fn main() -> std::io::Result<()> {
//! let mut command = std::process::Command::new("gpu-headroom");
//! stand_in_launcher::StandIn::build("cuda")?.apply(&mut command);
//! command.env("HEADROOM_STAND_IN_DEVICES", "2").arg("devices").status()?;
//! # Ok(()) }
//! ```

mod controls;
mod in_child;

use std::collections::BTreeMap;
use std::env;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

pub use controls::Controls;
pub use in_child::{in_child, in_child_with, rerun_current_test};

/// Tells a child which file is the stand-in.
const LIBRARY_VARIABLE: &str = "HEADROOM_STAND_IN_LIBRARY";

#[derive(Debug)]
struct Vendor {
    backend: &'static str,
    package: &'static str,
    /// Every name under which a backend, or a library beside it, looks for the driver.
    names: &'static [&'static str],
}

const VENDORS: [Vendor; 3] = [
    Vendor {
        backend: "cuda",
        package: "stand-in-cuda",
        names: &["libcuda.so.1", "libcuda.so", "libcublas.so"],
    },
    Vendor {
        backend: "rocm",
        package: "stand-in-hip",
        names: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
    },
    Vendor {
        backend: "ascend",
        package: "stand-in-acl",
        names: &["libacl_rt.so", "libascendcl.so", "libnnopbase.so", "libopapi_math.so"],
    },
];

/// A built stand-in, linked under its vendor's library names in a folder of its own.
#[derive(Clone, Debug)]
pub struct StandIn {
    vendor: &'static Vendor,
    folder: PathBuf,
}

impl StandIn {
    /// Whether there is a stand-in for the backend of this name.
    pub fn exists_for(backend: &str) -> bool {
        VENDORS.iter().any(|vendor| vendor.backend == backend)
    }

    /// Builds the stand-in for `cuda`, `rocm` or `ascend` in the caller's profile, once a process.
    ///
    /// Where `HEADROOM_STAND_IN_DIR` names a folder filled by [`export`](Self::export), that is
    /// used, and cargo is not needed.
    pub fn build(backend: &str) -> io::Result<Self> {
        static BUILT: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());

        let vendor = VENDORS.iter().find(|vendor| vendor.backend == backend).ok_or_else(|| {
            io::Error::new(ErrorKind::InvalidInput, format!("{backend:?} has no stand-in"))
        })?;
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = match (built.get(backend), env::var_os("HEADROOM_STAND_IN_DIR")) {
            (Some(folder), _) => folder.clone(),
            (None, Some(exported)) => vendor.find_in(Path::new(&exported))?,
            (None, None) => vendor.build()?,
        };
        built.insert(vendor.backend, folder.clone());
        Ok(Self { vendor, folder })
    }

    /// The folder that holds the library under its vendor's names.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The library, under the first of those names.
    pub fn library(&self) -> PathBuf {
        self.folder.join(self.vendor.names[0])
    }

    /// Makes `command` find the stand-in before any real driver. Several may be applied.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
        let earlier = match command.get_envs().find(|(name, _)| *name == SEARCH_PATH) {
            Some((_, set)) => set.map(ToOwned::to_owned),
            None => env::var_os(SEARCH_PATH),
        };
        let mut path = self.folder.clone().into_os_string();
        if let Some(earlier) = earlier.filter(|earlier| !earlier.is_empty()) {
            path.push(":");
            path.push(earlier);
        }
        command.env(SEARCH_PATH, path).env(LIBRARY_VARIABLE, self.library())
    }

    /// A copy under `root` that does not export `symbol`, as an older library would not.
    pub fn without_symbol(&self, symbol: &str, root: &Path) -> io::Result<Self> {
        let file = self.export(root)?;
        let mut bytes = std::fs::read(&file)?;
        // The names that the loader searches are the file's first C strings.
        let name = format!("{symbol}\0").into_bytes();
        let at = bytes.windows(name.len()).position(|window| window == name).ok_or_else(|| {
            io::Error::new(ErrorKind::NotFound, format!("the stand-in has no {symbol}"))
        })?;
        bytes[at] = b'_';
        std::fs::write(&file, bytes)?;
        Ok(Self { vendor: self.vendor, folder: self.vendor.find_in(root)? })
    }

    /// Copies the stand-in under `root`, for `HEADROOM_STAND_IN_DIR`, and returns the copy's path.
    pub fn export(&self, root: &Path) -> io::Result<PathBuf> {
        let (folder, file) = (root.join(self.vendor.backend), "stand-in.so");
        self.vendor.link(&folder, Path::new(file))?;
        std::fs::copy(self.library(), folder.join(file))?;
        Ok(folder.join(file))
    }
}

impl Vendor {
    fn find_in(&self, root: &Path) -> io::Result<PathBuf> {
        let folder = std::path::absolute(root.join(self.backend))?;
        if !folder.join(self.names[0]).exists() {
            let message = format!("{} holds no stand-in for {}", root.display(), self.backend);
            return Err(io::Error::new(ErrorKind::NotFound, message));
        }
        Ok(folder)
    }

    /// The folder is below cargo's output folder, which cargo itself puts on the library path.
    fn build(&self) -> io::Result<PathBuf> {
        let library = self.compile()?;
        let folder = library.with_file_name("stand-in").join(self.backend);
        self.link(&folder, &Path::new("../..").join(library.file_name().unwrap_or_default()))?;
        Ok(folder)
    }

    fn compile(&self) -> io::Result<PathBuf> {
        let failed = |why: &dyn std::fmt::Display| {
            io::Error::other(format!("cargo could not build {}: {why}", self.package))
        };
        let output = Command::new(env::var_os("CARGO").unwrap_or_else(|| env!("CARGO").into()))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["build", "--quiet", "--message-format=json-render-diagnostics"])
            .args(["--profile", if cfg!(debug_assertions) { "dev" } else { "release" }])
            .args(["--package", self.package])
            .output()
            .map_err(|error| failed(&error))?;
        if !output.status.success() {
            return Err(failed(&String::from_utf8_lossy(&output.stderr)));
        }
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let mut messages = messages.map_while(Result::<serde_json::Value, _>::ok);
        let library = messages.find_map(|message| {
            let is_ours = message["target"]["name"] == self.package.replace('-', "_");
            let files = message["filenames"].as_array().filter(|_| is_ours)?;
            let mut files = files.iter().filter_map(|file| file.as_str());
            files.find(|file| file.ends_with(env::consts::DLL_SUFFIX)).map(PathBuf::from)
        });
        library.ok_or_else(|| failed(&"it made no shared library"))
    }

    /// Other processes may be making the same links.
    fn link(&self, folder: &Path, target: &Path) -> io::Result<()> {
        std::fs::create_dir_all(folder)?;
        self.names.iter().try_for_each(|name| {
            match std::os::unix::fs::symlink(target, folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
                linked => linked,
            }
        })
    }
}
