//! Finds the folders of a process's memory cgroups.

use std::path::{Component, Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroups};

use crate::cgroup::{Group, V1, V2};
use crate::fields::Fields;

/// The group of `process`, a folder such as `/proc/self`, and then its visible ancestors.
pub(crate) fn memory_groups(process: &Path) -> Vec<Group> {
    let memberships = std::fs::read(process.join("cgroup")).unwrap_or_default();
    let memberships = ProcessCGroups::from_buf_read(&memberships[..]).map_or(vec![], |all| all.0);
    // A machine may mount both versions, and then a controller is in version 2 only by default.
    let in_v1 = memberships.iter().find(|one| one.controllers.iter().any(|name| name == "memory"));
    let Some(own) = in_v1.or_else(|| memberships.iter().find(|one| one.hierarchy == 0)) else {
        return Vec::new();
    };
    let mountinfo = Fields::read(&process.join("mountinfo"));
    let mounts = mountinfo.lines().filter_map(|line| MountInfo::from_line(line).ok());
    let mounts = mounts.filter(|mount| match in_v1 {
        Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
        None => mount.fs_type == "cgroup2",
    });
    let views = mounts.map(|mount| (path_below(&mount, &own.pathname), mount.mount_point));
    let widest = views.max_by_key(|(below, _)| below.as_ref().map(|path| path.iter().count()));
    let Some((below, point)) = widest else { return Vec::new() };
    // A container may see its own group as the mount, under a name that does not match.
    let below = below.unwrap_or_default();
    let dialect = if in_v1.is_some() { &V1 } else { &V2 };
    let mut groups =
        Vec::from_iter(below.ancestors().map(|it| Group::new(point.join(it), dialect)));
    if let Some(outermost) = groups.last_mut() {
        outermost.inherit();
    }
    groups
}

/// The way from the mount point to the group named `own`, if the mount shows it.
fn path_below(mount: &MountInfo, own: &str) -> Option<PathBuf> {
    let (root, point) = (Path::new(&mount.root), &mount.mount_point);
    if let Ok(below) = Path::new(own).strip_prefix(root) {
        return point.join(below).is_dir().then(|| below.into());
    }
    // A cgroup namespace entered after the mount, as by enroot, hides the first names of the way.
    let hidden = root.components().filter(|&part| part == Component::ParentDir);
    let starts = hidden.fold(vec![point.clone()], |folders, _| {
        let entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    });
    let mut folders = starts.iter().map(|start| start.join(own.trim_start_matches('/')));
    let found = folders.find(|folder| holds_this_process(folder))?;
    Some(found.strip_prefix(point).ok()?.into())
}

fn holds_this_process(folder: &Path) -> bool {
    let id = std::process::id().to_string();
    Fields::read(&folder.join("cgroup.procs")).lines().any(|line| line == id)
}
