//! Vulkan, which CubeCL reaches through wgpu.

use std::sync::Arc;

use cubecl_core::prelude::Client;
use cubecl_environment::future::block_on;
use cubecl_environment::persistence::Namespace;
use cubecl_server::runtime::Runtime;
use cubecl_wgpu::wgpu::{self, AdapterInfo, DeviceType};
use cubecl_wgpu::{
    AutoCompiler, AutoGraphicsApi, RuntimeOptions, WgpuBackend, WgpuDevice, WgpuDeviceKind,
    WgpuRuntime,
};

use crate::device::Started;
use crate::discovery::{Adapter, Found};
use crate::loss::Loss;
use crate::submissions::{LONG, SHORT};

/// Names a device by its place among those of its type.
type Namer = fn(usize) -> WgpuDeviceKind;

/// From the best.
const TYPES: [(DeviceType, Namer); 5] = [
    (DeviceType::DiscreteGpu, WgpuDeviceKind::DiscreteGpu),
    (DeviceType::IntegratedGpu, WgpuDeviceKind::IntegratedGpu),
    (DeviceType::VirtualGpu, WgpuDeviceKind::VirtualGpu),
    (DeviceType::Other, WgpuDeviceKind::Other),
    (DeviceType::Cpu, |_| WgpuDeviceKind::Cpu),
];

pub fn find() -> Found<Vec<Adapter>> {
    let backends = wgpu::Backends::VULKAN;
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor { backends, ..descriptor });
    let listed = block_on(instance.enumerate_adapters(backends));

    let (mut adapters, mut refused) = (Vec::new(), None);
    for (device_type, identify) in TYPES {
        let of_type = listed.iter().filter(|found| found.get_info().device_type == device_type);
        // CubeCL can name only the first software device.
        let most = if device_type == DeviceType::Cpu { 1 } else { usize::MAX };
        for (index, found) in of_type.enumerate().take(most) {
            let AdapterInfo { name, driver, driver_info, .. } = found.get_info();
            if !found.features().contains(wgpu::Features::SHADER_INT64) {
                refused = Some(format!("{name} has no 64-bit integers; a newer driver may"));
                continue;
            }
            let device = WgpuDevice::new(identify(index)).on(WgpuBackend::Vulkan);
            let driver = format!("{driver} {driver_info}").trim().to_owned();
            let software = device_type == DeviceType::Cpu;
            adapters.push(Adapter::new(name, driver, software, move || start(&device)));
        }
    }
    if adapters.is_empty() { Err(refused.unwrap_or_else(absence)) } else { Ok(adapters) }
}

fn absence() -> String {
    let loader = if cfg!(windows) { "vulkan-1.dll" } else { "libvulkan.so.1" };
    // SAFETY: this is the system's own library, which wgpu has just tried to load too.
    match unsafe { libloading::Library::new(loader) } {
        Ok(_) => {
            "no Vulkan driver lists a device; install your GPU's driver, on Linux from its vendor \
             or as mesa-vulkan-drivers"
                .into()
        }
        Err(_) => format!(
            "the Vulkan loader, {loader}, was not found; install your GPU's driver, and on Linux \
             the package libvulkan1 or vulkan-loader"
        ),
    }
}

/// Takes the place of CubeCL's own callbacks, which cannot end a wait.
fn watch(device: &wgpu::Device) -> Loss {
    let loss = Loss::default();
    let (told, asked) = (loss.clone(), loss.clone());
    device.set_device_lost_callback(move |_, message| told.set(message));
    device.on_uncaptured_error(Arc::new(move |error| {
        assert!(asked.cause().is_some(), "wgpu error: {error}");
    }));
    loss
}

fn start(device: &WgpuDevice) -> Found<Started> {
    let options = RuntimeOptions::try_default().map_err(|error| error.to_string())?;
    let setup = cubecl_wgpu::try_init_setup::<AutoGraphicsApi>(device, options)
        .map_err(|error| format!("{error}; check the driver's installation"))?;
    let client = WgpuRuntime::<AutoCompiler>::client(device);
    if client.name() == "wgpu<wgsl>" {
        return Err("its driver lacks Vulkan 1.2's buffer addresses or memory model; a newer \
            driver may have them"
            .into());
    }
    let properties = client.properties();
    // A driver may work out addresses within a buffer in 32 bits.
    let largest_buffer = setup.adapter.limits().max_buffer_size.min(1 << 32);
    let memory = properties.memory.max_memory().unwrap_or(largest_buffer);
    let store = Some(Namespace::scoped("vulkan", &properties.identity.fingerprint));
    let loss = watch(&setup.device);
    let (device_type, queue) = (setup.adapter.get_info().device_type, setup.queue);
    // On an integrated GPU, CubeCL writes straight into mapped memory whenever the queue is idle. That
    // would overtake an earlier write which wgpu still holds back for the next submission.
    let submit = move |client: &Client| {
        let _ = client.flush();
        queue.submit([]);
    };
    Ok(Started {
        longest_submission: Some(if device_type == DeviceType::DiscreteGpu { LONG } else { SHORT }),
        after_write: (device_type == DeviceType::IntegratedGpu).then(|| Box::new(submit) as _),
        has_graphs: true,
        store,
        loss,
        ..Started::new(client, memory, largest_buffer)
    })
}
