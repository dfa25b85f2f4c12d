# The command lines that several steps share.

# submit.sh sets APTDET_PLAN. Its jobs then set SHARD, SHARDS and PART.
ifdef APTDET_PLAN
proposals := proposals
proposal_files = $</*-of-$$SHARDS.h5
shard := --shard $$SHARD
part := $$PART
else
proposals := proposals.h5
proposal_files = $<
shard :=
part = $@
endif

recipe_option = $(if $(value $1),--recipe $(call quoted,$1))
# $(call start_from,RUN): that run's weights or, with none, the model of the pretraining recipe.
start_from = $(if $1,--init $(OUT)/$1,--model-of $(call quoted,RECIPE))
validate = $(if $(val),--val $(val))

propose = $(APTDET) propose --seed $(SEED) $(PROPOSE)
train = $(APTDET) train -o $(@D) --cache $(CACHE) --move-outdated
pretrain = $(train) $(call recipe_option,RECIPE) --seed $(SEED) $(moved)
finetune = $(train) $(call recipe_option,FINETUNE_RECIPE)
name_boxes = $(APTDET) name $(OUT)/$(FINETUNE_FROM).h5 $(moved) --names $(names) -o $@
# These two apply the run that is the step's first input.
relabel = $(APTDET) relabel $(<D) $(OUT)/images.txt $(shard) --cache $(CACHE) -o $(part)
predict = $(APTDET) predict $(<D) --cache $(CACHE)
