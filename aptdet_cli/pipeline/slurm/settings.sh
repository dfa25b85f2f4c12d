# The settings of submit.sh, in bash. Relative paths start from the folder above this one.
# The jobs inherit the environment, so `module load` or `source venv/bin/activate` can go here too.

# The data. Every node must see these paths.
IMAGES=                # unlabelled images: a folder, a video, a boxes file or a list of paths
LABELS=                # real boxes to fine-tune on
NAMES=                 # names saved from the gallery, to fine-tune on alone or with LABELS
VAL=                   # real boxes to score on; nothing is trained on their photos
OUT=out-slurm          # where results and logs go

# The work. Any other setting of `make help` can go here too, as in SEEDS="0 1 2".
TARGETS=               # make's, such as gallery or compare; default: pretrain, and finetune with LABELS or NAMES
RECIPE=                # default: quick-gpu, or quick with GPUS=0; for a million images, one of the paper's
FINETUNE_RECIPE=       # default: the quick one of the same detector, on one GPU
SEED=0
FEATURIZE=()           # more options for these commands, as in CLUSTER=(-k 1024 --max-boxes 36)
PROPOSE=()
CLUSTER=()

# The cluster. An empty value leaves the choice to SLURM.
PARTITION=
ACCOUNT=
CPU_PARTITION=         # for the jobs that need no GPU; default: PARTITION
GPUS=1                 # on each training node; other jobs take one at most. 0 runs everything on CPUs
NODES=1                # for training
CPUS=8                 # for each GPU, and for each job without one
MEMORY=auto            # likewise, such as 32G; auto grows with the number of images
SHARDS=                # tasks in each job array; default: one for every 10,000 images
THROTTLE=32            # the most tasks of an array that run at once
TIME=04:00:00          # limit of each job; training requeues itself and goes on
WARNING_SECONDS=300    # how long before the limit training stops to save; keep it well under TIME
SBATCH=()              # more options for every job, as in SBATCH=(--qos=long --constraint=h100)
