"""The training input pipeline: which worker reads which images, and in which batches."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.data.dataset import Dataset
from ctx_tf.dataloaders import parser
from ctx_tf.dataloaders.feature_cache import ArrayStore, FeatureCache
from ctx_tf.modeling.detector import Detector
from ctx_tf.modeling.factory import build_preprocessor
from ctx_tf.ops.preprocessing import Preprocessor
from ctx_tf.structures.class_mapping import build_label_map
from ctx_tf.utils.errors import UserError

# A serialized example and the index of its dataset.
type Record = tuple[tf.Tensor, tf.Tensor]

_MAX_OPEN_FILES = 16
_MAX_PARALLEL_MISSES = 2
_SORTED_BATCH_COUNT = 8
# Each sampler adds its own small offset to an image's seed.
_SEEDS_PER_IMAGE = 8


def load_datasets(config: schema.Data) -> list[Dataset]:
    paths = [config.input_path] if isinstance(config.input_path, str) else config.input_path
    return [Dataset.load(Path(path)) for path in paths]


def build_training_batches(
    config: schema.Task,
    context: tf.distribute.InputContext,
    first_step: int = 0,
    model: Detector | None = None,
    cache_directory: str | None = None,
) -> tf.data.Dataset:
    """Endless per-replica batches of `parser.parse_training_example`, padded with zeros.

    The order follows from the seed and `first_step`, so a resumed run does not repeat the images
    that it started with. With fixed views and a `model` that has frozen layers, their features
    replace the images, and are cached in `cache_directory`.
    """
    data = config.train_data
    seed = int(np.random.default_rng([data.seed or 0, first_step]).integers(2**31))
    datasets = load_datasets(data)
    label_maps = [build_label_map(dataset.classes, config.classes) for dataset in datasets]
    label_maps = tf.ragged.constant(label_maps).to_tensor()
    preprocessor = build_preprocessor(config.model)

    cache = None
    if data.view_count and model is not None and model.has_frozen_inputs:
        store = ArrayStore(int(data.feature_cache_gib * 2**30), cache_directory)
        cache = FeatureCache(model, store)

    def parse_view(record: Record, seed: tf.Tensor, view_index: tf.Tensor | None) -> parser.Example:
        serialized, dataset_index = record
        example = parser.parse_training_example(
            serialized,
            label_maps[dataset_index],
            seed,
            preprocessor,
            data.parser,
            config.model.include_mask,
            view_index,
        )
        return _pad_to_max_canvas(example, preprocessor) if data.pad_to_input_size else example

    def parse_record(index: tf.Tensor, record: Record) -> parser.Example:
        global_index = index * context.num_input_pipelines + context.input_pipeline_id
        example_seed = tf.stack([tf.constant(seed, tf.int64), global_index * _SEEDS_PER_IMAGE])
        if not data.view_count:
            return parse_view(record, example_seed, None)
        view_index, view_seed = _select_view(record, example_seed, data)
        parse = functools.partial(parse_view, record, view_seed, view_index)
        example = parse() if cache is None else cache.read_example(view_seed, parse)
        return example | {"seed": example_seed}  # Anchors and RoIs are sampled anew.

    replica_batch_size = context.get_per_replica_batch_size(data.global_batch_size)
    local_replica_count = context.num_replicas_in_sync // context.num_input_pipelines
    records = read_worker_records(datasets, data.get_split_names(), context, seed)
    records = records.shuffle(data.shuffle_buffer_size, seed)
    options = build_options()
    if cache is not None:  # A miss blocks its thread, and the backbone needs the shared ones.
        options.threading.private_threadpool_size = 2 * _MAX_PARALLEL_MISSES
    return (
        _repeat_sorted_by_orientation(records, replica_batch_size * local_replica_count)
        .enumerate()
        .map(parse_record, _MAX_PARALLEL_MISSES if cache else tf.data.AUTOTUNE, deterministic=True)
        .padded_batch(replica_batch_size, drop_remainder=True)
        .prefetch(2 * local_replica_count)
        .with_options(options)
    )


def _select_view(
    record: Record, example_seed: tf.Tensor, data: schema.Data
) -> tuple[tf.Tensor, tf.Tensor]:
    """Draws a view. Returns its index and its int64 [2] seed, which are the same in every epoch."""
    serialized, dataset_index = record
    draw_seed = tf.random.experimental.stateless_fold_in(example_seed, 1)
    view_index = tf.random.stateless_uniform([], draw_seed, 0, data.view_count, tf.int64)
    record_hash = tf.strings.to_hash_bucket_fast(serialized, 2**62)
    stream = (tf.cast(dataset_index, tf.int64) * data.view_count + view_index) * 2**32
    # Images start at different flips, so that a single view is flipped for half of them.
    return view_index + record_hash % 4, tf.stack([record_hash, stream + (data.seed or 0)])


def read_worker_records(
    datasets: Sequence[Dataset],
    splits: Sequence[str],
    context: tf.distribute.InputContext,
    seed: int,
) -> tf.data.Dataset:
    """One epoch of this worker's share: serialized examples, each with its dataset's index."""
    worker_count, worker = context.num_input_pipelines, context.input_pipeline_id
    stored_splits = [
        (dataset_index, dataset, name)
        for dataset_index, dataset in enumerate(datasets)
        for split in splits
        for name in dataset.resolve_split(split)
    ]
    if max(dataset.splits[split].pictures for _, dataset, split in stored_splits) < worker_count:
        raise UserError(f"The training data has fewer images than the {worker_count} workers.")
    shares = []  # A file, its dataset's index, and the stride and offset of the records to read.
    for dataset_index, dataset, split in stored_splits:
        files = list(map(str, dataset.list_files(split)))
        # Each worker reads the same number of whole files, and part of each remaining one.
        whole_count = len(files) - len(files) % worker_count
        shares += [(x, dataset_index, 1, 0) for x in files[worker:whole_count:worker_count]]
        # The offsets continue from file to file, so that the shares stay equal.
        starts = np.cumsum([0, *dataset.splits[split].count_shard_records()[:-1]]).tolist()
        shares += [
            (file, dataset_index, worker_count, (worker - start) % worker_count)
            for file, start in zip(files[whole_count:], starts[whole_count:], strict=True)
        ]

    def read_share(
        file: tf.Tensor, dataset_index: tf.Tensor, stride: tf.Tensor, offset: tf.Tensor
    ) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(file)
        records = records.shard(tf.cast(stride, tf.int64), tf.cast(offset, tf.int64))
        return records.map(lambda serialized: (serialized, dataset_index))

    return (
        tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*shares, strict=True))))
        .shuffle(len(shares), seed)
        .interleave(read_share, cycle_length=_MAX_OPEN_FILES)
    )


def _repeat_sorted_by_orientation(records: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    """Repeats an epoch of `read_worker_records`, so that most batches have one orientation.

    Portrait and landscape images in one batch are both padded to a square. Sorting a few batches
    at a time never holds back an image of a rare orientation, nor moves one out of its epoch.
    """

    def sort_window(indices: tf.Tensor, window: tuple[tf.Tensor, tf.Tensor]) -> tuple:
        heights, widths = tf.unstack(parser.parse_image_size(window[0]), 2, axis=-1)
        epochs = tf.cumsum(tf.cast(tf.equal(indices, 0), tf.int32))
        order = tf.argsort(2 * epochs + tf.cast(heights > widths, tf.int32), stable=True)
        return tuple(tf.gather(column, order) for column in window)

    windows = records.enumerate().repeat().batch(_SORTED_BATCH_COUNT * batch_size)
    return windows.map(sort_window).unbatch()


def _pad_to_max_canvas(example: parser.Example, preprocessor: Preprocessor) -> parser.Example:
    """Leaves one image shape for each orientation, because cuDNN tunes every new shape."""
    landscape = tf.constant(preprocessor.compute_max_canvas_size())
    is_portrait = example["size"][0] > example["size"][1]
    canvas_size = tf.where(is_portrait, landscape[::-1], landscape)
    margin = tf.maximum(canvas_size - tf.shape(example["image"])[:2], 0)
    image = tf.pad(example["image"], [[0, margin[0]], [0, margin[1]], [0, 0]])
    return example | {"image": tf.ensure_shape(image, [None, None, 3])}


def build_options() -> tf.data.Options:
    """Closing a distributed iterator waits up to a minute for the autotuner. Maps stay parallel."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return options
