# Table 5 of the AptDet paper: Deformable DETR, pretrained on COCO and fine-tuned on a share of its labels.
#   slurm/submit.sh slurm/table5.sh
# Put COCO 2017 in coco/ and SwAV's weights beside the Makefile, or link to them there:
#   https://dl.fbaipublicfiles.com/deepcluster/swav_800ep_pretrain.pth.tar
source slurm/settings.sh # for the cluster

IMAGES=coco/train2017
LABELS=coco/annotations/instances_train2017.json
VAL=coco/annotations/instances_val2017.json
NAMES=
OUT=table5

FEATURIZE=(--encoder resnet50 --weights swav_800ep_pretrain.pth.tar)
PROPOSE=(--method spectral --max-boxes 36)
CLUSTER=(-k 2048)
RECIPE=deformable-detr-pretrain-coco

TARGETS=compare
STARTS="none stage2" # the table's rows SwAV and AptDet
FRACTIONS="0.01 0.02 0.05 0.1"
FRACTION_RECIPES=$(echo deformable-detr-coco-{1,2,5,10}pct)
SEEDS="0 1 2 3 4"
