//! Compiled kernels, the verdicts on fast paths and the winners of timings, on disk.
//!
//! Each is one file, which appears whole or not at all and carries a checksum. So processes can
//! share the folder, and whatever is wrong with it only costs a compilation.

use std::hash::Hash;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cubecl_common::hash::StableHasher;
use cubecl_server::compiler::build_id_hash;

/// The kernels of another build are removed once none has been added for this long.
const STALE: Duration = Duration::from_secs(30 * 24 * 3600);
const PREFIX: &str = "kernels-";

/// A key and a value of CubeCL's store.
pub type Entry = (Vec<u8>, Vec<u8>);

/// `BURNISH_CACHE_DIR`, or else our folder among the user's caches.
pub fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("BURNISH_CACHE_DIR").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("burnish")))
}

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    target: u128,
}

impl Cache {
    /// In the folder `root`. `target` stands for all that an entry depends on, bar its own key and
    /// this build.
    pub fn new(root: Option<PathBuf>, target: impl Hash) -> Option<Cache> {
        let build = StableHasher::hash_one(&(env!("CARGO_PKG_VERSION"), build_id_hash()));
        let root = std::path::absolute(root?).ok()?;
        let folder = root.join(format!("{PREFIX}{build:032x}"));
        remove_stale(&root, &folder);
        Some(Cache { folder, target: StableHasher::hash_one(&target) })
    }

    fn name(&self, kernel: impl Hash) -> String {
        format!("{:032x}", StableHasher::hash_one(&(self.target, kernel)))
    }

    /// A file is the checksum of its name and of the rest, the key's length, the key and the value.
    pub fn read(&self, kernel: impl Hash) -> Option<Entry> {
        let name = self.name(kernel);
        let bytes = std::fs::read(self.folder.join(&name)).ok()?;
        let (checksum, rest) = bytes.split_first_chunk()?;
        if u128::from_le_bytes(*checksum) != StableHasher::hash_one(&(name, rest)) {
            return None;
        }
        let (len, rest) = rest.split_first_chunk()?;
        let (key, value) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        Some((key.to_vec(), value.to_vec()))
    }

    pub fn write(&self, kernel: impl Hash, (key, value): &Entry) -> std::io::Result<()> {
        let name = self.name(kernel);
        let rest = [&(key.len() as u64).to_le_bytes()[..], key, value].concat();
        let checksum = StableHasher::hash_one(&(&name, &rest)).to_le_bytes();
        write_whole(&self.folder.join(name), &[&checksum[..], &rest].concat())
    }
}

/// Makes a file, and its folder. No other process sees a part of it.
pub fn write_whole(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the path is absolute");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

fn remove_stale(root: &Path, current: &Path) {
    for entry in root.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let build = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        let is_ours = build.is_some_and(|b| b.len() == 32 && u128::from_str_radix(b, 16).is_ok());
        let age = entry.metadata().and_then(|about| about.modified()).map(|time| time.elapsed());
        if is_ours && entry.path() != current && matches!(age, Ok(Ok(age)) if age > STALE) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
