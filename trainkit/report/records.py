"""metrics.jsonl and TensorBoard's events. Both only grow, so a checkpoint marks them by their lengths."""

import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.base.files import explaining, strict_json


class Events:
    """A TensorBoard file, written without the thread and the imports of SummaryWriter."""

    def __init__(self, file: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter(file)
        if not file.tell():
            self.write(self._event(file_version="brain.Event:2"))

    def write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
        self._writer.flush()

    def summary(self, summary: Any) -> None:
        self.write(self._event(summary=summary))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = self._event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.write(event)

    def text(self, step: int, tag: str, text: str) -> None:
        event = self._event(step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = 7  # a string
        value.tensor.string_val.append(f"```\n{text}\n```".encode())
        self.write(event)

    def image(self, step: int, tag: str, pixels: Any) -> None:
        """`pixels` are bytes, as [height, width, channels]."""
        from PIL import Image

        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(png := io.BytesIO(), "PNG")
        event = self._event(step=step)
        image = event.summary.value.add(tag=tag).image
        image.height, image.width, image.colorspace = pixels.shape
        image.encoded_image_string = png.getvalue()
        self.write(event)


class Records:
    def __init__(self, folder: Path, marks: list[int] | None = None) -> None:
        """Anything past the `marks` came after the checkpoint, and is about to be written again."""
        self.folder = folder
        paths = folder / "metrics.jsonl", folder / "tensorboard" / "events.out.tfevents.trainkit"
        with explaining(folder):
            paths[1].parent.mkdir(exist_ok=True)
            self._files = [open(path, "ab") for path in paths]  # noqa: SIM115 - closed by `close`
            for file, mark in zip(self._files, marks or [0, 0], strict=True):
                file.seek(file.truncate(min(mark, file.tell())))
            self.events = Events(self._files[1])

    def write(self, step: int, epoch: int, values: dict[str, float], gauges: Mapping[str, float]) -> None:
        """Log values. `gauges` are times and memory, which differ from run to run and so go only to TensorBoard."""
        with explaining(self.folder):
            self._files[0].write(json.dumps(strict_json({"step": step, "epoch": epoch, **values})).encode() + b"\n")
            self._files[0].flush()
            self.events.scalars(step, {**values, **gauges})

    def text(self, step: int, tag: str, text: str) -> None:
        with explaining(self.folder):
            self.events.text(step, tag, text)

    def image(self, step: int, tag: str, pixels: Any) -> None:
        with explaining(self.folder):
            self.events.image(step, tag, pixels)

    def marks(self) -> list[int]:
        with explaining(self.folder):
            for file in self._files:
                os.fsync(file.fileno())
        return [file.tell() for file in self._files]

    def close(self) -> None:
        with explaining(self.folder):
            for file in self._files:
                file.close()
