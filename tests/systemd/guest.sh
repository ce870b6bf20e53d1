# Runs as root in the machine of `run.sh`, at each boot. The argument is the layout of cgroups that it should have.
set -Eeuo pipefail
layout=$1
cd /home/alice

failed() {
    # A subshell's words may be captured, so it leaves the telling to this shell.
    [ $BASHPID = $$ ] || exit 1
    exec >/dev/console 2>&1
    echo "FAILED at line $1: $2"
    journalctl --no-pager -n 40 || true
    sleep 1
    systemctl poweroff --force --force
}
trap 'failed $LINENO "$BASH_COMMAND"' ERR

passed() { echo "ok, at $(cut -d. -f1 /proc/uptime) s: $*"; }
alice() { setpriv --reuid alice --regid alice --init-groups "$@"; }
has() { grep -qF -- "$1" <<<"$2" || { echo "no \"$1\" in: $2" && false; }; }
lacks() { ! grep -qF -- "$1" <<<"$2"; }
refused() {
    local said
    if said=$("${@:2}" 2>&1); then return 1; fi
    has "$1" "$said"
}
await() {
    for _ in $(seq 120); do
        if "$@" >/dev/null; then return; fi
        sleep 0.5
    done
    false
}
lines() { [ "$(wc -l <"$2")" = "$1" ]; }
supervisor() { peerq status --json | grep -o '"supervisor_pid":[0-9][0-9]*' | cut -d: -f2; }
# Each attempt writes its process id in the named file, and goes on until NAME.go is there.
start_job() {
    alice touch "$1"
    alice peerq submit --cpus 1 --mem 64M --gpus 1 -- sh -c "echo \$\$ >>$1; until [ -e $1.go ]; do sleep 1; done" >"/root/$1"
    await lines 1 "$1"
}
# Only a driver could police shares of a GPU.
is_fully_fenced() {
    has '"not_enforced":["Shares of declared GPUs are not policed: no driver reports their memory."]}' "$(peerq status --json)"
}
open_gpu='cat /dev/example0 2>&1 || true'

first_boot() {
    [ -e /sys/fs/cgroup/cgroup.controllers ] && found=v2 || found=v1
    [ $found = "$layout" ]
    printf '[[gpu]]\ntype = "t4"\nmemory = "16G"\ndevices = ["/dev/example0"]\n' >'/etc/peerq 100% "$x".toml'
    echo 'c /dev/example0 0666 - - - 120:0' >/etc/tmpfiles.d/example.conf
    systemd-tmpfiles --create example.conf

    refused 'ticket is mangled' /root/peerq install --join peerq-abc
    [ ! -e /etc/systemd/system/peerq.service ]
    passed a bad ticket installs nothing

    PEERQ_DIR=/root/founder /root/peerq up --name founder --listen 127.0.0.1:7000 --cpus 1 --mem 1M 2>/dev/null &
    await env PEERQ_DIR=/root/founder /root/peerq status 2>/dev/null
    ticket=$(PEERQ_DIR=/root/founder /root/peerq invite 2>/dev/null)
    said=$(/root/peerq install --join "$ticket" --config '/etc/peerq 100% "$x".toml' 2>&1) || { echo "$said" && false; }
    has 'lab joined the cluster' "$said"
    has 'open TCP port 7477' "$said"
    has founder "$(alice peerq nodes)"
    lacks "$ticket" "$(journalctl --no-pager; systemctl show peerq; grep -rah peerq- /etc /var/lib/peerq/store.db* | tr -d '\0')"
    PEERQ_DIR=/root/founder peerq leave 2>/dev/null
    wait
    passed it joins, names its port, and leaves the ticket nowhere

    [ "$(alice peerq run -- id -un)" = alice ]
    is_fully_fenced
    has 'Operation not permitted' "$(alice peerq run -- sh -c "$open_gpu")"
    has 'No such device' "$(alice peerq run --gpus 1 -- sh -c "$open_gpu")"
    refused memory alice peerq run --mem 16M -- tail /dev/zero
    passed an ordinary user runs jobs, and every limit is enforced

    start_job restarted
    before=$(supervisor)
    systemctl restart peerq
    systemctl daemon-reload
    systemctl kill --kill-who main --signal KILL peerq
    await peerq status 2>/dev/null
    /root/peerq install 2>/dev/null
    has --config "$(cat /etc/systemd/system/peerq.service)"
    [ "$(supervisor)" = "$before" ]
    kill -0 "$(cat restarted)"
    has 'Operation not permitted' "$(alice peerq run --mem 64M -- sh -c "$open_gpu")"
    touch restarted.go
    alice peerq wait "$(cat /root/restarted)"
    lines 1 restarted
    passed a job and its supervisor outlive a restart, a crash and an upgrade of the daemon

    # It includes files that only an installed package makes.
    rm /etc/pam.d/other
    printf '%s\n' {auth,account,session}' required pam_permit.so' 'session required pam_systemd.so' \
        'session optional pam_exec.so /usr/local/bin/peerq pam' >/etc/pam.d/runuser
    systemctl start dbus systemd-logind
    has /session- "$(runuser -u alice -- cat /proc/self/cgroup)"
    has 'Operation not permitted' "$(runuser -u alice -- sh -c "$open_gpu")"
    has 'No such device' "$(runuser -u root -- sh -c "$open_gpu")"
    passed the PAM hook keeps a login off the GPU

    start_job orphaned
    kill -KILL "$before"
    await lines 2 orphaned
    [ ! -e "/proc/$(head -1 orphaned)" ]
    is_fully_fenced
    touch orphaned.go
    alice peerq wait "$(cat /root/orphaned)"
    passed a dead supervisor is replaced

    start_job rebooted
    systemctl reboot
}

upgrade_from_format_1() {
    /root/peerq uninstall 2>/dev/null
    rm -rf /var/lib/peerq
    /root/earlier install --config '/etc/peerq 100% "$x".toml' 2>/dev/null
    hash -r
    start_job earlier-job
    before=$(systemctl show --property MainPID peerq)
    refused 'drain --all' /root/peerq install
    if [ -e /root/peerq.deb ]; then
        refused 'drain --all' dpkg --force-depends --install /root/peerq.deb
        [ ! -e /usr/bin/peerq ]
    fi
    [ "$(systemctl show --property MainPID peerq)" = "$before" ]
    cmp /root/earlier /usr/local/bin/peerq
    touch earlier-job.go
    alice peerq wait "$(cat /root/earlier-job)"
    await /root/peerq install 2>/dev/null
    has '"state":"completed"' "$(alice peerq show --json "$(cat /root/earlier-job)")"
    alice peerq run -- true
    passed an upgrade from format 1 is refused under a job, and then keeps the data
}

second_boot() {
    await lines 2 rebooted
    lacks 'timed out' "$(journalctl --no-pager --boot -1 --unit 'peerq*')"
    passed the node starts at boot, and retries the job that the reboot ended

    refused 'still runs 1 job' peerq uninstall
    peerq uninstall --cancel-jobs
    [ ! -e "/proc/$(tail -1 rebooted)" ]
    refused 'no node is running' peerq status
    lacks peerq "$(ls -R /etc/systemd/system)"
    has 'lab resumed' "$(/usr/local/bin/peerq install 2>&1)"
    has '"state":"cancelled"' "$(alice peerq show --json "$(cat /root/rebooted)")"
    passed uninstall undoes it and keeps the data

    /root/peerq backup /root/peerq.backup 2>/dev/null
    systemctl stop peerq
    rm -rf /var/lib/peerq
    /root/peerq restore /root/peerq.backup 2>/dev/null
    has 'lab resumed' "$(/root/peerq install 2>&1)"
    has '"state":"completed"' "$(alice peerq show --json "$(cat /root/restarted)")"
    alice peerq run -- true
    passed a backup is restored as the manual says

    if [ -e /root/peerq.deb ]; then
        peerq uninstall 2>/dev/null
        rm /usr/local/bin/peerq
        hash -r
        # The machine's own packages were unpacked behind dpkg's back.
        dpkg --force-depends --install /root/peerq.deb >/dev/null 2>&1
        peerq install --config '/etc/peerq 100% "$x".toml' 2>/dev/null
        start_job packaged
        before=$(systemctl show --property MainPID peerq)
        dpkg --force-depends --install /root/peerq.deb >/dev/null 2>&1
        [ "$(systemctl show --property MainPID peerq)" != "$before" ]
        touch packaged.go
        alice peerq wait "$(cat /root/packaged)"
        lines 1 packaged
        dpkg --remove peerq >/dev/null
        [ ! -e /etc/systemd/system/peerq.service ]
        [ -e /var/lib/peerq/store.db ]
        passed the package upgrades under a running job, and its removal keeps the data
    fi
    [ ! -e /root/earlier ] || upgrade_from_format_1
    echo all checks passed
    systemctl poweroff --force --force
}

if [ -e /root/rebooted ]; then second_boot; else first_boot; fi
