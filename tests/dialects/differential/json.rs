//! `--json`, key by key.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Twins;

impl Twins {
    /// Every key of Peerq's must be one of Slurm's, with a value of the same type. Those in `alike`, and all beneath
    /// them, must have the same values. Keys are paths beneath the document's list, such as `time.limit`.
    pub(super) fn agree_in_json(&self, line: &str, list: &str, alike: &str) {
        let [slurms, ours] = self.run(line).map(|text| {
            let document: Value = serde_json::Deserializer::from_str(&text).into_iter().next().unwrap().expect(line);
            assert!(document["errors"] == Value::Array(Vec::new()) && document["meta"]["slurm"].is_object(), "{line}");
            let mut leaves = BTreeMap::new();
            flatten(&document[list], String::new(), &mut leaves);
            leaves
        });
        let is_under = |path: &str, key: &str| {
            let names: Vec<&str> = path.split('.').filter(|name| name.parse::<u32>().is_err()).collect();
            (names.join(".") + ".").starts_with(&format!(".{key}."))
        };
        let unused = alike.split_whitespace().find(|key| !ours.keys().any(|path| is_under(path, key)));
        let mut faults = unused.map(|key| format!("{key} is missing here\n")).unwrap_or_default();
        for path in ours.keys().chain(slurms.keys().filter(|path| !ours.contains_key(*path))) {
            let (theirs, own) = (slurms.get(path), ours.get(path));
            let is_fault = match (alike.split_whitespace().any(|key| is_under(path, key)), own) {
                (true, _) => theirs != own,
                (false, None) => false,
                // Which entries a list has is a matter of its value.
                (false, Some(_)) if theirs.is_none() => {
                    path.split('.').skip(2).all(|name| name.parse::<u32>().is_err())
                }
                (false, Some(own)) => theirs.map(std::mem::discriminant) != Some(std::mem::discriminant(own)),
            };
            if is_fault {
                faults += &format!("{path}: {theirs:?} in Slurm, {own:?} here\n");
            }
        }
        self.differences.borrow_mut().extend((!faults.is_empty()).then(|| format!("$ {line}\n{faults}")));
    }
}

fn flatten(value: &Value, path: String, leaves: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(all) => all.iter().for_each(|(key, inner)| flatten(inner, format!("{path}.{key}"), leaves)),
        Value::Array(all) => {
            (0..).zip(all).for_each(|(place, inner)| flatten(inner, format!("{path}.{place}"), leaves))
        }
        Value::Null => {}
        leaf => _ = leaves.insert(path, leaf.clone()),
    }
}
