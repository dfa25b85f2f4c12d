# The aptdet pipeline. Run `make help` for its targets and settings.

APTDET ?= aptdet
OUT ?= out
RECIPE ?= quick
SEED ?= 0
FRACTIONS ?= 0.05 0.2
SEEDS ?= 0 1 2
STARTS ?= none stage1 stage2
LABELLER_RECIPE := $(or $(LABELLER_RECIPE),$(FINETUNE_RECIPE))
WARMUP_RECIPE ?= quick-cassl-warmup
CACHE ?= $(OUT)/cache

define HELP
make stage0    pseudo-labels from IMAGES
make stage1    a detector trained on them
make stage2    a detector trained on stage 1's own labels, and a report
make finetune  stage 2, fine-tuned on LABELS
make cassl     CA-SSL on LABELS and IMAGES; CASSL_FROM=stage2 starts it from stage 2
make compare   AP by number of labelled images, with and without pretraining

IMAGES=DIR     unlabelled images (default: a built-in sample, composed from a few photos)
LABELS=FILE    real boxes to learn from
VAL=FILE       real boxes to score on; their photos stay out of pretraining
OUT=DIR        where everything goes (default: out)
RECIPE=NAME    the pretraining recipe, or a TOML file (default: quick)
FINETUNE_RECIPE, LABELLER_RECIPE, WARMUP_RECIPE    likewise, for the later stages
FEATURIZE, PROPOSE, CLUSTER    more options for those commands
FRACTIONS, SEEDS, STARTS       what compare tries; the starts are none, long, stage1, stage2,
                               one-class, cassl and cassl-stage2
endef

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.SUFFIXES:
.PHONY: help stage0 stage1 stage2 finetune cassl compare
MAKEFLAGS += --no-print-directory

help: ; @:$(info $(HELP))

ifneq ($(filter-out help,$(MAKECMDGOALS)),)

# A user's text reaches the shell as one quoted word, whatever it holds. $(call quoted,VARIABLE)
quoted = '$(subst ','\'',$(value $1))'
ifneq ($(words $(OUT))$(strip $(foreach c,: ; % = ' " ` & | * ? < > $$ \ ( ),$(findstring $c,$(value OUT)))),1)
$(error OUT=$(value OUT): make cannot use spaces or shell characters in its targets; choose a plainer name)
endif
unexport IMAGES LABELS VAL RECIPE

# $(call stamp,NAME,COMMAND): an empty file named after what COMMAND prints. A change of images,
# recipe or options thus makes a new file, and make redoes just what depends on it.
stamp = $(OUT)/.stamps/$1/$(or $(shell set -o pipefail; sum=$$({ $2; } | cksum) && echo $${sum%% *}),\
  $(error cannot read the $1 that were given))
recipe_stamp = $(call stamp,$1,$(if $($2),$(APTDET) recipes $(call quoted,$2) &&) echo $(SEED))
recipe_option = $(if $($1),--recipe $(call quoted,$1))

$(OUT)/.stamps/%:
	@mkdir -p $(@D) && rm -f $(@D)/* && touch $@

ifeq ($(value IMAGES),)
ifneq ($(value LABELS)$(value VAL),)
$(error LABELS= and VAL= need IMAGES= too: the folder of images to pretrain on)
endif
ifeq ($(wildcard $(OUT)/images.txt $(OUT)/sample),$(OUT)/images.txt)
$(error $(OUT) holds work on your own images; give IMAGES= again, or another OUT= for the sample)
endif
override IMAGES := $(OUT)/sample/train
override LABELS := $(OUT)/sample/train.json
override VAL := $(OUT)/sample/val.json
images_stamp := $(call stamp,images,echo sample) $(VAL)
labels_stamp := $(call stamp,labels,echo sample) $(VAL)
val_stamp := $(call stamp,validation-labels,echo sample) $(VAL)
$(VAL):
	$(APTDET) sample $(@D)
else
images_stamp = $(call stamp,images,$(list_images) --stat --quiet)
# Listing the labelled images shows now, and not after pretraining, if they cannot be found.
labels_stamp := $(call stamp,labels,$(if $(value LABELS),\
  $(APTDET) list --quiet $(call quoted,LABELS) >/dev/null && cat $(call quoted,LABELS),:))
val_stamp := $(call stamp,validation-labels,$(if $(value VAL),cat $(call quoted,VAL),:))
endif

labels := $(call quoted,LABELS)
val := $(if $(value VAL),$(call quoted,VAL))
list_images := $(APTDET) list $(call quoted,IMAGES) $(if $(val),--without $(val))
images_stamp := $(images_stamp)
stage0_stamp := $(call stamp,options,echo $(call quoted,FEATURIZE) $(call quoted,PROPOSE) $(SEED))
cluster_stamp := $(call stamp,cluster-options,echo $(call quoted,CLUSTER) $(SEED))
pretrain_stamp := $(call recipe_stamp,recipes,RECIPE)

# `train` leaves a matching run as it is, so `touch` tells make that it is up to date.
train = $(APTDET) train -o $(@D) --cache $(CACHE) --move-outdated
pretrain = $(train) --recipe $(call quoted,RECIPE) --seed $(SEED)
propose = $(APTDET) propose --seed $(SEED) $(PROPOSE)
predict = $(APTDET) predict $(<D) $(val) --cache $(CACHE)
model := model.safetensors

# AptDet

$(OUT)/images.txt: $(images_stamp)
	$(list_images) -o $@
$(OUT)/proposals.h5: $(OUT)/images.txt $(stage0_stamp)
	$(APTDET) featurize $< $(FEATURIZE) | $(propose) -o $@
$(OUT)/stage0.h5: $(OUT)/proposals.h5 $(cluster_stamp)
	$(APTDET) cluster $< --seed $(SEED) $(CLUSTER) -o $@
$(OUT)/stage1/$(model): $(OUT)/stage0.h5 $(pretrain_stamp)
	$(pretrain) $< && touch $@
$(OUT)/stage1.h5: $(OUT)/stage1/$(model) $(OUT)/stage0.h5
	$(APTDET) relabel $(<D) $(OUT)/stage0.h5 --cache $(CACHE) -o $@
$(OUT)/stage2/$(model): $(OUT)/stage1.h5
	$(pretrain) $< --init $(OUT)/stage1 && touch $@
$(OUT)/stage2.h5: $(OUT)/stage2/$(model) $(OUT)/stage0.h5
	$(APTDET) relabel $(<D) $(OUT)/stage0.h5 --cache $(CACHE) -o $@
$(OUT)/report.html: $(OUT)/stage2.h5
	$(APTDET) show $(addprefix $(OUT)/,stage0.h5 stage1 stage1.h5 stage2 stage2.h5) -o $@

$(OUT)/val-stage0.h5: $(val_stamp) $(stage0_stamp)
	$(APTDET) featurize $(val) $(FEATURIZE) | $(propose) -o $@
$(OUT)/val-stage1.h5 $(OUT)/val-stage2.h5: $(OUT)/val-%.h5: $(OUT)/%/$(model) $(val_stamp)
	$(predict) -o $@
recall := $(foreach stage,0 1 2,$(OUT)/recall/stage$(stage).json)
$(recall): $(OUT)/recall/%.json: $(OUT)/val-%.h5
	@mkdir -p $(@D)
	$(APTDET) evaluate $< --truth $(val) --class-agnostic --json -o $@

stage0: $(OUT)/stage0.h5
	@echo "Pseudo-labels: $<"
stage1: $(OUT)/stage1/$(model)
	@echo "Detector: $(<D)"
stage2: $(OUT)/report.html $(if $(val),$(recall))
	@$(if $(val),$(APTDET) tabulate $(recall),echo "For each stage's recall, add VAL=BOXES.")
	@echo "Detector: $(OUT)/stage2"
	@echo "Report: $<"

# Learning from real labels

ifneq ($(filter finetune cassl compare,$(MAKECMDGOALS)),)
ifeq ($(value LABELS),)
$(error make $(MAKECMDGOALS) needs LABELS=FILE: real boxes to learn from)
endif
finetune_stamp := $(call recipe_stamp,fine-tuning-recipes,FINETUNE_RECIPE) \
  $(call stamp,models,$(APTDET) recipes $(call quoted,RECIPE))
cassl_stamp := $(call recipe_stamp,warm-up-recipes,WARMUP_RECIPE) $(call recipe_stamp,labeller-recipes,LABELLER_RECIPE)
finetune = $(train) $(call recipe_option,FINETUNE_RECIPE)
from = $(if $1,--init $(OUT)/$1,--model-of $(call quoted,RECIPE))

# $(call cassl,FOLDER,LABELS,WHAT LABELS DEPEND ON,STARTING RUN,SEED,LAST OPTIONS)
define cassl
$1-labeller/$(model): $3 $(finetune_stamp) $(cassl_stamp) $(if $4,$(OUT)/$4/$(model))
	$$(train) $2 --class-agnostic $$(call recipe_option,LABELLER_RECIPE) $$(call from,$4) --seed $5 && touch $$@
$1-labels.h5: $1-labeller/$(model) $(OUT)/images.txt
	$$(APTDET) relabel $$(<D) $(OUT)/images.txt --min-score 0.2 --cache $$(CACHE) -o $$@
$1-warmup/$(model): $1-labels.h5
	$$(train) $$< --class-agnostic $$(call recipe_option,WARMUP_RECIPE) $$(call from,$4) --seed $5 && touch $$@
$1/$(model): $1-warmup/$(model)
	$$(finetune) $2 --init $$(<D) --seed $5 $6 && touch $$@
endef

validate = $(if $(val),--val $(val))
$(OUT)/finetune/$(model): $(OUT)/stage2/$(model) $(labels_stamp) $(val_stamp) $(finetune_stamp)
	$(finetune) $(labels) --init $(<D) --seed $(SEED) $(validate) && touch $@
cassl_run := cassl$(addprefix -,$(CASSL_FROM))
$(eval $(call cassl,$(OUT)/$(cassl_run),$$(labels),$(labels_stamp) $(val_stamp),$(CASSL_FROM),$(SEED),$$(validate)))

finetune: $(OUT)/finetune/$(model)
cassl: $(OUT)/$(cassl_run)/$(model)
finetune cassl:
	@$(if $(val),$(predict) --quiet | $(APTDET) evaluate --truth $(val))
	@echo "Detector: $(<D)"

# The comparison: one folder for each fraction and seed, holding a run and a score for each start.

$(OUT)/one-class/$(model): $(OUT)/stage0.h5 $(pretrain_stamp)
	$(pretrain) $< --class-agnostic && touch $@

steps_of = $$(sed -n 's/^  "steps": \([0-9]*\).*/\1/p' $(dir $1)run.json)
# `long` and `one-class` are costly controls, so they run at the first fraction, and `long` with one seed.
starts_at = $(filter-out $(if $(filter $1,$(firstword $(FRACTIONS))),\
  $(if $(filter $2,$(firstword $(SEEDS))),,long),long one-class),$(STARTS))

# $(call trial,FOLDER,FRACTION,SEED)
define trial
$1/labels.json: $(labels_stamp)
	@mkdir -p $1
	$$(APTDET) subset $$(labels) --fraction $2 --seed $3 -o $$@
$1/none/$(model): $1/labels.json $(finetune_stamp)
	$$(finetune) $$< $$(call from) --seed $3 && touch $$@
$1/long/$(model): $1/labels.json $1/stage2/$(model) $(OUT)/stage1/$(model) $(OUT)/stage2/$(model)
	$$(finetune) $$< $$(call from) --seed $3 \
	  --steps $$$$(($$(foreach run,$$(filter %/$(model),$$^),$$(call steps_of,$$(run)) +) 0)) && touch $$@
$(foreach start,stage1 stage2 one-class,$1/$(start)/$(model)): $1/%/$(model): $1/labels.json $(OUT)/%/$(model) $(finetune_stamp)
	$$(finetune) $$< --init $(OUT)/$$* --seed $3 && touch $$@
$(call cassl,$1/cassl,$1/labels.json,$1/labels.json,,$3)
$(call cassl,$1/cassl-stage2,$1/labels.json,$1/labels.json,stage2,$3)
$(foreach start,$(call starts_at,$2,$3),$1/$(start).json): $1/%.json: $1/%/$(model) $(val_stamp)
	$$(predict) --quiet | $$(APTDET) evaluate --truth $$(val) --json -o $$@
scores += $(foreach start,$(call starts_at,$2,$3),$1/$(start).json)
endef

ifneq ($(val),)
$(foreach fraction,$(FRACTIONS),$(foreach seed,$(SEEDS),\
  $(eval $(call trial,$(OUT)/compare/$(fraction)-seed$(seed),$(fraction),$(seed)))))
compare: $(scores)
	@$(APTDET) tabulate $^ --plot $(OUT)/compare.png | tee $(OUT)/compare.md
	@echo "Table and plot: $(OUT)/compare.md, $(OUT)/compare.png"
else
# A fifth of the labels is set aside. Its photos must stay out of pretraining, which needs runs of its own.
$(OUT)/held-out/val.json: $(labels_stamp) $(stage0_stamp)
	@mkdir -p $(@D)
	$(APTDET) subset $(labels) --fraction 0.2 --seed $(SEED) --rest -o $(@D)/train.json
	$(APTDET) subset $(labels) --fraction 0.2 --seed $(SEED) -o $@
compare: $(OUT)/held-out/val.json
	@$(MAKE) -f $(firstword $(MAKEFILE_LIST)) compare OUT=$(<D) CACHE=$(CACHE) LABELS=$(<D)/train.json VAL=$<
endif
endif
endif
