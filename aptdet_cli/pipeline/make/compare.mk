# The comparison: a folder for each fraction and seed, with a run and the score of its final weights for each start.

ifneq ($(filter-out none long stage1 stage2 one-class names cassl cassl-stage2,$(STARTS)),)
$(error STARTS=$(STARTS): `make help` lists the starts)
endif
ifneq ($(filter names,$(STARTS)),)
ifeq ($(and $(names),$(val)),)
$(error the start `names` needs NAMES=FILE, and the VAL=FILE that was kept out of their gallery)
endif
endif
ifneq ($(filter-out 0 $(words $(FRACTIONS)),$(words $(FRACTION_RECIPES))),)
$(error FRACTION_RECIPES needs one recipe for each of FRACTIONS, $(FRACTIONS))
endif

ifeq ($(val),)

# A fifth of the labels is set aside. Its photos must stay out of pretraining, which needs runs of its own.
$(call step,held-out/val.json,list,LABELS SEED):
	$(APTDET) subset $(labels) --fraction 0.2 --seed $(SEED) -o $@
compare: SHELL := $(bash)
compare: $(call results,held-out/val.json)
	@$(MAKE) -f $(firstword $(MAKEFILE_LIST)) compare OUT=$(<D) CACHE=$(CACHE) VAL=$< NAMES=

else

$(foreach setting,$(join $(FRACTIONS:%=RECIPE_AT_%:=),$(FRACTION_RECIPES)),$(eval $(setting)))
recipe_at = $(if $(FRACTION_RECIPES),RECIPE_AT_$1,FINETUNE_RECIPE)
# `long` and `one-class` are costly controls, so they run at the first fraction, and `long` with one seed.
starts_at = $(filter-out $(if $(filter $1,$(firstword $(FRACTIONS))),\
  $(if $(filter $2,$(firstword $(SEEDS))),,long),long one-class),$(STARTS))
steps_of = $$(($(foreach run,$1,$$($(APTDET) info --field steps $(OUT)/$(run)) +) 0))

$(call step,one-class,train,stage0.h5 RECIPE SEED):
	$(pretrain) $< --class-agnostic

# $(eval $(call start.NAME,FOLDER,SEED,RECIPE'S SETTING,NAME)) declares the run FOLDER/NAME.
define start.pretrained
$(call step,$1/$4,train,$1/labels.json $4 $3):
	$$(train) $$< $$(call recipe_option,$3) $$(call start_from,$4) --seed $2
endef
start.stage1 = $(start.pretrained)
start.stage2 = $(start.pretrained)
start.one-class = $(start.pretrained)
define start.none
$(call step,$1/none,train,$1/labels.json RECIPE $3):
	$$(train) $$< $$(call recipe_option,$3) $$(call start_from) --seed $2
endef
define start.long
$(call step,$1/long,train,$1/labels.json $1/stage2 stage1 stage2):
	$$(train) $$< $$(call recipe_option,$3) $$(call start_from) --seed $2 --steps $$(call steps_of,$1/stage2 stage1 stage2)
endef
define start.names
$(call step,$1/named.h5,cpu,$1/labels.json $(FINETUNE_FROM).h5 NAMES):
	$$(name_boxes) --labels $$<
$(call step,$1/names,train,$1/named.h5 $(FINETUNE_FROM) $3):
	$$(train) $$< $$(call recipe_option,$3) $$(call start_from,$(FINETUNE_FROM)) --seed $2
endef
start.cassl = $(call cassl,$1/$4,$1/labels.json,,$2,$3,)
start.cassl-stage2 = $(call cassl,$1/$4,$1/labels.json,stage2,$2,$3,)

# $(eval $(call trial,FOLDER,FRACTION,SEED)). `long` reads the length of the run from stage 2, so that comes first.
define trial
$(call step,$1/labels.json,list,train-labels.h5):
	$$(APTDET) subset $$< --fraction $2 --seed $3 -o $$@
$$(foreach start,stage2 $(filter-out stage2,$(call starts_at,$2,$3)),\
  $$(eval $$(call start.$$(start),$1,$3,$(call recipe_at,$2),$$(start))))
$$(foreach start,$(call starts_at,$2,$3),$$(call step,$1/$$(start).json,gpu,$1/$$(start) VAL)):
	$$(predict) $$(val) --quiet | $$(APTDET) evaluate --truth $$(val) --json -o $$@
scores += $(patsubst %,$1/%.json,$(call starts_at,$2,$3))
trials += $1/labels.json
endef
scores :=
trials :=
$(foreach fraction,$(FRACTIONS),$(foreach seed,$(SEEDS),\
  $(eval $(call trial,compare/$(fraction)-seed$(seed),$(fraction),$(seed)))))

$(call step,compare.md,cpu,$(scores) $(trials)):
	@$(APTDET) tabulate $(call results,$(scores)) --plot $(OUT)/compare.png >$@
compare: $(call results,$(scores) compare.md)
	@cat $(OUT)/compare.md
	@echo "Table and plot: $(OUT)/compare.md, $(OUT)/compare.png"

endif
