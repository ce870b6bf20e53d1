# The first process of private mount, network, PID and host name namespaces. It runs Slurm there until its stdin closes,
# and the kernel then ends every daemon and job. Arguments: the unpacked packages, the folder of slurm.conf, the nodes.
set -eu
packages=$1 folder=$2
shift 2

# Slurm has the paths of its plugins and of slurmstepd built in. The packages bring their own, newer C library.
mount -t overlay overlay -o "lowerdir=$packages/usr:/usr" /usr
mount -t tmpfs tmpfs /run
hostname "$1"
echo "127.0.0.1 localhost $*" >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
# With only 127.0.0.1, the resolver takes the machine to have no IPv4 at all.
ip address add 127.1.1.1/8 dev lo

mkdir /run/munge /run/slurm
mungekey --keyfile /run/munge/key
munged --num-threads 10 --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log
if [ -e "$folder/slurmdbd.conf" ]; then
    mkdir /run/mysqld /run/mysqld/data
    mariadbd --no-defaults --user=root --datadir=/run/mysqld/data --skip-grant-tables --bind-address=127.0.0.1 \
        --innodb-snapshot-isolation=off --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0 \
        >"$folder/database.log" 2>&1 &
    until [ -S /run/mysqld/mysqld.sock ]; do kill -0 $!; sleep 0.1; done
    slurmdbd -D >"$folder/accounting.log" 2>&1 &
    until sacctmgr show cluster >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
fi
slurmctld -D >"$folder/controller.log" 2>&1 &
for node; do
    slurmd -D -N "$node" >"$folder/$node.log" 2>&1 &
done
echo started
# A shell that waits for a child also reaps orphans, and Slurm holds a job until those are gone.
cat >/dev/null
exit
