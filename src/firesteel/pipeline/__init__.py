"""Stages that run side by side, joined by bounded queues: from files and video to answers."""

from firesteel.format.pictures import PICTURE_ENDINGS
from firesteel.pipeline.decoding import MAX_PIXELS, decode
from firesteel.pipeline.flow import Flow, join, run
from firesteel.pipeline.report import Failure, Report, StageLoad
from firesteel.pipeline.resizing import to_rgb
from firesteel.pipeline.running import Run
from firesteel.pipeline.sources import files, items, video
from firesteel.pipeline.stages import Item
from firesteel.pipeline.videos import VIDEO_ENDINGS, frame_rate, from_frame

__all__ = [
    "MAX_PIXELS",
    "PICTURE_ENDINGS",
    "VIDEO_ENDINGS",
    "Failure",
    "Flow",
    "Item",
    "Report",
    "Run",
    "StageLoad",
    "decode",
    "files",
    "frame_rate",
    "from_frame",
    "items",
    "join",
    "run",
    "to_rgb",
    "video",
]
