"""YOLOv8, v9 and 11, also for masks and poses: a box in pixels and a score for each class."""

from int8doctor.metrics.decoders.columns import column_tables
from int8doctor.metrics.decoders.decoder import Head, Observed


def recognise(observed: Observed, named: bool) -> Head | None:
    for table in column_tables(observed):
        if observed.forced or table.look_like_boxes:
            return table.head("yolov8", observed.box_coding(table.boxes), objectness=False)
    return None
