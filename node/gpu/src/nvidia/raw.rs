//! The NVML calls that nvml-wrapper lacks or cuts short. All of this crate's unsafe code is here.

use std::{ffi::c_void, mem, ptr, sync::Arc, sync::mpsc::Sender};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};

use super::{card::Instance, health::Xid};

/// NVML's mark for an event that concerns no particular instance.
const NO_INSTANCE: u32 = u32::MAX;
const LINK_TO_SWITCH: u32 = 2;
/// Events beyond this many wait for the next round, so that a storm of them cannot pass for a hang.
const MAX_EVENTS: usize = 1024;

/// Whether the driver is too old to have the call.
pub fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

/// Falls back on an earlier version of a call that the driver lacks.
pub fn or_older<T>(newer: Result<T, NvmlError>, older: impl FnOnce() -> Result<T, NvmlError>) -> Result<T, NvmlError> {
    newer.or_else(|error| if is_missing(&error) { older() } else { Err(error) })
}

/// The total and the used bytes.
pub fn memory(device: &Device) -> Result<(u64, u64), NvmlError> {
    or_older(device.memory_info().map(|info| (info.total, info.used)), || {
        let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
        // SAFETY: the handle is live, and the structure is three integers, for which zero is valid.
        unsafe {
            let mut info = mem::zeroed();
            nvml_try(call(device.handle(), &raw mut info))?;
            Ok((info.total, info.used))
        }
    })
}

pub fn instance(device: &Device) -> Result<Instance, NvmlError> {
    let lib = device.nvml().lib();
    let gpu_id = nvml_sym(lib.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_id = nvml_sym(lib.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut instance = Instance { gpu: 0, compute: 0 };
    // SAFETY: the handle is live, and each call writes one unsigned int.
    unsafe {
        nvml_try(gpu_id(device.handle(), &mut instance.gpu))?;
        nvml_try(compute_id(device.handle(), &mut instance.compute))?;
    }
    Ok(instance)
}

/// The wrapper's `remote_device_type` has NVML write to a temporary, and so always answers "unknown".
pub fn leads_to_switch(device: &Device, link: u32) -> Result<bool, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut remote = 0;
    // SAFETY: the handle is live, and the call writes one enum value.
    nvml_try(unsafe { call(device.handle(), link, &mut remote) })?;
    Ok(remote == LINK_TO_SWITCH)
}

/// One card's queue of XID events. The wrapper's own drops the ids that say which MIG instance was hit.
pub struct Events {
    nvml: Arc<Nvml>,
    set: *mut c_void,
    card: String,
    xids: Sender<Xid>,
}

// SAFETY: an event set may be used from any thread, one at a time, and `Events` is not `Sync`.
unsafe impl Send for Events {}

impl Events {
    pub fn watch(nvml: Arc<Nvml>, device: &Device, card: &str, xids: Sender<Xid>) -> Result<Self, NvmlError> {
        let create = *nvml_sym(nvml.lib().nvmlEventSetCreate.as_ref())?;
        let register = *nvml_sym(nvml.lib().nvmlDeviceRegisterEvents.as_ref())?;
        let mut set = ptr::null_mut();
        // SAFETY: `nvml` keeps the library loaded, and the call writes one handle.
        nvml_try(unsafe { create(&mut set) })?;
        let events = Self { nvml, set: set.cast(), card: card.to_owned(), xids };
        // SAFETY: both handles are live.
        nvml_try(unsafe { register(device.handle(), EventTypes::CRITICAL_XID_ERROR.bits(), set) })?;
        Ok(events)
    }

    /// Passes on the events that have come since the last call.
    pub fn drain(&self) -> Result<(), NvmlError> {
        let wait = nvml_sym(self.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
        for _ in 0..MAX_EVENTS {
            // SAFETY: the set lives until `drop`, and an event is integers and a pointer, for which zero is valid.
            let (code, event) = unsafe {
                let mut event = mem::zeroed();
                // One millisecond, because NVIDIA's documents disagree on whether zero means forever.
                (wait(self.set.cast(), &raw mut event, 1), event)
            };
            match nvml_try(code) {
                Err(NvmlError::Timeout) => break,
                result => result?,
            }
            let id = |id| Some(id).filter(|id| *id != NO_INSTANCE);
            let xid = Xid {
                card: self.card.clone(),
                number: event.eventData,
                gpu_instance: id(event.gpuInstanceId),
                compute_instance: id(event.computeInstanceId),
            };
            if self.xids.send(xid).is_err() {
                break;
            }
        }
        Ok(())
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // A fault raised just before NVML starts again would otherwise never be heard of.
        if let Err(error) = self.drain() {
            tracing::debug!("cannot read the last events of {}: {error}", self.card);
        }
        if let Ok(free) = &self.nvml.lib().nvmlEventSetFree {
            // SAFETY: the set came from this library, which is still open, and is freed only here.
            unsafe { free(self.set.cast()) };
        }
    }
}
