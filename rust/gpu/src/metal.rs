//! Metal, through CubeCL's own runtime for it.
//!
//! Through wgpu, kernels would be compiled with fast math, and a command buffer that has failed
//! would count as finished.

use crate::discovery::{Adapter, Found};

#[cfg(not(target_os = "macos"))]
pub fn find() -> Found<Vec<Adapter>> {
    Err("Metal needs macOS".into())
}

#[cfg(target_os = "macos")]
pub fn find() -> Found<Vec<Adapter>> {
    use cubecl_metal::{MetalRuntime, register_device};
    use cubecl_server::runtime::Runtime;
    use objc2_metal::{MTLDevice, MTLGPUFamily};

    use crate::device::Started;
    use crate::submissions::{LONG, SHORT};

    /// The first release with version 3.2 of the shading language, and with safe math.
    const FIRST_RELEASE: u32 = 15;

    let version = sysinfo::System::os_version().unwrap_or_default();
    let release = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if release.is_some_and(|release| release < FIRST_RELEASE) {
        return Err(format!("Metal needs macOS {FIRST_RELEASE} or later, and this is {version}"));
    }
    let mut devices = cubecl_metal::device::all_devices();
    devices.retain(|device| device.supportsFamily(MTLGPUFamily::Metal3));
    // Discrete cards come first.
    devices.sort_by_key(|device| device.hasUnifiedMemory());
    let mut adapters = Vec::new();
    for device in devices {
        let (name, largest_buffer) = (device.name().to_string(), device.maxBufferLength() as u64);
        let longest_submission = Some(if device.hasUnifiedMemory() { SHORT } else { LONG });
        let device = register_device(device);
        let start = move || {
            let client = MetalRuntime::client(&device);
            let memory = client.properties().memory.max_memory().unwrap_or(largest_buffer);
            // macOS caches compiled kernels by itself.
            Ok(Started { longest_submission, ..Started::new(client, memory, largest_buffer) })
        };
        adapters.push(Adapter::new(name, format!("macOS {version}"), false, start));
    }
    if adapters.is_empty() { Err("this Mac has no GPU with Metal 3".into()) } else { Ok(adapters) }
}
