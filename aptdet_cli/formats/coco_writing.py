from aptdet_cli.formats.coco import write_coco, write_coco_results  # noqa: F401, import from formats.coco: this file goes
