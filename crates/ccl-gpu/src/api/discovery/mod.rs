//! Finds a vendor's library: at the path that the user gives, among the libraries already loaded,
//! by soname, or in the usual folders, in that order.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ccl_core::{Error, ErrorKind, Result};
use itertools::Itertools;

use crate::api::shared_object::SharedObject;

/// The names and places under which one library may be found.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    /// The name of the library in error messages.
    pub name: &'static str,
    /// The environment variable that gives the library's file or folder.
    pub variable: Option<&'static str>,
    /// The library's file names, in order of preference.
    pub sonames: &'static [&'static str],
    /// A symbol that every version of the library exports.
    pub marker: &'static str,
    /// The folders where the library is usually installed, or `None` if only the system's loader
    /// should look for it.
    pub folders: Option<Folders>,
    /// The advice in the error for a missing library.
    pub advice: &'static str,
}

/// The folders in which a vendor's libraries are usually installed.
#[derive(Clone, Copy, Debug)]
pub struct Folders {
    /// The environment variables that give the root of the toolkit.
    pub root_variables: &'static [&'static str],
    /// The toolkit's default root.
    pub root: &'static str,
    /// The folders of the vendor's wheels, relative to Python's `site-packages`.
    pub wheels: &'static [&'static str],
}

impl Search {
    /// Loads the library. If `explicit` or the variable gives a place, no other is tried.
    pub fn load(&self, explicit: Option<&Path>) -> Result<SharedObject> {
        self.load_in(explicit, &|name| std::env::var_os(name))
    }

    /// Returns whether the library is found, or the user has said where it is.
    pub(crate) fn is_installed(&self) -> bool {
        let chosen = self.variable.and_then(std::env::var_os).map(trimmed);
        chosen.is_some_and(|path| !path.is_empty()) || self.load(None).is_ok()
    }

    /// Loads the library as [`load`](Self::load) does, but reads variables from `env`.
    pub fn load_in(&self, explicit: Option<&Path>, env: Environment<'_>) -> Result<SharedObject> {
        let env = &|name: &str| env(name).map(trimmed).filter(|value| !value.is_empty());
        if let Some(path) = explicit {
            return self.load_chosen(path, "the path given");
        }
        if let Some((name, path)) = self.variable.and_then(|name| Some((name, env(name)?))) {
            return self.load_chosen(path.as_ref(), name);
        }
        let loaded = |soname: &&str| SharedObject::already_loaded(soname.as_ref(), self.marker);
        if let Some(object) = self.sonames.iter().find_map(loaded) {
            return object;
        }
        let folders = self.folders.map(|folders| folders.list(env)).unwrap_or_default();
        let sonames = self.sonames.iter().map(PathBuf::from);
        let behind = self.folders.map(|_| loader_folders(env)).unwrap_or_default();
        let files = behind.iter().chain(&folders).flat_map(|folder| self.files_in(folder));
        self.first_of(sonames.chain(files)).map_err(|mut tried| {
            if !folders.is_empty() {
                let folders = folders.iter().map(|path| path.display()).join(", ");
                tried += &format!("; also looked in {folders}");
            }
            let Self { name, advice, .. } = self;
            let set = self.variable.map(|name| format!(", or set {name} to its path"));
            let set = set.unwrap_or_default();
            unavailable(format!("{name} was not found: {advice}{set} (tried {tried})"))
        })
    }

    /// Loads the file or folder that the user named in `source`.
    fn load_chosen(&self, path: &Path, source: &str) -> Result<SharedObject> {
        let found = if path.is_dir() {
            self.first_of(self.sonames.iter().map(|soname| path.join(soname)))
        } else if path.exists() {
            // The loader would take a bare file name for a soname.
            SharedObject::open(&Path::new(".").join(path), self.marker)
        } else {
            SharedObject::open(path, self.marker)
        };
        found.map_err(|why| unavailable(format!("cannot load {} from {source}: {why}", self.name)))
    }

    fn files_in(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        self.sonames.iter().map(|soname| folder.join(soname)).filter(|file| file.exists())
    }

    /// Loads the first of `names` that can be loaded, or returns the reason why each cannot.
    fn first_of(&self, names: impl Iterator<Item = PathBuf>) -> Result<SharedObject, String> {
        let mut reasons = Vec::new();
        for name in names {
            let path = name.display().to_string();
            match SharedObject::open(&name, self.marker) {
                Ok(object) => return Ok(object),
                Err(why) if why.starts_with(&format!("{path}: cannot open")) && !name.exists() => {
                    reasons.push(path);
                }
                Err(why) if why.starts_with(&path) => reasons.push(why),
                Err(why) => reasons.push(format!("{path}: {why}")),
            }
        }
        Err(format!("{}, without success", reasons.join(", ")))
    }
}

/// A function that returns the value of an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

impl Folders {
    /// Lists the toolkit's folders, then conda's, then the wheels of each Python installation that
    /// the environment points to.
    fn list(&self, env: Environment<'_>) -> Vec<PathBuf> {
        let path = |name: &str| env(name).map(PathBuf::from);
        let paths = |name| std::env::split_paths(&env(name).unwrap_or_default()).collect_vec();

        let roots = self.root_variables.iter().filter_map(|name| path(name));
        let roots = roots.chain([self.root.into()]);
        let toolkit = roots.flat_map(|root| [root.join("lib64"), root.join("lib")]);
        let conda = path("CONDA_PREFIX").map(|prefix| prefix.join("lib"));

        let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path))
            .chain(path("HOME").map(|home| home.join(".local")))
            .chain(paths("PATH").into_iter().filter_map(|bin| bin.parent().map(Into::into)));
        let sites = paths("PYTHONPATH").into_iter().chain(prefixes.flat_map(site_packages));
        let wheels = sites.flat_map(|site| self.wheels.iter().map(move |wheel| site.join(wheel)));

        // Code is never loaded from wherever the program happens to be run.
        toolkit.chain(conda).chain(wheels).filter(|folder| folder.is_absolute()).unique().collect()
    }
}

/// Lists the folders that the system's loader searches. The loader stops at the first file with a
/// soname, which may be our own `libccl_nccl.so`, so the others have to be tried by hand.
fn loader_folders(env: Environment<'_>) -> Vec<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let system = ["/usr/local/lib", &multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    let listed = env("LD_LIBRARY_PATH").unwrap_or_default();
    std::env::split_paths(&listed).filter(|folder| folder.is_absolute()).chain(system).collect()
}

fn site_packages(prefix: PathBuf) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let sites_of = |python: PathBuf| ["site-packages", "dist-packages"].map(|it| python.join(it));
    pythons.flat_map(|it| sites_of(it.path())).filter(|site| site.is_dir()).sorted().collect()
}

fn trimmed(value: OsString) -> OsString {
    value.to_str().map(|text| text.trim().into()).unwrap_or(value)
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

#[cfg(test)]
mod tests;
