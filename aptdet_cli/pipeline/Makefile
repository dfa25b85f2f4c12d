# The method, step by step. make runs these steps here, and slurm/submit.sh queues them. Start at `make help`.
# $(call step,RESULT,JOB,INPUTS) stands for OUT/RESULT, and is made again when an input or a setting changes.

# The default detector loses large objects if it learns its own boxes. Its stage 2 learns stage 0's again, in
# shrunk images, and so finds more small things. Its fine-tuning self-trains, and starts from stage 1.
is_default = $(filter quick quick-gpu accurate,$(value RECIPE))
STAGE2_LABELS ?= $(if $(is_default),stage0,stage1)
STAGE2 ?= $(if $(is_default),--set augment.stitch=0.5 --set input.score_power=3 --set schedule.epochs=6)
FINETUNE_FROM ?= $(if $(is_default),stage1,stage2)
here := $(dir $(lastword $(MAKEFILE_LIST)))
include $(here)make/settings.mk $(here)make/steps.mk $(here)make/commands.mk

# Stage 0: find regions in IMAGES, less the photos of VAL, and cluster them into pseudo-classes.
$(call step,images.txt,list,IMAGES):
	$(APTDET) list $(images) -o $@
$(call step,$(proposals),shards,images.txt FEATURIZE PROPOSE SEED):
	$(APTDET) featurize $< $(shard) $(FEATURIZE) | $(propose) -o $(part)
$(call step,stage0.h5,cpu,$(proposals) CLUSTER SEED):
	$(APTDET) cluster $(proposal_files) $(moved) --seed $(SEED) $(CLUSTER) -o $@

# Stage 1 learns those labels, and in the paper stage 2 learns stage 1's.
$(call step,stage1,train,stage0.h5 RECIPE SEED):
	$(pretrain) $<
$(call step,stage1.h5,shards,stage1 images.txt):
	$(relabel)
$(call step,stage2,train,$(STAGE2_LABELS).h5 stage1 RECIPE $(if $(STAGE2),STAGE2) SEED):
	$(pretrain) $< --init $(OUT)/stage1 $(STAGE2)
$(call step,stage2.h5,shards,stage2 images.txt):
	$(relabel)

# Real classes come from names typed into the gallery, from labels, or from both.
$(call step,gallery.html,cpu,$(FINETUNE_FROM).h5):
	$(APTDET) gallery $< $(moved) -o $@
$(call step,gallery.json,cpu,$(FINETUNE_FROM).h5):
	$(APTDET) gallery $< $(moved) --json -o $@
$(call step,train-labels.h5,list,LABELS VAL):
	$(APTDET) $(if $(val),subset $(labels) --without $(val),convert $(labels)) -o $@
$(call step,named.h5,cpu,$(if $(labels),train-labels.h5) $(FINETUNE_FROM).h5 NAMES):
	$(name_boxes) $(if $(labels),--labels $<)
$(call step,finetune,train,$(if $(names),named.h5,train-labels.h5) $(FINETUNE_FROM) images.txt FINETUNE_RECIPE VAL SEED):
	$(finetune) $< --init $(OUT)/$(FINETUNE_FROM) --unlabelled $(OUT)/images.txt --seed $(SEED) $(validate)

# For real time, a small convolutional student learns what that detector finds.
$(call step,finetune.h5,shards,finetune images.txt):
	$(relabel) --min-score 0.25
$(call step,fast,train,finetune.h5 FAST_RECIPE VAL SEED):
	$(train) $< $(moved) $(call recipe_option,FAST_RECIPE) --seed $(SEED) $(validate)

# The run that `make finetune` scores and names.
detector := finetune
include $(here)make/targets.mk
