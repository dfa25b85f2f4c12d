# The targets that people type, with the scores and reports that they end on.

# Names belong to one clustering, and would be orphaned by a new one.
ifneq ($(and $(names),$(goals),$(wildcard $(OUT)/stage0.h5 $(OUT)/.made/stage0.h5/*)),)
ifeq ($(fresh.stage0.h5)$(if $(filter stage% pretrain,$(goals)),,$(fresh.$(FINETUNE_FROM).h5)),)
$(error $(value NAMES) names the pseudo-classes in $(OUT), which would now be clustered afresh. Nothing was changed. \
  Go back to the images and the IMAGES, VAL, FEATURIZE, PROPOSE, CLUSTER and SEED of that gallery, \
  or run `make gallery` without NAMES and name the new one)
endif
endif

$(call step,report.html,cpu,stage0.h5 stage1 stage1.h5 stage2 stage2.h5):
	$(APTDET) show $(^:/model.safetensors=) $(moved) -o $@

$(call step,val-stage0.h5,gpu,VAL FEATURIZE PROPOSE SEED):
	$(APTDET) featurize $(val) $(FEATURIZE) | $(propose) -o $@
$(foreach stage,stage1 stage2,$(call step,val-$(stage).h5,gpu,$(stage) VAL)):
	$(predict) $(val) -o $@
recall := $(foreach stage,stage0 stage1 stage2,$(call step,recall/$(stage).json,cpu,val-$(stage).h5))
$(recall):
	$(APTDET) evaluate $< --truth $(val) --class-agnostic --json -o $@

# Without VAL, a report shows photos from all over the list: the unlabelled ones, unless none is.
shown := 48
evenly_spaced := awk '/^\// { path[n++] = $$0 } END { for (i = 0; i < n; i++) if (i * $(shown) % n < $(shown)) print path[i] }'
$(call step,shown.txt,list,images.txt LABELS):
	@tr '\0' '\n' <$< | $(evenly_spaced) >$@$(if $(labels),; \
	  if rest=$$($(APTDET) list $@ --without $(labels) 2>/dev/null); then echo "$$rest" >$@; fi)

# $(eval $(call reported,TARGET,RUN)): `make TARGET` makes RUN and its report, and names them.
define reported
$(call step,$2-found.h5,gpu,$2 $(if $(val),VAL,shown.txt)):
	$$(predict) $$(or $$(val),$$(OUT)/shown.txt) -o $$@
$(call step,$2.html,cpu,$2-found.h5 $2):
	$$(APTDET) show $$(OUT)/$2 $$< $$(if $$(val),--truth $$(val),--count $$(shown)) -o $$@
$1: $(call results,$2 $2-found.h5 $2.html)
	@$$(if $$(val),$$(APTDET) evaluate $$(OUT)/$2-found.h5 --truth $$(val),echo "For its AP, add VAL=BOXES.")
	@echo "Detector: $$(OUT)/$2"
	@echo "Report: $$(OUT)/$2.html"
endef

targets := stage0 stage1 pretrain stage2 gallery finetune fast cassl compare
.PHONY: help $(targets)
ifdef APTDET_PLAN
$(targets): SHELL := true
endif

help: ; @:$(info $(HELP))
stage0: $(call results,stage0.h5)
	@echo "Pseudo-labels: $<"
stage1: $(call results,stage0.h5 stage1)
	@echo "Detector: $(OUT)/stage1"
pretrain: $(call results,stage0.h5 stage1 stage1.h5 stage2)
	@echo "Detector: $(OUT)/stage2"
stage2: $(call results,stage0.h5 stage1 stage1.h5 stage2 stage2.h5 report.html) $(if $(val),$(recall))
	@$(if $(val),$(APTDET) tabulate $(recall),echo "For each stage's recall, add VAL=BOXES.")
	@echo "Detector: $(OUT)/stage2"
	@echo "Report: $(OUT)/report.html"
gallery: $(call results,gallery.html gallery.json)
	@echo "Gallery: $<"
	@echo "Name its tiles and save them. Then, with the same settings: make finetune NAMES=names.csv"
$(eval $(call reported,finetune,$(detector)))
$(eval $(call reported,fast,fast))

ifneq ($(filter cassl compare,$(goals)),)
include $(here)make/cassl.mk
endif
ifneq ($(filter compare,$(goals)),)
include $(here)make/compare.mk
endif
