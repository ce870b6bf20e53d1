//! Cores and memory that a job leaves to the default depend on its node, but caps count them by class. So under such a
//! cap a class says the most that it may be given.

use super::{
    Caps, Resource, Room,
    nodes::{Node, allows},
    terms::check_caps,
};
use crate::{
    Settings,
    model::{Class, Error, Needs},
};

/// A class that is over a cap on too many of its nodes is left out, unless that leaves none.
pub fn with_most_sizes(classes: Vec<Class>, settings: &Settings, nodes: &[Node]) -> Result<Vec<Class>, Error> {
    let (sized, refused): (Vec<_>, Vec<_>) =
        classes.into_iter().map(|class| with_most_size(class, settings, nodes)).partition(Result::is_ok);
    if sized.is_empty() { refused } else { sized }.into_iter().collect()
}

fn with_most_size(class: Class, settings: &Settings, nodes: &[Node]) -> Result<Class, Error> {
    if !Caps::unused(settings).on(&class).any(|cap| matches!(cap.resource, Resource::Cpus | Resource::Memory)) {
        return Ok(class);
    }
    let sized = |size| Class { needs: Needs { most_size: Some(size), ..class.needs.clone() }, ..class.clone() };
    let rooms = nodes.iter().filter(|node| allows(settings, &class, **node)).map(|(name, it)| Room::empty(name, it));
    let sizes = rooms.filter(|room| room.fit(&class.needs).is_ok()).map(|room| room.size(&class.needs));
    let (within, over): (Vec<_>, Vec<_>) = sizes.partition(|size| check_caps(&sized(*size), settings).is_ok());
    if let Some(least) = over.into_iter().min().filter(|_| within.len() < class.nodes as usize) {
        check_caps(&sized(least), settings)?;
    }
    let most = within.into_iter().reduce(|one, other| (one.0.max(other.0), one.1.max(other.1)));
    Ok(most.map(sized).unwrap_or(class))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{EVERY, Rule, RuleKind},
        testing::{gpus, machine, settings},
    };

    #[test]
    fn a_default_size_counts_as_the_largest_that_the_cap_allows() {
        let (small, large) = (machine(4, &["a100"]), machine(16, &["a100"]));
        let nodes = [("small", &small), ("large", &large)];
        let check = |max_cpus| {
            let settings = settings([(RuleKind::User, EVERY, Rule { max_cpus, ..Rule::default() })]);
            let class = with_most_size(Class { needs: gpus(1, &[]), ..Class::default() }, &settings, &nodes)?;
            Ok((Resource::Cpus.of(&class), nodes.map(|(name, it)| Room::empty(name, it).fit(&class.needs).is_ok())))
        };
        assert_eq!([check(Some(20)), check(Some(15))], [Ok((16, [true, true])), Ok((4, [true, false]))]);
        assert!(check(Some(3)).is_err_and(|error: Error| error.cause.contains("it needs 4 cores")));
    }
}
