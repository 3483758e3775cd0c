# Your cluster's settings, read by submit.sh. Jobs inherit whatever is exported or activated here.

# export SBATCH_PARTITION=gpu
# export SBATCH_ACCOUNT=my-project

# A job runs one rank on each GPU. With 0, it runs one rank a node, on CPUs.
GPUS_PER_NODE=${GPUS_PER_NODE:-1}
CPUS_PER_RANK=${CPUS_PER_RANK:-4}

# Put the branchfit command on the PATH.
# module load cuda
# source ~/venvs/branchfit/bin/activate

# Every node must see the cache. The default is under your home folder.
# export BRANCHFIT_CACHE=/scratch/$USER/branchfit HF_HOME=/scratch/$USER/huggingface

# Where nodes have no network, run `branchfit prepare` first, and keep jobs from trying the hub.
# export HF_HUB_OFFLINE=1

# Where nodes have several networks, name the one that joins them.
# export GLOO_SOCKET_IFNAME=ib0 NCCL_SOCKET_IFNAME=ib0
