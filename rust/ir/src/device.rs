//! Names of devices.

use std::{fmt, str::FromStr};

use crate::{Error, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceKind {
    Cpu,
    Cuda,
    Vulkan,
    Metal,
}

impl DeviceKind {
    pub const ALL: [DeviceKind; 4] = [Self::Cpu, Self::Cuda, Self::Vulkan, Self::Metal];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
        }
    }
}

/// A place where tensors live. It need not exist on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    pub kind: DeviceKind,
    pub index: u16,
}

impl Device {
    pub const CPU: Device = Device { kind: DeviceKind::Cpu, index: 0 };
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Device::CPU {
            f.write_str("cpu")
        } else {
            write!(f, "{}:{}", self.kind.name(), self.index)
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device, Error> {
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        let kind = DeviceKind::ALL.into_iter().find(|kind| kind.name() == name);
        kind.zip(index.parse().ok()).map(|(kind, index)| Device { kind, index }).ok_or_else(|| {
            error!(
                Device,
                "{text:?} names no device; expected cpu, cuda:N, vulkan:N or metal:N";
                device = text.to_owned()
            )
        })
    }
}
