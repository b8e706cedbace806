//! How much memory this process may use.

use anyhow::Context;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The container's limit in bytes, or else all that the machine has.
pub fn limit() -> anyhow::Result<u64> {
    let (mut system, pid) = (
        System::new().context("cannot find out how much memory there is")?,
        sysinfo::Pid::from_u32(std::process::id()),
    );
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let container = system.process(pid).and_then(|process| process.cgroup_limits());
    Ok(container.map_or(system.total_memory(), |limits| limits.total_memory))
}
