#!/usr/bin/env bash
# A real SLURM cluster of two nodes on loopback, for trying and testing hydra/launcher=slurm.
# It needs root, and Debian's packages:
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
#
#   export SLURM_CONF=$(scripts/local_slurm.sh start)
#   scripts/local_slurm.sh stop
set -euo pipefail
state=${2:-${TMPDIR:-/tmp}/truestep-slurm}
export SLURM_CONF=$state/slurm.conf PATH=$PATH:/usr/sbin

fail() { echo "$1" >&2; exit 1; }

stop() {
  [ -f "$SLURM_CONF" ] || return 0
  timeout 5 scancel --quiet --user="$(id -un)" 2>/dev/null || true
  for _ in $(seq 30); do
    [ -n "$(timeout 5 squeue --noheader 2>/dev/null)" ] || break
    sleep 0.5
  done
  for daemon in n1 n2 ctld munge; do
    pid=$(cat "$state/$daemon.pid" 2>/dev/null) || continue
    # The number in an old file may belong to another program by now.
    grep -qE '^(slurm|munged)' "/proc/$pid/comm" 2>/dev/null || continue
    kill "$pid"
    for _ in $(seq 100); do
      grep -qs '^State:.[^Z]' "/proc/$pid/status" || break
      sleep 0.1
    done
  done
  rm -rf "$state"
}

start() {
  command -v slurmctld >/dev/null || fail "SLURM is not installed. The top of this script says how."
  [ "$(id -u)" = 0 ] || fail "SLURM's daemons need root."
  # The daemons bind to the address of the host's name.
  getent hosts "$(hostname)" | grep -qE '^(127\.|::1)' ||
    fail "$(hostname) doesn't resolve to loopback, so the cluster would listen on the network."
  stop
  [ -z "$(ls -A "$state" 2>/dev/null)" ] || fail "$state is not empty."
  mkdir -p "$state"/{state,log,spool/n1,spool/n2}
  chmod 755 "$state"
  echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf"
  cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
CredType=cred/munge
# cred_expire is also how long a requeued job waits.
AuthInfo=socket=$state/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$state/state
SlurmdSpoolDir=$state/spool/%n
SlurmctldPidFile=$state/ctld.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/log/ctld.log
SlurmdLogFile=$state/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
AccountingStorageType=accounting_storage/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16821 CPUs=8 RealMemory=4000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16822 CPUs=8 RealMemory=4000
PartitionName=low Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime=10 State=UP
PartitionName=high Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF State=UP
CONF
  {
    mungekey --create --keyfile="$state/munge.key"
    munged --force --socket="$state/munge.sock" --key-file="$state/munge.key" \
      --pid-file="$state/munge.pid" --log-file="$state/log/munge.log" --seed-file="$state/munge.seed"
    slurmctld
    slurmd -N n1
    slurmd -N n2
  } >&2
  for _ in $(seq 100); do
    if [ "$(sinfo --noheader --partition=low --format='%D %t' 2>/dev/null)" = "2 idle" ]; then
      echo "$SLURM_CONF"
      return
    fi
    sleep 0.2
  done
  fail "The nodes did not come up. The logs are in $state/log."
}

case ${1:-} in
  start | stop) "$1" ;;
  *) fail "usage: $0 start|stop [STATE_FOLDER]" ;;
esac
