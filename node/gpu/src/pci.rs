//! PCI addresses, and what sysfs says about the devices at them.

use std::{fmt, path::PathBuf};

use crate::{Sources, files};

/// Orders as the bus does, and prints as sysfs does: `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Also takes NVML's form, which has capitals and a domain of eight digits.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        let domain = u32::from_str_radix(domain, 16).ok()?;
        Some(Self { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
    }

    fn folder(self, sources: &Sources) -> PathBuf {
        sources.sys.join(format!("bus/pci/devices/{self}"))
    }

    /// The kernel writes -1 where it does not know, which reads as `None`.
    pub(crate) fn numa_node(self, sources: &Sources) -> Option<u32> {
        files::number(self.folder(sources).join("numa_node"))
    }

    /// An NVSwitch shows on the bus as an NVIDIA bridge.
    pub(crate) fn is_nvswitch(self, sources: &Sources) -> bool {
        is_nvidia(self.folder(sources), "0x0680")
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// Whether the bus holds an NVIDIA display or 3D controller, driver or no driver.
pub fn has_nvidia_gpu(sources: &Sources) -> bool {
    let devices = sources.sys.join("bus/pci/devices");
    files::names(&devices).unwrap_or_default().iter().any(|name| is_nvidia(devices.join(name), "0x03"))
}

fn is_nvidia(device: PathBuf, class_prefix: &str) -> bool {
    files::text(device.join("vendor")).is_some_and(|vendor| vendor == "0x10de")
        && files::text(device.join("class")).is_some_and(|class| class.starts_with(class_prefix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn both_spellings_of_an_address_parse(domain: u32, bus: u8, device in 0..32u8, function in 0..8u8) {
            let address = PciAddress { domain, bus, device, function };
            prop_assert_eq!(PciAddress::parse(&address.to_string()), Some(address));
            prop_assert_eq!(PciAddress::parse(&format!("{domain:08X}:{bus:02X}:{device:02X}.{function}")), Some(address));
        }

        #[test]
        fn whatever_parses_prints_as_itself(text in "[0-9a-gé+]{0,9}:[0-9a-g]{0,3}[:.][0-9a-g]{0,2}[:.][0-9]?") {
            if let Some(address) = PciAddress::parse(&text) {
                prop_assert_eq!(PciAddress::parse(&address.to_string()), Some(address));
            }
        }
    }
}
