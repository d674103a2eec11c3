"""The evaluation input pipeline: every image of a split once, prepared as an export does."""

from collections.abc import Sequence

import tensorflow as tf

from ctx_tf.configs import schema
from ctx_tf.dataloaders import parser
from ctx_tf.dataloaders.input_reader import build_options, load_datasets
from ctx_tf.images.graph_decoding import decode_image
from ctx_tf.modeling.factory import build_preprocessor
from ctx_tf.ops.preprocessing import Preprocessor

_MAX_CANVAS_WIDTH = 2**20


def parse_evaluation_example(serialized: tf.Tensor, preprocessor: Preprocessor) -> parser.Example:
    """Prepares an image as an export does.

    Returns:
        `image` [H, W, 3], its `size` [2] without padding, and the `scale` [2] from that size back
        to the stored image's. With tiling, the decoded `pixels`, uint8 [h, w, 3], replace `image`,
        and `size` is the stored image's, as int32.
    """
    features = parser.parse_features(serialized, {"image/encoded": tf.string})
    pixels, size = decode_image(features["image/encoded"], preprocessor.compute_tiled_size)
    if preprocessor.tile_scale:
        return {"pixels": pixels, "size": size, "scale": tf.ones([2])}
    target_size = preprocessor.compute_target_size(size)
    return {
        "image": preprocessor(pixels, target_size),
        "size": tf.cast(target_size, tf.float32),
        "scale": tf.cast(size, tf.float32) / tf.cast(target_size, tf.float32),
    }


def build_evaluation_batches(
    config: schema.Task, context: tf.distribute.InputContext
) -> tf.data.Dataset:
    """Batches of `parse_evaluation_example`, the same number for every replica.

    A batch holds images of one canvas size, so none is padded more than it would be alone. Short
    batches and the last step are filled with repeats, which `image_index` identifies: it is each
    image's position in the split. With tiling, a batch holds one image, and few are decoded ahead,
    because each keeps its full resolution.
    """
    data = config.validation_data
    preprocessor = build_preprocessor(config.model)
    replica_count = context.num_replicas_in_sync
    is_tiled = preprocessor.tile_scale > 0
    batch_size = 1 if is_tiled else max(data.global_batch_size // replica_count, 1)
    local_count = replica_count // context.num_input_pipelines
    first_replica = context.input_pipeline_id * local_count

    def compute_canvas_key(_index: tf.Tensor, serialized: tf.Tensor) -> tf.Tensor:
        target_size = preprocessor.compute_target_size(parser.parse_image_size(serialized))
        canvas_size = tf.cast(preprocessor.compute_canvas_size(target_size), tf.int64)
        return canvas_size[0] * _MAX_CANVAS_WIDTH + canvas_size[1]

    def take_cyclically(columns: Sequence[tf.Tensor], start: int, count: int) -> tuple:
        indices = tf.range(start, start + count) % tf.shape(columns[0])[0]
        return tuple(tf.gather(column, indices) for column in columns)

    def parse_record(index: tf.Tensor, serialized: tf.Tensor) -> parser.Example:
        return parse_evaluation_example(serialized, preprocessor) | {"image_index": index}

    files = list(map(str, load_datasets(data)[0].list_files(data.split)))
    return (
        tf.data.TFRecordDataset(files)
        .enumerate()
        .group_by_window(compute_canvas_key, lambda _, window: window.batch(batch_size), batch_size)
        .map(lambda *batch: take_cyclically(batch, 0, batch_size))
        .batch(replica_count)
        .map(lambda *step: take_cyclically(step, first_replica, local_count))
        .unbatch()
        .unbatch()
        .map(parse_record, None if is_tiled else tf.data.AUTOTUNE)
        .batch(batch_size, drop_remainder=True)
        .prefetch(local_count if is_tiled else 2 * local_count)
        .with_options(build_options())
    )
