//! Which cards NVLink joins.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::{card::Card, raw};
use crate::{PciAddress, Sources};

/// Twice the 18 in the bindings, for newer cards. NVML refuses a link number past the last.
const MAX_LINKS: u32 = 36;

/// Where a card's active links lead.
#[derive(Clone, Default)]
pub struct Links {
    direct: Vec<PciAddress>,
    switched: bool,
}

impl Links {
    /// A link that cannot be read counts as down, which costs only a preference in placement.
    pub fn read(device: &Device, sources: &Sources) -> Self {
        let mut links = Self::default();
        for number in 0..MAX_LINKS {
            let link = device.link_wrapper_for(number);
            match link.is_active() {
                Ok(true) => {}
                Err(NvmlError::InvalidArg) => break,
                Ok(false) | Err(_) => continue,
            }
            let remote = link.remote_pci_info().ok().and_then(|info| PciAddress::parse(&info.bus_id));
            // Older drivers cannot say what is at the far end, but the bus can.
            let switched = raw::leads_to_switch(device, number)
                .unwrap_or_else(|_| remote.is_some_and(|remote| remote.is_nvswitch(sources)));
            if switched {
                links.switched = true;
            } else {
                links.direct.extend(remote);
            }
        }
        links
    }
}

/// The switches of one machine form one fabric. MIG mode turns a card's links off.
pub fn joined(a: &Card, b: &Card) -> bool {
    let direct = a.links.direct.contains(&b.pci) || b.links.direct.contains(&a.pci);
    a.uuid != b.uuid && !a.mig && !b.mig && (direct || (a.links.switched && b.links.switched))
}
