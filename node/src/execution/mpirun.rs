//! Has `mpirun` use all the nodes of a job that is not Slurm's. It is given a file of hosts, and a remote shell that
//! starts its daemons as steps.

use std::{
    fs,
    os::unix::{ffi::OsStringExt, fs::symlink},
    path::Path,
};

use peerq_api::REMOTE_SHELL;

use super::variables::Variables;

/// For Open MPI 4, Open MPI 5, MPICH and Intel MPI: the variables that name the file and the remote shell, and the one
/// that says which kind of launcher to use.
const FAMILIES: [(&str, &str, Option<&str>); 4] = [
    ("OMPI_MCA_orte_default_hostfile", "OMPI_MCA_plm_rsh_agent", None),
    ("PRTE_MCA_prte_default_hostfile", "PRTE_MCA_plm_ssh_agent", None),
    ("HYDRA_HOST_FILE", "HYDRA_LAUNCHER_EXEC", Some("HYDRA_LAUNCHER")),
    ("I_MPI_HYDRA_HOST_FILE", "I_MPI_HYDRA_BOOTSTRAP_EXEC", Some("I_MPI_HYDRA_BOOTSTRAP")),
];

/// MPICH takes only a program without arguments, so this binary needs another name.
pub fn link_remote_shell(state_dir: &Path) {
    let (link, partial) = (state_dir.join(REMOTE_SHELL), state_dir.join(REMOTE_SHELL).with_extension("new"));
    drop(fs::remove_file(&partial));
    let linked = std::env::current_exe().and_then(|binary| symlink(binary, &partial));
    if let Err(error) = linked.and_then(|()| fs::rename(&partial, &link)) {
        tracing::warn!("cannot make {}, so mpirun may not reach a job's other nodes: {error}", link.display());
    }
}

/// `several` has the state folder and the file of hosts. Without it, they are only taken out.
/// A family of which the user has chosen any variable is left alone.
pub fn add_variables(variables: &mut Variables, several: Option<(&Path, String)>, is_chosen: impl Fn(&str) -> bool) {
    for (hosts, shell, kind) in FAMILIES {
        if [hosts, shell].into_iter().chain(kind).any(&is_chosen) {
            continue;
        }
        let program = several.as_ref().map(|(dir, _)| dir.join(REMOTE_SHELL).into_os_string().into_vec());
        variables.of_job.extend(kind.map(|kind| (kind, several.as_ref().map(|_| b"rsh".to_vec()))));
        variables.of_job.extend([(hosts, None), (shell, program)]);
        variables.files.extend(several.as_ref().map(|(_, file)| (hosts.into(), file.clone())));
    }
}
