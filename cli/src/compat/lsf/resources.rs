//! `bsub -R`, `-gpu` and `-M`.

use peerq_model::{Result, limits};

use super::site;
use crate::{
    compat::common::{
        MIN_LIKELY_MIB, cpu_count, gpu_count, invalid, mebibytes, rank_count, reject, split_unit, unit_bytes,
        warn_if_tiny,
    },
    spec::{JobSpec, Per},
};

/// A job has its cores to itself, so no test of a host's load bears on it.
const LOAD_INDICES: [&str; 8] = ["r15s", "r1m", "r15m", "ut", "pg", "io", "ls", "it"];

/// `default_unit` is the unit of a bare number where the site names none.
pub fn size_mib(text: &str, default_unit: &str) -> Result<u64> {
    let (number, unit) = split_unit(text);
    let malformed = || invalid!("write a size as a number and KB, MB, GB or TB");
    let each = match &*unit {
        "" => unit_bytes(site::UNIT.as_deref().unwrap_or(default_unit))
            .ok_or(invalid!("set LSF_UNIT_FOR_LIMITS to KB, MB, GB or TB"))?,
        unit => unit_bytes(unit).ok_or_else(malformed)?,
    };
    mebibytes(each * number.parse::<f64>().map_err(|_| malformed())?)
}

pub fn memory_mib(spec: &mut JobSpec, text: &str, default_unit: &str) -> Result<u64> {
    let mib = size_mib(text, default_unit)?;
    warn_if_tiny(spec, text, mib, &site::UNIT.as_deref().unwrap_or(default_unit).to_uppercase());
    Ok(mib)
}

/// In LSF a reservation is no limit, so a job that wrote 20 for 20 GB, or that means 20 MB and uses more, still runs.
fn reserved_mib(spec: &mut JobSpec, text: &str) -> Result<u64> {
    let is_bare = site::UNIT.is_none() && split_unit(text).1.is_empty();
    if !is_bare || !(1..MIN_LIKELY_MIB).contains(&size_mib(text, "mb")?) {
        return memory_mib(spec, text, "mb");
    }
    let cause = format!("rusage[mem={text}] is left out, since it has no unit and {text} MB is very little");
    let location = &spec.diagnostics.location;
    spec.diagnostics.warn(format!("{location}{cause}; write {text}GB or {text}MB, or set LSF_UNIT_FOR_LIMITS"));
    Ok(0)
}

/// Sections such as `span[hosts=1]`. What stands outside any is a selection.
pub fn read_requirement(spec: &mut JobSpec, text: &str) -> Result<()> {
    if text.contains(['{', '}']) {
        return spec.diagnostics.refused(text, "compound requirements are not supported; give one for all hosts");
    }
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('[') {
        let (inner, after) = after.split_once(']').ok_or(invalid!("a [ is never closed"))?;
        let before = before.trim_end();
        let (bare, section) = before.split_at(before.trim_end_matches(|it: char| it.is_ascii_alphabetic()).len());
        select(spec, bare)?;
        match section {
            "select" => select(spec, inner)?,
            "rusage" => reserve(spec, inner)?,
            "span" => inner.split([',', ':']).try_for_each(|item| span(spec, item.trim()))?,
            "affinity" => affinity(spec, inner)?,
            "order" | "same" | "cu" => spec.diagnostics.ignore(&format!("{section}[]")),
            _ => reject!("the sections are select, rusage, span, order, same, affinity and cu"),
        }
        rest = after;
    }
    select(spec, rest)
}

fn span(spec: &mut JobSpec, item: &str) -> Result<()> {
    match item.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
        Some(("hosts", "1")) => spec.shape.set_nodes(1),
        Some(("hosts", "-1")) => (spec.shape.nodes, spec.shape.ranks_per_node) = (None, None),
        Some(("ptile", count)) if !count.contains('!') => spec.shape.ranks_per_node = Some(rank_count(count)?),
        _ => spec.diagnostics.refuse(&format!("span[{item}]"), "use hosts=1, or ptile with a number"),
    }
    Ok(())
}

/// `core(4)`, or `core(1)*4`, gives each task four cores. How they are bound is left to the kernel.
fn affinity(spec: &mut JobSpec, text: &str) -> Result<()> {
    let (units, binding) = text.split_once(':').unwrap_or((text, ""));
    let (kind, rest) = units.trim().split_once('(').unwrap_or((units.trim(), "1)"));
    let is_counted = matches!(kind.trim(), "core" | "thread");
    if is_counted {
        let count = cpu_count(rest.split([',', ')']).next().unwrap_or_default())?;
        let times = rest.rsplit_once('*').map_or(Ok(1), |(_, times)| cpu_count(times))?;
        spec.shape.cpus.insert(Per::Rank, count * times);
    }
    if !is_counted || !binding.is_empty() {
        spec.diagnostics.ignore("the binding in affinity[]");
    }
    Ok(())
}

fn reserve(spec: &mut JobSpec, list: &str) -> Result<()> {
    if list.contains("||") {
        return spec.diagnostics.refused(&format!("rusage[{list}]"), "alternatives are not supported; choose one");
    }
    for item in list.split([',', ':']).map(str::trim).filter(|item| !item.is_empty()) {
        let (name, value) = item.split_once('=').ok_or(invalid!("write it as in rusage[mem=8GB]"))?;
        let (amount, per) = split_scope(value, if *site::RESERVES_PER_TASK { "task" } else { "host" })?;
        match name.trim() {
            "mem" => {
                let mib = reserved_mib(spec, amount)?;
                (spec.shape.mem_mib, spec.shape.takes_all_memory) =
                    ((mib > 0).then_some((per, mib)).into_iter().collect(), false);
            }
            "tmp" | "scratch" => spec.class().needs.tmp_mib = size_mib(amount, "mb")?,
            "ngpus_physical" | "ngpus_excl_p" | "ngpus_excl_t" | "ngpus_shared" | "ngpus" => {
                spec.shape.gpus = [(per, gpu_count(amount.strip_suffix(".00").unwrap_or(amount))?)].into()
            }
            name @ ("duration" | "decay" | "swp") => spec.diagnostics.ignore(&format!("rusage[{name}]")),
            name if LOAD_INDICES.contains(&name) => spec.diagnostics.ignore(&format!("rusage[{name}]")),
            name => spec.want_site_resource(name, amount)?,
        }
    }
    Ok(())
}

fn split_scope<'a>(value: &'a str, default: &'a str) -> Result<(&'a str, Per)> {
    match value.trim().split_once('/').unwrap_or((value.trim(), default)) {
        (amount, "host") => Ok((amount, Per::Node)),
        (amount, "task") => Ok((amount, Per::Rank)),
        (amount, "job") => Ok((amount, Per::Job)),
        _ => Err(invalid!("an amount can end only in /host, /task or /job")),
    }
}

fn select(spec: &mut JobSpec, text: &str) -> Result<()> {
    let text: String = text.chars().filter(|letter| !letter.is_whitespace() && !"'\"".contains(*letter)).collect();
    let text = text.replace("||", "|").replace("&&", "&");
    let is_name = |term: &str| !term.is_empty() && term.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
    // Only where `&` alone joins the outermost terms can they be taken one by one.
    let mut depth = 0i32;
    let mut outermost = |letter: char, operator: char| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == operator && depth == 0
    };
    let is_choice = text.chars().filter(|&letter| outermost(letter, '|')).count() > 0;
    let terms: Vec<&str> =
        text.split(|letter| outermost(letter, '&') && !is_choice).filter(|it| !it.is_empty()).collect();
    for term in terms {
        let choices: Vec<&str> = term.split('|').map(|choice| choice.trim_matches(['(', ')'])).collect();
        let hosts: Option<Vec<String>> =
            choices.iter().map(|it| Some(it.strip_prefix("hname=")?.trim_start_matches('=').into())).collect();
        let (name, test) = choices[0].split_at(choices[0].find(['<', '>', '=', '!']).unwrap_or(0));
        let needs = &mut spec.class().needs;
        if let Some(hosts) = hosts.filter(|hosts| hosts.iter().all(|host| is_name(host))) {
            needs.on = hosts;
        } else if choices.iter().all(|choice| is_name(choice)) {
            let before =
                Some(std::mem::take(&mut needs.features)).filter(|it| !it.is_empty()).unwrap_or(vec![Vec::new()]);
            if before.concat().len().saturating_add(before.len()).saturating_mul(choices.len()) > limits::FEATURES {
                reject!("select at most {} features", limits::FEATURES);
            }
            let with = |all: &Vec<String>, one: &str| [&all[..], &[one.to_lowercase()]].concat();
            needs.features = before.iter().flat_map(|all| choices.iter().map(|one| with(all, one))).collect();
        } else if choices.len() > 1 || term.contains('&') {
            spec.diagnostics.refuse(term, "only features and host names can be alternatives");
        } else if let ("hname", Some(host)) = (name, test.strip_prefix("!=")) {
            needs.not_on.push(host.into());
        } else if (["mem", "tmp", "swp", "ngpus"].contains(&name) && test.starts_with('>'))
            || (name == "type" && (test.ends_with("=any") || test.ends_with("=local")))
            || LOAD_INDICES.contains(&name)
        {
            // What a job reserves is always there for it, so the test that often comes with `rusage` adds nothing.
            spec.diagnostics.ignore(&format!("select[{name}]"));
        } else if test.starts_with('=') && is_name(name) && is_name(test.trim_start_matches('=')) {
            spec.want_site_resource(name, test.trim_start_matches('='))?;
        } else {
            spec.diagnostics.refuse(&format!("select[{term}]"), "hosts can be selected only by feature or hname");
        }
    }
    Ok(())
}

pub fn read_gpus(spec: &mut JobSpec, text: &str) -> Result<()> {
    if spec.shape.gpus.is_empty() {
        spec.shape.gpus.insert(Per::Node, 1);
    }
    for item in text.split(':').map(str::trim).filter(|item| !matches!(*item, "" | "-")) {
        let (name, value) =
            item.split_once('=').ok_or(invalid!("write it as in num=2:gmodel=A100, or - for one GPU"))?;
        match (name.trim(), value.trim()) {
            ("num", value) => {
                let (count, per) = split_scope(value, "host")?;
                spec.shape.gpus = [(per, gpu_count(count)?)].into();
            }
            ("gmodel", model) => {
                let sized = model.rsplit_once('-').filter(|(_, size)| unit_bytes(&split_unit(size).1).is_some());
                let sized = sized.and_then(|(model, size)| Some((model, size_mib(size, "mb").ok()?)));
                spec.shape.gpu_needs.kinds = vec![sized.map_or(model, |(model, _)| model).into()];
                sized.into_iter().for_each(|(_, mib)| spec.shape.gpu_needs.min_mem_mib = mib);
            }
            ("gmem", size) => spec.shape.gpu_needs.min_mem_mib = size_mib(size, "mb")?,
            ("j_exclusive", "yes") | ("mps", "no") => {}
            ("mode" | "j_exclusive" | "aff" | "block" | "gpack" | "gtile" | "gvendor", _)
            | ("glink" | "nvlink", "no") => spec.diagnostics.ignore(&format!("-gpu {name}")),
            ("mig", _) => spec.diagnostics.refuse(item, "name the instance's type, as in gmodel=3g.20gb"),
            ("mps" | "glink" | "nvlink", _) => spec.diagnostics.refuse(item, "Peerq cannot guarantee it; leave it out"),
            _ => reject!("{name} is not a field of -gpu; use num, gmodel and gmem"),
        }
    }
    Ok(())
}
