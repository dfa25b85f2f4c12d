"""The table of detectors. It imports none of them, so that listing them needs no torch."""

DEFAULT_DETECTOR = "lite"

# A recipe's `model.detector` -> the class, within this package.
DETECTORS = {
    "lite": "lite.model:Lite",
    "cascade-mask-rcnn": "rcnn.cascade:CascadeMaskRcnn",
    "deformable-detr": "detr.deformable_detr:DeformableDetr",
    "fcos": "fcos:Fcos",
    "mask-rcnn": "rcnn.model:MaskRcnn",
    "rf-detr": "detr.rf_detr:RfDetr",
    "vidt": "vidt.model:Vidt",
}
