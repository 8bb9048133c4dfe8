//! The GPU backend, in builds that have it and in those that do not.

use burnish_ir::DeviceKind;

pub use self::imp::*;

fn not_built(kind: DeviceKind) -> String {
    let kind = kind.name();
    format!(
        "the loaded runtime has no {kind} backend; install burnish-{kind}, which `./build.sh {kind}` \
         builds, and see `burnish info`"
    )
}

#[cfg(not(feature = "gpu"))]
mod imp {
    use std::path::PathBuf;

    use burnish_ir::{Backend, Device, DeviceKind};

    pub fn usable(_: DeviceKind, _software: bool) -> Vec<Device> {
        Vec::new()
    }

    pub fn missing(kind: DeviceKind) -> Vec<(String, String)> {
        vec![(kind.name().into(), super::not_built(kind))]
    }

    pub fn backend(device: Device) -> Result<&'static dyn Backend, String> {
        Err(super::not_built(device.kind))
    }

    pub fn started() -> Vec<&'static dyn Backend> {
        Vec::new()
    }

    pub fn kernel_cache() -> Option<PathBuf> {
        None
    }

    pub fn set_nvidia_folders(_: Vec<PathBuf>) {}

    pub fn warn(_: String) {}

    pub fn take_warning() -> Option<String> {
        None
    }
}

#[cfg(feature = "gpu")]
mod imp {
    use burnish_gpu::Adapter;
    pub use burnish_gpu::{
        cache_folder as kernel_cache, set_nvidia_folders, started, take_warning, warn,
    };
    use burnish_ir::{Backend, Device, DeviceKind};

    fn adapters(kind: DeviceKind) -> Result<&'static [Adapter], String> {
        let found = burnish_gpu::adapters(kind).ok_or_else(|| super::not_built(kind))?;
        found.as_deref().map_err(String::clone)
    }

    /// Each device of a kind, and why it has failed to start, if it has. This starts none.
    fn listed(
        kind: DeviceKind,
    ) -> impl Iterator<Item = (Device, &'static Adapter, Option<&'static str>)> {
        (0..)
            .zip(adapters(kind).unwrap_or_default())
            .map(move |(index, adapter)| (Device { kind, index }, adapter, adapter.failure()))
    }

    pub fn usable(kind: DeviceKind, software: bool) -> impl Iterator<Item = Device> {
        let wanted =
            listed(kind).filter(move |(_, a, failure)| a.software == software && failure.is_none());
        wanted.map(|(device, ..)| device)
    }

    pub fn missing(kind: DeviceKind) -> Vec<(String, String)> {
        let failed = listed(kind).filter_map(|(device, adapter, failure)| {
            Some((device.to_string(), format!("{}: {}", adapter.name, failure?)))
        });
        adapters(kind)
            .err()
            .map(|why| (kind.name().into(), why))
            .into_iter()
            .chain(failed)
            .collect()
    }

    pub fn backend(device: Device) -> Result<&'static dyn Backend, String> {
        let adapters = adapters(device.kind)?;
        let Some(adapter) = adapters.get(usize::from(device.index)) else {
            let last = Device { index: adapters.len() as u16 - 1, ..device };
            return Err(format!("the last such device is {last}; see bn.devices()"));
        };
        adapter
            .backend(device, crate::device::trials::run)
            .map_err(|why| format!("{}: {why}", adapter.name))
    }
}
