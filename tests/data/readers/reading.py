"""Runs format detection and the readers on generated files, without writing a dataset."""

import numpy as np
import pytest

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.format_detection import read_labels
from ctx_tf.data.conversion.source import Source
from tests.data.sources import write_files


class ReadResult:
    def __init__(self, tmp_path, files, format_name=None):
        source = Source(write_files(tmp_path / "raw", files))
        self.log = ConversionLog(source.root)
        self.format_name, self.labels = read_labels(source, self.log, format_name)
        self.log.raise_problems()
        samples = self.labels.samples
        self.instances = {sample.image.stem: sample.instances for sample in samples}
        self.splits = sorted((sample.image.stem, sample.split) for sample in samples)
        self.omissions = [entry.cause for entry in self.log.omissions]
        self.repairs = [entry.cause for entry in self.log.repairs]
        self.objects = {sample.image.stem: _list_objects(sample) for sample in samples}


def approximate(*objects, tolerance=0.05):
    return [pytest.approx(entry, abs=tolerance) for entry in objects]


def _list_objects(sample):
    """Returns (class, xmin, ymin, xmax, ymax) in pixels of a scene of the default size."""
    scale = (64, 48, 64, 48) if sample.normalized else 1
    return [(i.name, *np.multiply(i.box, scale).round(2).tolist()) for i in sample.instances]
