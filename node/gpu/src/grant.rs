//! Turns the GPUs granted to a job into its environment and its fence.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{Gpu, Vendor};

/// The variables that show a job the GPUs whose UUIDs are in `granted`, in the order of `all`.
///
/// `others_denied` says whether [`denied_files`] is enforced. The runtimes count only the GPUs that they can open,
/// so a fenced job's start from 0 and an unfenced job's are the real numbers. UUIDs crash some programs, so they
/// appear only for MIG instances and where the real numbers are uncertain. Declared GPUs count as NVIDIA ones and
/// are numbered after those found. A UUID that is not in `all` grants nothing.
pub fn visible_devices(all: &[Gpu], granted: &[impl AsRef<str>], others_denied: bool) -> Vec<(String, String)> {
    let (amd, cuda): (Vec<&Gpu>, Vec<&Gpu>) =
        all.iter().filter(|gpu| is_granted(gpu, granted)).partition(|gpu| gpu.vendor == Vendor::Amd);
    let names = |gpus: &[&Gpu]| {
        let numbers: Option<Vec<usize>> = if gpus.iter().any(|gpu| gpu.mig_parent.is_some()) {
            None
        } else if others_denied {
            Some((0..gpus.len()).collect())
        } else {
            gpus.iter().map(|gpu| real_number(all, gpu)).collect()
        };
        numbers.map_or_else(|| list(gpus.iter().map(|gpu| &gpu.uuid)), list)
    };

    let mut variables = Vec::new();
    let mut set = |name: &str, value: String| variables.push((name.to_owned(), value));
    // HIP obeys CUDA's variable too, where an empty value would hide the job's AMD GPUs.
    let sets_cuda = amd.is_empty() || all.iter().any(|gpu| gpu.vendor != Vendor::Amd);
    if sets_cuda {
        set("CUDA_VISIBLE_DEVICES", names(&cuda));
    }
    if !cuda.is_empty() {
        set("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned());
    }
    if all.iter().any(|gpu| gpu.vendor == Vendor::Amd) {
        set("ROCR_VISIBLE_DEVICES", names(&amd));
    }
    if sets_cuda && !amd.is_empty() {
        // This one overrides CUDA's, and counts within what ROCr lets through.
        set("HIP_VISIBLE_DEVICES", list(0..amd.len()));
    }
    variables
}

/// The device files that a job must not open, sorted: those of every GPU, less those that a granted one needs.
pub fn denied_files(all: &[Gpu], granted: &[impl AsRef<str>]) -> Vec<PathBuf> {
    let needed: BTreeSet<_> = all.iter().filter(|gpu| is_granted(gpu, granted)).flat_map(Gpu::files).collect();
    let every: BTreeSet<_> = all.iter().flat_map(Gpu::files).collect();
    every.difference(&needed).map(|file| (*file).clone()).collect()
}

fn is_granted(gpu: &Gpu, granted: &[impl AsRef<str>]) -> bool {
    granted.iter().any(|uuid| uuid.as_ref() == gpu.uuid)
}

fn real_number(all: &[Gpu], gpu: &Gpu) -> Option<usize> {
    if gpu.vendor != Vendor::Declared {
        return gpu.number.map(|number| number as usize);
    }
    let of = |vendor| all.iter().filter(move |other| other.vendor == vendor);
    let found: BTreeSet<_> = of(Vendor::Nvidia).map(|other| other.mig_parent.as_ref().unwrap_or(&other.uuid)).collect();
    Some(found.len() + of(Vendor::Declared).position(|other| other.uuid == gpu.uuid)?)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(uuid: &str) -> Gpu {
        Gpu::declared(uuid, "A100", 1024, vec![uuid.into()])
    }

    fn found(uuid: &str, vendor: Vendor, number: Option<u32>) -> Gpu {
        Gpu { vendor, number, ..declared(uuid) }
    }

    fn instance(uuid: &str) -> Gpu {
        Gpu { mig_parent: Some("p".into()), shared_files: vec!["p".into()], ..found(uuid, Vendor::Nvidia, None) }
    }

    #[track_caller]
    fn check(all: &[Gpu], granted: &[&str], others_denied: bool, expected: &str) {
        let variables = visible_devices(all, granted, others_denied);
        let shown: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(shown.join(" ").replace("_VISIBLE_DEVICES", "").replace("CUDA_DEVICE_ORDER=", ""), expected);
    }

    #[test]
    fn numbers_start_from_zero_only_behind_a_fence() {
        let all = [instance("m0"), instance("m1"), found("a", Vendor::Nvidia, Some(1)), declared("b"), declared("c")];
        check(&all, &["c", "a"], true, "CUDA=0,1 PCI_BUS_ID");
        check(&all, &["c", "a"], false, "CUDA=1,3 PCI_BUS_ID");
        check(&all[3..], &["c"], false, "CUDA=1 PCI_BUS_ID");
    }

    #[test]
    fn instances_and_uncertain_numbers_go_by_uuid() {
        let all = [instance("m0"), instance("m1"), found("a", Vendor::Nvidia, None)];
        check(&all, &["m1"], true, "CUDA=m1 PCI_BUS_ID");
        check(&all, &["a", "m0"], true, "CUDA=m0,a PCI_BUS_ID");
        check(&all, &["a"], false, "CUDA=a PCI_BUS_ID");
        check(&all, &["a"], true, "CUDA=0 PCI_BUS_ID");
    }

    #[test]
    fn a_job_without_gpus_sees_none() {
        check(&[], &[], false, "CUDA=");
        check(&[declared("a")], &["gone"], true, "CUDA=");
        check(&[found("x", Vendor::Amd, Some(0))], &[], false, "CUDA= ROCR=");
    }

    #[test]
    fn cudas_variable_never_hides_amd_gpus() {
        let all =
            [found("a", Vendor::Nvidia, Some(0)), found("x", Vendor::Amd, Some(0)), found("y", Vendor::Amd, Some(1))];
        check(&all[1..], &["y"], false, "ROCR=1");
        check(&all[1..], &["y"], true, "ROCR=0");
        check(&all, &["y"], false, "CUDA= ROCR=1 HIP=0");
        check(&all, &["a"], false, "CUDA=0 PCI_BUS_ID ROCR=");
    }

    #[test]
    fn a_shared_file_is_denied_unless_a_granted_instance_needs_it() {
        let all = [instance("m0"), instance("m1"), declared("a")];
        assert_eq!(denied_files(&all, &["m0"]), ["a", "m1"].map(PathBuf::from));
        assert_eq!(denied_files(&all, &["a"]), ["m0", "m1", "p"].map(PathBuf::from));
        assert_eq!(denied_files(&all, &[""; 0]), ["a", "m0", "m1", "p"].map(PathBuf::from));
    }
}
