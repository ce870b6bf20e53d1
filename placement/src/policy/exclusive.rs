//! An exclusive job gets all the GPUs of its nodes. Caps count GPUs by class, so it has a class for each size of node.

use std::collections::BTreeSet;

use super::{
    Room,
    gpus::suits,
    nodes::{Node, allows, choose_nodes},
    terms::check_caps,
};
use crate::{
    Settings,
    model::{Class, Error, GpuNeeds},
};

/// Fewest GPUs first. A job whose nodes could only be of different sizes has one class, which takes what each has.
pub fn with_all_gpus(class: Class, settings: &Settings, nodes: &[Node]) -> Result<Vec<Class>, Error> {
    let asked = class.needs.gpus.clone().unwrap_or_default();
    if !class.needs.exclusive || asked.share_mib.is_some() {
        return Ok(vec![class]);
    }
    let is_able =
        |node: &Node| allows(settings, &class, *node) && Room::empty(node.0, node.1).fit(&class.needs).is_ok();
    let nodes: Vec<Node> = nodes.iter().copied().filter(is_able).collect();
    let sizes_of = |(_, machine): &Node| {
        let suitable = || machine.gpus.iter().filter(|gpu| suits(&asked, gpu));
        // A GPU that is out of service now must not keep the job off its node.
        [suitable().count() as u32, suitable().filter(|gpu| gpu.trouble.is_none()).count() as u32]
    };
    let sized = |count: u32| {
        let mut sized = Class { mixes_gpus: class.mixes_gpus || asked.count == 0, ..class.clone() };
        sized.needs.gpus = (count > 0).then(|| GpuNeeds { count, ..asked.clone() });
        sized.needs.all_gpus = Some(asked.count);
        sized
    };
    let has_nodes = |sized: &Class| {
        let able = nodes.iter().copied().filter(|(name, it)| Room::empty(name, it).fit(&sized.needs).is_ok());
        choose_nodes(settings, sized, able.collect(), |node| *node).is_some()
    };
    let sizes = BTreeSet::from_iter(nodes.iter().flat_map(sizes_of)).split_off(&asked.count);
    let mut classes: Vec<Class> = sizes.iter().copied().map(sized).filter(has_nodes).collect();
    if classes.is_empty() {
        let mut uneven = sized(sizes.first().copied().unwrap_or(asked.count));
        let mut counts = Vec::from_iter(nodes.iter().map(|node| sizes_of(node)[0]));
        counts.sort_unstable();
        uneven.needs.most_gpus = Some(counts.iter().rev().take(class.nodes as usize).sum());
        classes.push(uneven);
    }
    check_caps(&classes[0], settings).map_err(|error| error.within("--exclusive takes every GPU of a node"))?;
    classes.retain(|class| check_caps(class, settings).is_ok());
    Ok(classes)
}
