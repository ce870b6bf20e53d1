//! Backups: one file with a node's store, its unfinished jobs' payloads, and all the cluster's records.
//!
//! A running node streams it (`take`) in the layout of `file`. `restore` makes a state folder of it, and `fence` keeps
//! the restored node away from a cluster that has lived on.

mod fence;
mod file;
mod restore;
mod take;

pub use self::{
    fence::Fence,
    file::{BackupContents, copy_backup, is_backup},
    restore::{Restored, restore},
    take::Backups,
};
