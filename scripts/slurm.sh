#!/bin/bash
# A single-node Slurm on loopback, for the tests of `compare --slurm`.
#
#   apt-get install slurm-wlm munge
#   eval "$(scripts/slurm.sh start)"    # as root; prints the export of SLURM_CONF
#   pytest tests/study/test_slurm.py
#   scripts/slurm.sh stop
#
# It has its own key, ports and state, in $SLURM_TEST_DIR, and leaves /etc/slurm alone.
set -euo pipefail
dir=${SLURM_TEST_DIR:-/run/marginal-abuse-slurm}
port=${SLURM_TEST_PORT:-16817}
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin

fail() { echo "error: $*" >&2; exit 1; }

stop() {
    [ -f "$SLURM_CONF" ] && grep -qx ClusterName=loopback "$SLURM_CONF" || return 0
    timeout 10 scancel --partition=test 2>/dev/null || true
    for _ in $(seq 40); do
        [ -n "$(timeout 2 squeue --noheader 2>/dev/null)" ] || break
        sleep 0.25
    done
    for daemon in slurmd slurmctld munged; do
        pid=$(cat "$dir/$daemon.pid" 2>/dev/null) || continue
        [ "$(cat "/proc/$pid/comm" 2>/dev/null)" = $daemon ] || continue
        kill "$pid"
        timeout 20 tail --pid="$pid" --sleep-interval=0.2 -f /dev/null || true
    done
    rm -rf "$dir"
}

start() {
    [ "$(id -u)" = 0 ] || fail "slurmd must be started as root."
    command -v slurmctld munged >/dev/null || fail "install Debian's slurm-wlm and munge."
    [ ! -e "$dir" ] || fail "$dir exists. Run '$0 stop' first."
    # The daemons bind to the address that the host name has.
    host=$(hostname -s)
    address=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 { print $1 }') || true
    [[ $address == 127.* ]] || fail "$host is '$address', not loopback. Map it in /etc/hosts."

    mkdir -m 755 "$dir" "$dir/state" "$dir/spool"
    cat > "$SLURM_CONF" <<EOF
ClusterName=loopback
SlurmctldHost=$host($address)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket=$dir/munge.socket
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=$address CPUs=$(env -u OMP_NUM_THREADS nproc)
PartitionName=test Nodes=$host Default=YES State=UP
EOF
    (umask 077; head -c 128 /dev/urandom > "$dir/munge.key")
    trap 'tail -n 20 "$dir"/*.log >&2; stop' EXIT
    munged --key-file="$dir/munge.key" --socket="$dir/munge.socket" --seed-file="$dir/munge.seed" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" >&2
    slurmctld >&2
    slurmd >&2
    for _ in $(seq 60); do
        if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
            trap - EXIT
            printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
            return
        fi
        sleep 0.5
    done
    fail "the node did not come up."
}

case ${1:-} in
    start | stop) "$1" ;;
    *) echo "usage: $0 start|stop" >&2; exit 2 ;;
esac
