//! A resource that a site of PBS or LSF defined for itself, such as `interconnect=hdr`. The nearest thing is a feature.

use peerq_model::{Error, Result, limits};

use super::job::JobSpec;

#[derive(PartialEq)]
pub struct SiteResource {
    name: String,
    value: String,
}

impl SiteResource {
    /// The features that could stand for it, the most exact first.
    fn features(&self) -> Vec<String> {
        let Self { name, value } = self;
        let is_amount = value.starts_with(|it: char| it.is_ascii_digit());
        let short = match &**value {
            "false" | "f" | "no" | "n" | "0" => None,
            "" | "true" | "t" | "yes" | "y" => Some(name),
            _ => Some(if is_amount { name } else { value }),
        };
        [format!("{name}={value}"), format!("{name}_{value}")].into_iter().chain(short.cloned()).collect()
    }
}

impl JobSpec {
    /// A later value of a resource replaces an earlier one.
    pub fn want_site_resource(&mut self, name: &str, value: &str) -> Result<()> {
        let (name, value) = (name.trim().to_lowercase(), value.trim().to_lowercase());
        if name.is_empty() {
            return Err(Error::invalid("write a resource as NAME=value"));
        }
        self.site_resources.retain(|earlier| earlier.name != name);
        if self.site_resources.len() >= limits::FEATURES {
            return Err(Error::invalid(format!("ask for at most {} resources of the site's own", limits::FEATURES)));
        }
        self.site_resources.push(SiteResource { name, value });
        Ok(())
    }

    /// Requires each site resource that is among `known`, the features of the cluster's nodes, and warns of the rest.
    pub fn settle_site_resources(&mut self, known: &[String]) {
        for resource in std::mem::take(&mut self.site_resources) {
            let mut features = resource.features();
            if let Some(found) = features.iter().find(|one| known.iter().any(|it| it.eq_ignore_ascii_case(one))) {
                self.require_feature(found);
                continue;
            }
            let (SiteResource { name, value }, feature) = (resource, features.pop().unwrap_or_default());
            let written = if value.is_empty() { name } else { format!("{name}={value}") };
            self.diagnostics.warn(format!("{written} has no effect, as no node has the feature {feature}"));
        }
    }

    /// Adds it to each of the lists of which a node must have one.
    pub fn require_feature(&mut self, feature: &str) {
        let choices = &mut self.class().needs.features;
        choices.resize(choices.len().max(1), Vec::new());
        choices.iter_mut().for_each(|all| all.push(feature.into()));
    }
}
