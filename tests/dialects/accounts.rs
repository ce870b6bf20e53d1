//! `peerq import`, and `sacctmgr` and `sshare` on what it sets.

use super::REPOSITORY;
use crate::support::{Cluster, NOBODY, has_root, until};

fn site() -> [String; 2] {
    ["slurm.conf", "accounts.cfg"].map(|name| format!("{REPOSITORY}/tests/dialects/site/{name}"))
}

#[test]
fn an_import_is_whole_or_nothing_and_says_what_it_left_out() {
    let (mut cluster, [conf, dump]) = (Cluster::empty(), site());
    cluster.add("gpu01", &[]);
    let (node, rules) = (&cluster[0], || cluster[0].json(&["set"])["rules"].clone());
    let before = rules();
    let bad = cluster.write("bad.cfg", "Cluster - lab\nUser - ada:Fairshare=many\n");
    node.run(&["import", &conf, &bad]).refused("bad.cfg, line 2: Fairshare cannot be");
    if has_root() {
        let conf = cluster.write("open.conf", "PartitionName=p Nodes=ALL");
        node.run_as(NOBODY, &["import", &conf]).refused("only an admin");
    }
    let rehearsal = node.run(&["import", "--dry-run", &conf, &dump]);
    for remark in ["slurm.conf, line 10: left out MaxNodes=4: ", "accounts.cfg, line 8: adapted MaxSubmitJobs=10: "] {
        assert!(rehearsal.err.contains(remark), "{rehearsal:?}");
    }
    assert_eq!(rules(), before);

    assert_eq!(node.run(&["import", &conf, &dump]).ok(), rehearsal.out);
    let imported = rules();
    node.run(&["set", "file", &cluster.write("rules.toml", rehearsal.out)]).ok();
    assert_eq!(rules(), imported);
    node.shell("sbatch -t 3-0 --wrap true").refused("partition batch allows 2d");
    // The dump lets `nobody` in, who then finds that the partition's nodes have not joined.
    let is_let_in = nix::unistd::geteuid().as_raw() == NOBODY;
    let cause = if is_let_in { "no node is in partition science" } else { "may not use partition science" };
    node.shell("sbatch -p science --wrap true").refused(cause);
    let job = node.show(&node.complete("sbatch -C ib --wrap true"));
    assert_eq!((&job["partition"], &job["time_limit_s"]), (&"batch".into(), &3600.into()));
}

#[test]
fn sacctmgr_and_sshare_list_accounts_users_and_usage() {
    let (cluster, [_, dump]) = (Cluster::of(1), site());
    let (node, user) = (&cluster[0], cluster[0].shell("id -un").ok().trim().to_string());
    let of_clients = ["sacctmgr -n -s list user \"$(id -un)\" format=account%256", "sshare -U --format Account%256 -n"];
    of_clients.iter().for_each(|line| assert_eq!(node.shell(line).ok(), ""));

    node.run(&["import", &dump]).ok();
    node.run(&["set", "account", "root", "--remove"]).ok();
    node.run(&["set", "account", "speech", &format!("users={user}")]).ok();
    node.run(&["set", "qos", "urgent", "priority=10", "max_time=4h", "max_gpus=4", "users=daemon"]).ok();
    of_clients.iter().for_each(|line| assert_eq!(node.table(line), ["speech"]));
    assert_eq!(
        node.shell("sacctmgr list user daemon").ok(),
        "      User   Def Acct     Admin \n---------- ---------- --------- \n    daemon        ops      None \n"
    );
    assert_eq!(
        node.table(
            "sacctmgr -P show assoc where account=Vision format=account,user,fairshare,grpjobs,maxjobs,grptres,qos"
        ),
        [
            "Account|User|Share|GrpJobs|MaxJobs|GrpTRES|QOS",
            "vision||30|20||cpu=100,gres/gpu=16|",
            "vision|daemon|2||5|gres/gpu=4|urgent"
        ]
    );
    assert_eq!(node.table("sacctmgr -nP show qos"), ["urgent|10|04:00:00|gres/gpu=4|"]);
    assert_eq!(node.table("sacctmgr -n list acc format=account"), ["ops", "speech", "vision"]);
    assert_eq!(node.table("sacctmgr -nP list cluster"), ["peerq"]);
    node.shell("sacctmgr -i add account lab").refused("peerq set account");
    node.shell("sacctmgr list user format=colour").refused("Invalid field");

    assert_eq!(
        node.shell("sshare -aP -A ops").ok(),
        "Account|User|RawShares|NormShares|RawUsage|EffectvUsage|FairShare\n ops||10|0.200000|0|0.000000|\n  \
         ops|bin|1|0.333333|0|0.000000|1.000000\n  ops|daemon|2|0.666667|0|0.000000|1.000000\n"
    );
    node.queue("sbatch -c 4 --wrap 'exec sleep 600'");
    until("usage", || node.table("sshare -Un -o RawUsage") != ["0"]);
    assert_eq!(node.table("sshare -UnP -o Account,NormUsage,FairShare"), ["speech|1.000000|0.500000"]);
}
