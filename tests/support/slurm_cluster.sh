#!/bin/bash
# Two Slurm nodes on this machine, with their state in the folder $1. Prints "ready", and ends with its input.
# slurm_cluster.py runs it as the first process of new namespaces, so that nothing it starts can outlive it.
set -euo pipefail
cd "$1"
mkdir state n1 n2 dev
ip link set lo up
# getaddrinfo(AI_ADDRCONFIG) finds nothing until there is an address besides 127.0.0.1.
ip addr add 127.0.0.2/8 dev lo
echo "127.0.0.1 localhost $(hostname) n1 n2" > hosts
mount --bind hosts /etc/hosts

# Slurm hands out these copies of /dev/null as GPUs.
mknod dev/gpu0 c 1 3
mknod dev/gpu1 c 1 3
echo "Name=gpu File=$PWD/dev/gpu[0-1]" > gres.conf

# A requeued job waits for its credential to expire before it starts again.
cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd-%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=30
MinJobAge=3600
MailProg=/bin/true
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=8 RealMemory=8000 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.1 Port=17002 CPUs=8 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
END

mungekey --create --keyfile "$PWD/munge.key"
# munged wants its socket where every user can reach it.
chmod 755 .
munged --socket "$PWD/munge.sock" --key-file "$PWD/munge.key" --pid-file "$PWD/munged.pid" \
  --log-file "$PWD/munged.log" --seed-file "$PWD/munge.seed"
slurmctld -c
slurmd -N n1
slurmd -N n2
until [ "$(timeout 5 sinfo --noheader --format '%t %D')" = "idle 2" ]; do
  ((SECONDS < 90)) || { echo "the nodes did not come up" >&2; exit 1; }
  sleep 0.2
done
echo ready
cat > /dev/null
