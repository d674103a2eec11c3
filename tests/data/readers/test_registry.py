import json

import pytest

from ctx_tf.data.conversion.readers import registry
from ctx_tf.data.conversion.readers.parsing import read_lines
from ctx_tf.data.conversion.samples import Instance, Labels, Sample
from tests.data.sources import (
    A,
    B,
    convert_files,
    create_expected_contents,
    create_flat_voc,
    read_contents,
)


@pytest.fixture
def isolated_registry(monkeypatch):
    registry.list_readers()
    monkeypatch.setattr(registry._READERS, "entries", dict(registry._READERS.entries))


def test_register_reader_adds_detected_format(isolated_registry, tmp_path):
    @registry.register_reader("boxes", display_name="Box list", suffixes=[".BOX"])
    def read_boxes(context):
        paths = context.source.list_files(".box")
        samples = []
        for path, image in context.find_sidecar_images(dict.fromkeys(paths, "")).items():
            rows = map(str.split, read_lines(path))
            instances = [Instance(name, tuple(map(float, box))) for name, *box in rows]
            samples.append(Sample(path, image, instances, None, image.stem))
        return Labels(samples)

    dataset = convert_files(tmp_path, {"b.jpg": B, "b.box": "dog 2 2 12 12"})
    assert read_contents(dataset) == create_expected_contents(train=[B])
    assert (
        json.loads((dataset.path / "dataset.json").read_bytes())["source"]["format"] == "Box list"
    )
    assert ".box" in registry.get_annotation_suffixes()


@pytest.mark.parametrize("error_type", [KeyError, TypeError, ValueError, AttributeError])
def test_convert_dataset_propagates_reader_bug(error_type, isolated_registry, tmp_path):
    @registry.register_reader("buggy", display_name="Buggy", suffixes=[".xml"])
    def read_with_bug(context):
        with context.log.reading(context.source.list_files(".xml")[0]):
            raise error_type("bug")

    with pytest.raises(error_type, match="bug in the Buggy reader"):
        convert_files(tmp_path, create_flat_voc([A]))
