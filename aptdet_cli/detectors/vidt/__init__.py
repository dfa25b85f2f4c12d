"""ViDT+: detection tokens inside a Swin backbone, with a deformable decoder as its neck."""
