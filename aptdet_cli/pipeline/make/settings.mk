# The settings and their defaults. slurm/submit.sh hands on every one that is declared with ?=.

APTDET ?= aptdet
IMAGES ?=
EVERY ?=
LABELS ?=
NAMES ?=
VAL ?=
OUT ?= out
CACHE ?= $(OUT)/cache
SEED ?= 0
FEATURIZE ?=
PROPOSE ?=
CLUSTER ?=
RECIPE ?=
FINETUNE_RECIPE ?=
FAST_RECIPE ?= fast
LABELLER_RECIPE ?=
WARMUP_RECIPE ?= quick-cassl-warmup
CASSL_FROM ?=
FRACTIONS ?= 0.05 0.2
FRACTION_RECIPES ?=
SEEDS ?= 0 1 2
STARTS ?= none stage1 stage2

define HELP
make stage0    pseudo-labels from IMAGES
make stage1    a detector trained on them
make stage2    that detector, trained on to find more, and a report
make gallery   a page of what it found, on which to type NAMES
make finetune  a detector of real classes, from NAMES, LABELS or both, and its report
make fast      a small detector for real time, which learns from that one
make cassl     CA-SSL on LABELS and IMAGES; CASSL_FROM=stage2 starts it from stage 2
make compare   AP by number of labelled images, with and without pretraining

IMAGES=DIR     unlabelled images, or a video (default: a built-in sample, composed from a few photos)
EVERY=SECONDS  between the frames taken from a video (default: 1)
NAMES=FILE     the names that the gallery saved
LABELS=FILE    real boxes to learn from
VAL=FILE       real boxes to score on; nothing is trained on their photos
OUT=DIR        where everything goes (default: out)
RECIPE=NAME    the pretraining recipe, or a TOML file (default: quick, or quick-gpu on a GPU)
FINETUNE_RECIPE, FAST_RECIPE, LABELLER_RECIPE, WARMUP_RECIPE    likewise, for the later stages
FINETUNE_FROM  the stage that gallery and finetune start from (now: $(FINETUNE_FROM))
STAGE2_LABELS  the stage whose boxes stage 2 learns (now: $(STAGE2_LABELS))
FEATURIZE, PROPOSE, CLUSTER, STAGE2    more options for those commands, and for stage 2's train
FRACTIONS, SEEDS, STARTS       what compare tries; the starts are none, long, stage1, stage2,
                               one-class, names, cassl and cassl-stage2
endef

# A user's text reaches the shell as one quoted word, whatever it holds. $(call quoted,VARIABLE)
quoted = $(if $(value $1),'$(subst ','\'',$(value $1))')
hash := \#
unexport IMAGES LABELS NAMES VAL RECIPE

ifneq ($(words $(OUT))$(strip $(foreach c,: ; % = ' " ` & | * ? < > $$ \ ( ) [ $(hash),$(findstring $c,$(value OUT)))),1)
$(error OUT=$(value OUT): make cannot use spaces or shell characters in its targets; choose a plainer name)
endif

goals := $(filter-out help,$(MAKECMDGOALS))

ifeq ($(value IMAGES),)
ifneq ($(goals),)
ifneq ($(value LABELS)$(value VAL),)
$(error LABELS= and VAL= need IMAGES= too: the folder of images to pretrain on)
endif
# OUT is the sample's if its list names only the sample's images, or if it holds no result yet.
ifneq ($(if $(wildcard $(OUT)/images.txt),$(shell grep -vm1 '/sample/train/train-[0-9]*\.jpg$$' $(OUT)/images.txt),$(wildcard \
  $(addprefix $(OUT)/,proposals* stage* finetune* fast* cassl* compare* gallery* report.html))),)
$(error $(OUT) holds work on your own images; give IMAGES= again, or another OUT= for the sample)
endif
endif
sample := $(OUT)/sample/val.json
override IMAGES := $(OUT)/sample/train
override LABELS := $(if $(value NAMES),$(if $(filter cassl compare,$(goals)),$(IMAGES).json),$(IMAGES).json)
override VAL := $(sample)
else
sample :=
endif

# OUT keeps its default recipe wherever make is called next, as on a login node. Only a GPU's is recorded, so
# runs without a record began with quick. submit.sh sets device_recipe, as it knows what its jobs will have.
ifeq ($(value RECIPE),)
recorded := $(OUT)/.made/recipe
ifeq ($(if $(goals),$(wildcard $(recorded) $(OUT)/*/run.json $(OUT)/compare/*/*/run.json),help),)
ifeq ($(or $(device_recipe),$(shell $(APTDET) train --default-recipe)),quick-gpu)
$(shell mkdir -p $(OUT)/.made && echo quick-gpu >$(recorded))
endif
endif
override RECIPE := $(or $(shell cat $(recorded) 2>/dev/null),quick)
endif

labels := $(call quoted,LABELS)
names := $(call quoted,NAMES)
val := $(call quoted,VAL)

ifeq ($(labels),)
ifneq ($(filter cassl compare,$(goals)),)
$(error make $(goals) needs LABELS=FILE: real boxes to learn from)
else ifneq ($(if $(names),,$(filter finetune fast,$(goals))),)
$(error make $(goals) needs LABELS=FILE, real boxes to learn from, or NAMES=FILE, saved from `make gallery`)
endif
endif
