# CA-SSL: a class-agnostic labeller, a warm-up on its boxes, then fine-tuning.

# $(eval $(call cassl,RUN,LABELS,STARTING RUN OR NONE,SEED,FINE-TUNING RECIPE'S SETTING,VAL OR NONE))
define cassl
$(call step,$1-labeller,train,$2 $(or $3,RECIPE) $(call labeller_recipe,$5) SEED):
	$$(train) $$< --class-agnostic $$(call recipe_option,$(call labeller_recipe,$5)) $$(call start_from,$3) --seed $4
$(call step,$1-labels.h5,shards,$1-labeller images.txt):
	$$(relabel) --min-score 0.2
$(call step,$1-warmup,train,$1-labels.h5 $3 WARMUP_RECIPE):
	$$(train) $$< $$(moved) --class-agnostic $$(call recipe_option,WARMUP_RECIPE) $$(call start_from,$3) --seed $4
$(call step,$1,train,$2 $1-warmup $5 $6):
	$$(train) $$< $$(call recipe_option,$5) --init $$(OUT)/$1-warmup --seed $4 $(if $6,$$(validate))
endef
labeller_recipe = $(if $(value LABELLER_RECIPE),LABELLER_RECIPE,$1)

cassl_run := cassl$(addprefix -,$(CASSL_FROM))
$(eval $(call cassl,$(cassl_run),train-labels.h5,$(CASSL_FROM),$(SEED),FINETUNE_RECIPE,VAL))
$(eval $(call reported,cassl,$(cassl_run)))
