//! Imports without a node. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` take the searches further.

use std::fs;

use proptest::{prelude::*, sample::Index};

const CONF: &str = include_str!("../../../../../tests/dialects/site/slurm.conf");
const NODES: &str = include_str!("../../../../../tests/dialects/site/lab-nodes.conf");
const DUMP: &str = include_str!("../../../../../tests/dialects/site/accounts.cfg");

/// The rules with a table on each line, and the remarks.
fn import(files: &[impl AsRef<[u8]>]) -> Result<(Vec<String>, Vec<String>), String> {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..files.len()).map(|number| folder.path().join(format!("f{number}"))).collect();
    paths.iter().zip(files).for_each(|(path, text)| fs::write(path, text).unwrap());
    fs::write(folder.path().join("lab-nodes.conf"), NODES).unwrap();
    let plain = |text: String| text.replace(&format!("{}/", folder.path().display()), "");
    let plan = super::read(&paths).map_err(|error| plain(error.to_string()))?;
    let text = plan.to_toml();
    toml::de::DeTable::parse(&text).unwrap();
    let tables =
        text.split_terminator("\n\n").map(|table| table.replace(" = ", "=").replace('\n', " ").replace('"', ""));
    Ok((tables.collect(), plan.remarks().map(plain).collect()))
}

#[track_caller]
fn check(file: &str, rules: &[&str], remarks: &[&str]) {
    let found = import(&[file]).unwrap();
    assert_eq!(found.0, rules);
    let agree = found.1.len() == remarks.len() && found.1.iter().zip(remarks).all(|(all, part)| all.contains(part));
    assert!(agree, "{:#?}", found.1);
}

#[test]
fn a_site_becomes_these_rules() {
    let rules = [
        "[partition.batch] default=true default_time=1h max_time=2d nodes=gpu[01-04],cpu1 priority=10",
        "[partition.science] default_mem=8G default_time=1h max_time=4h nodes=gpu[03-04] priority=20 users=daemon,nobody",
        "[partition.spare] default_time=1h preemptible=true priority=1",
        "[account.ops] shares=10 users=bin,daemon",
        "[account.root] shares=1 users=root",
        "[account.speech] max_cpus=100 max_gpus=16 shares=10 users=nobody",
        "[account.vision] max_cpus=100 max_gpus=16 max_jobs=20 shares=30 users=daemon",
        "[user.bin] max_waiting=10",
        "[user.daemon] max_gpus=4 max_jobs=5 shares=2",
        "[node.gpu[01-02]] features=ib",
        "[node.gpu[03-04]] features=ib,nvme",
        "[gpu.*] weight=20",
        "[fair_share] half_life=14d",
    ];
    assert_eq!(import(&[CONF, DUMP]).unwrap().0, rules);
}

#[test]
fn a_restricted_partition_never_opens() {
    let closed = ["[partition.p] users=root"];
    for setting in ["AllowAccounts=lab", "DenyAccounts=lab", "RootOnly=YES", "ReqResv=1"] {
        check(&format!("PartitionName=p Nodes=ALL {setting}"), &closed, &["only root may use"]);
    }
    check("PartitionName=p Nodes=ALL AllowGroups=daemon,lab", &["[partition.p] users=@daemon,@lab"], &[]);
    check("PartitionName=p Nodes=ALL AllowGroups=daemon RootOnly=YES", &closed, &["only root may use"]);
    check("PartitionName=p Nodes=ALL AllowAccounts=lab AllowGroups=daemon", &closed, &["only root", "a fixed list"]);
    check("PartitionName=p Nodes=ALL State=DRAIN", &["[partition.p] max_jobs=0"], &["refuses jobs"]);
    check("PartitionName=p Nodes= Default=YES", &[], &["line 1: left out PartitionName=p: it has no nodes"]);
}

#[test]
fn defaults_add_up_and_are_remarked_on_once() {
    check(
        "PartitionName=DEFAULT MaxTime=0:30 MaxNodes=2\npartitionname=default Nodes = r[1-2]n[1-2]\n\
         PartitionName=A PriorityTier=5000\nPartitionName=b MaxTime=INFINITE\nAccountingStoragePass=secret",
        &["[partition.a] max_time=1m nodes=r1n[1-2],r2n[1-2] priority=1", "[partition.b] nodes=r1n[1-2],r2n[1-2]"],
        &[
            "line 1: left out MaxNodes=2:",
            "line 3: adapted PriorityTier=5000",
            "line 5: left out AccountingStoragePass: ",
        ],
    );
}

#[test]
fn shares_of_nested_accounts_keep_their_proportions() {
    check(
        "Cluster - c\nAccount - a:Description='Ada's: all'\nAccount - b\nParent - b\nUser - u\nParent - a\n\
         User - v:FairShare=3 # three\nAccount - c\nParent - c\nUser - w:GrpJobs=-1",
        &[
            "[account.a] shares=75 users=v",
            "[account.b] shares=100 users=u",
            "[account.c] shares=25 users=w",
            "[user.v] shares=3",
        ],
        &["line 2: left out Description=Ada's: all"],
    );
}

#[test]
fn a_qos_keeps_its_limits_and_its_users() {
    check(
        "QOS - 'normal'\nQOS - 'High':Priority=500:MaxJobsPU=2:MaxTRESPerUser=cpu=8,mem=64G:MaxWallDurationPerJob=90\n\
         QOS - 'idle':GrpJobs=5\nCluster - c:QOS='normal'\nAccount - a:QOS='+high'\nParent - a\nUser - u\n\
         User - v:QOS='-high'",
        &[
            "[qos.high] max_cpus=8 max_jobs=2 max_mem=64G max_time=1h30m priority=1 users=u",
            "[qos.idle] users=root",
            "[qos.normal] default=true",
            "[account.a] shares=1 users=u,v",
        ],
        &["line 2: adapted Priority=500", "line 3: adapted QOS=idle", "line 3: left out GrpJobs=5"],
    );
}

#[test]
fn gpu_minutes_become_a_budget_for_as_long_as_slurm_remembers_them() {
    let dump = "Cluster - c\nAccount - a:GrpTRESMins=cpu=9,gres/gpu=6030\nParent - a\nUser - u:GrpTRESMins=gres/gpu=0";
    for (conf, period) in [
        ("ClusterName=c", "10d"),
        ("PriorityDecayHalfLife=14-0", "20d"),
        ("PriorityDecayHalfLife=0", "3650d"),
        ("PriorityDecayHalfLife=0\nPriorityUsageResetPeriod=MONTHLY", "30d"),
    ] {
        let budget = format!("[account.a] gpu_hours=100.5 period={period} shares=1 users=u");
        assert_eq!(import(&[conf, dump]).unwrap().0[..2], [&budget, "[user.u] max_gpus=0"]);
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    for (file, cause) in [
        ("\nPartitionName=p Nodes=a MaxTime=soon", "f0, line 2: MaxTime cannot be \"soon\""),
        ("PartitionName=p Nodes=a\nPartitionName=P Nodes=b", "line 2: partition p: it is given twice"),
        ("PartitionName=p/q Nodes=a", "line 1: partition p/q: \"p/q\" is not a valid name"),
        ("NodeName=a[1-99999999999]", "line 1: NodeName cannot be"),
        ("NodeName=a Features=\"ib", "line 1: the quote after Features= is not closed"),
        ("Include f0", "does a file include itself?"),
        ("Include gone", "f0, line 1: cannot read gone"),
        ("[partition.gpu]", "is this a slurm.conf"),
        ("# nothing", "f0 has no settings"),
        ("Cluster - c\nParent - lab", "line 2: Parent cannot be \"lab\""),
        ("Account - lab", "line 1: an import takes one cluster"),
        ("Cluster - c\nUser - u:MaxJobs=few", "line 2: MaxJobs cannot be \"few\""),
    ] {
        let refusal = import(&[file]).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

proptest! {
    #[test]
    fn a_partition_reads_the_same_however_it_is_written(
        (last, minutes, mib) in (2..2000u32, 1..50_000u32, 1..1000u32),
        gaps in prop::collection::vec(prop::sample::select(&[" ", "\t ", " \\\n", "\\ # note\n  "][..]), 3),
        (sign, is_capital, is_windows) in (prop::sample::select(&["=", " = ", "= "][..]), any::<bool>(), any::<bool>()),
    ) {
        let key = |key: &str| if is_capital { key.to_uppercase() } else { key.to_lowercase() } + sign;
        let time = format!("{}-{}:{}", minutes / 1440, minutes / 60 % 24, minutes % 60);
        let text = format!(
            "{}p{}{}\"n[1-{last}]\"{}{}{time}{}{}{mib} # end\n",
            key("PartitionName"), gaps[0], key("Nodes"), gaps[1], key("MaxTime"), gaps[2], key("DefMemPerNode")
        );
        let text = if is_windows { format!("\u{feff}{}", text.replace('\n', "\r\n")) } else { text };
        let parts = [(minutes / 1440, 'd'), (minutes / 60 % 24, 'h'), (minutes % 60, 'm')];
        let limit: String = parts.iter().filter(|it| it.0 > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
        let expected = format!("[partition.p] default_mem={mib}M max_time={limit} nodes=n[1-{last}]");
        prop_assert_eq!(import(&[text]), Ok((vec![expected], Vec::new())));
    }

    #[test]
    fn an_unknown_setting_is_named_with_its_line(
        (file, joint) in prop::sample::select(&[(CONF, " "), (DUMP, ":")][..]),
        (line, key) in (any::<Index>(), "Zz[a-o]{1,8}"),
    ) {
        let mut lines: Vec<String> = file.lines().map(Into::into).collect();
        let is_whole = |at: &usize| lines[*at].contains('=') && !lines[*at].contains(['#', '\\']) && !lines[*at].starts_with(' ');
        let at = *line.get(&(0..lines.len()).filter(is_whole).collect::<Vec<_>>());
        lines[at] += &format!("{joint}{key}=1");
        let (_, remarks) = import(&[lines.join("\n")]).unwrap();
        let (index, setting) = (format!("f0, line {}: left out", at + 1), format!("{key}=1"));
        prop_assert!(remarks.iter().any(|it| it.starts_with(&index) && it.contains(&setting)), "{:#?}", remarks);
    }

    #[test]
    fn damaged_files_are_read_or_refused_with_a_line(
        damage in prop::collection::vec((any::<Index>(), prop::option::of(any::<u8>())), 1..8),
    ) {
        for mut bytes in [CONF, DUMP].map(|file| file.as_bytes().to_vec()) {
            // The same bytes in a comment change nothing.
            let noise = damage.iter().filter_map(|(_, byte)| *byte).filter(|byte| *byte != b'\n');
            let commented: Vec<u8> = bytes.iter().copied().chain(*b"\n# ").chain(noise).collect();
            prop_assert_eq!(import(&[commented]), Ok(import(&[&bytes]).unwrap()));
            for (index, byte) in &damage {
                let index = index.index(bytes.len());
                bytes.splice(index..=index, *byte);
            }
            let refusal = import(&[bytes]).err();
            prop_assert!(refusal.as_ref().is_none_or(|it| it.starts_with("f0, line ")), "{:?}", refusal);
        }
    }
}
