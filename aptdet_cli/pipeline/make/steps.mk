# When a step is out of date. Times play no part, since copying a project resets them.
#
# Each setting has a key: a checksum of its text, or of the content of the files that it names. A step's key
# is a checksum of its inputs' keys. step.sh records it beside the result, as OUT/.made/RESULT/KEY@PLACE,
# where PLACE stands for the folder that the images were in. A step without that record is out of date.

# macOS has make 3.81, which ignores .SHELLFLAGS.
bash := bash -euo pipefail
SHELL := $(bash)
.DEFAULT_GOAL := help
.SUFFIXES:
MAKEFLAGS += --no-print-directory
always := $(findstring B,$(firstword -$(MAKEFLAGS)))
outdated := outdated-$(shell date +%Y%m%d-%H%M%S)-$(shell echo $$$$)

# $(call checksum,SETTING,COMMAND): of what COMMAND prints. So a mistake in a setting shows before any work.
checksum = $(if $(goals),$(or $(shell sum=$$({ $2; } | cksum) && echo $${sum%% *}),$(error cannot read the $1 given)),0)
# The first line of the JSON says where the images are, which must not count.
boxes_key = $(call checksum,$1,$(APTDET) list --quiet --fingerprint $2 && $(APTDET) convert --quiet $2 | sed 1d)
recipe_key = $(call checksum,$1,$(APTDET) recipes $(or $(call quoted,$1),quick-finetune) | \
  sed -e 's/^$(hash).*//' -e 's/  *$(hash) .*//' -e '/^$$/d')

key.NAMES := $(if $(names),$(call checksum,NAMES,cat <$(names)),none)
ifeq ($(if $(sample),,$(goals)),)
$(foreach name,key.IMAGES key.LABELS key.VAL place,$(eval $(name) := sample))
images := $(IMAGES)
else
key.LABELS := $(if $(labels),$(call boxes_key,LABELS,$(labels)),none)
key.VAL := $(if $(val),$(call boxes_key,VAL,$(val)),none)
survey := $(shell bash $(here)make/survey.sh $(OUT)/.made/survey $(call quoted,IMAGES) $(or $(val),'') $(key.VAL) \
  $(or $(call quoted,EVERY),'') $(APTDET))
key.IMAGES := $(or $(firstword $(survey)),$(error cannot read the IMAGES given))
images := $(OUT)/.made/survey/images.txt
images_root := $(subst $(key.IMAGES) ,,$(survey))
place := $(call checksum,IMAGES,echo $(call quoted,images_root))
endif

# $(call key_of,INPUT): of an earlier step, or of a setting, which is worked out when it is first needed.
key_of = $(if $(key.$1),,$(eval key.$1 := $(call setting_key,$1)))$(key.$1)
setting_key = $(if $(filter undefined,$(origin $1)),$(error $1 is neither a setting nor an earlier step),$(if \
  $(findstring RECIPE,$1),$(call recipe_key,$1),$(call checksum,$1,echo $1 $(call quoted,$1))))

# $(call results,STEPS): their files, to use as prerequisites.
results = $(foreach name,$1,$(file.$(name)))
# Results made while the images lay elsewhere. The commands that open their images are told the new place.
elsewhere :=
moved = $(if $(filter $(elsewhere),$(inputs.$(result))),--images $(call quoted,images_root))

# $(call step,RESULT,JOB,INPUTS) declares a step, whose recipe is one command line. JOB says what it needs:
#   list    seconds. It is made whenever another step needs it, and by submit.sh itself
#   cpu     no GPU
#   gpu     one GPU, if there is one
#   shards  the same, and submit.sh splits it: its command has $(shard), and writes to $(part)
#   train   all the GPUs. RESULT is a run
step = $(eval $(value declare_step))$(file.$1)
define declare_step
file.$1 := $(OUT)/$1$(if $(filter train,$2),/model.safetensors)
inputs.$1 := $(strip $(foreach input,$3,$(if $(file.$(input)),$(input))))
key.$1 := $(call checksum,$1,echo $(1:.h5=) $(foreach input,$3,$(call key_of,$(input))))
records := $(if $(filter list,$2),,$(notdir $(wildcard $(OUT)/.made/$1/$(key.$1)@*)))
elsewhere += $(if $(filter-out %@$(place),$(records)),$1)
# A folder of shards may lack some, which submit.sh finds out.
fresh.$1 := $(and $(records),$(wildcard $(file.$1)),$(suffix $(file.$1)),$(if $(always),,yes))
$(file.$1): result := $1
$(file.$1): SHELL := bash $(here)make/step.sh $(OUT) $(outdated) $1 $(key.$1)@$(place) $2 $(inputs.$1)
ifeq ($(fresh.$1),)
.PHONY: $(file.$1)
$(file.$1): $(call results,$(inputs.$1)) | $(sample)
endif
endef

ifneq ($(sample),)
$(sample): SHELL := $(bash)
$(sample):
	$(APTDET) sample $(@D)
endif
