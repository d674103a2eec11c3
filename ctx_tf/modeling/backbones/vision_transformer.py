"""DINOv2's vision transformer, with padding masked and a patch stride of 16.

Weights have the names of the Hugging Face checkpoints. The embeddings, the residual stream, the
layer normalizations and the attention logits are float32 in every precision. In bfloat16, the
pixels and the logits would cause most of the rounding error.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from ctx_tf.modeling.backbones.weights import Assignments, PretrainedLayer, PretrainedTensors
from ctx_tf.ops.padding_masks import compute_valid_mask

BLOCK_COUNT = 12
PATCH_STRIDE = 16
_PRETRAINED_PATCH_SIZE = 14
_PRETRAINED_GRID_SIZE = 37
_OUTPUT_BLOCKS = (6, 9, 12)
_MLP_RATIO = 4
_LAYER_NORM_EPSILON = 1e-6
_CUBIC_COEFFICIENT = -0.75  # PyTorch's. TensorFlow's bicubic resize uses -0.5.
_MASKED_LOGIT = -1e9
# Half-precision matrix multiplication on a GPU needs dimensions that are multiples of 8.
_TOKEN_ALIGNMENT = 8


class _Dense(tf_keras.layers.Dense):
    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        yield self.kernel, tensors.read_tensor(f"{self.name}.weight", *self.kernel.shape[::-1]).T
        yield self.bias, tensors.read_tensor(f"{self.name}.bias", self.units)


class _LayerNorm(tf_keras.layers.LayerNormalization):
    def __init__(self, name: str) -> None:
        super().__init__(epsilon=_LAYER_NORM_EPSILON, name=name, dtype="float32")

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        yield self.gamma, tensors.read_tensor(f"{self.name}.weight", *self.gamma.shape)
        yield self.beta, tensors.read_tensor(f"{self.name}.bias", *self.beta.shape)


def _add_float32_weight(
    layer: tf_keras.layers.Layer, name: str, shape: list[int], initializer: str
) -> tf.Variable:
    return layer.add_weight(
        f"{layer.name}.{name}", shape, initializer=initializer, experimental_autocast=False
    )


def _fold_resize_into_kernel(kernel: np.ndarray) -> np.ndarray:
    """Maps a kernel [C, 3, 14, 14] to [16 * 16 * 3, C], which includes a resize by 14/16.

    At that scale, bilinear interpolation computes each 14x14 patch from one 16x16 patch alone.
    """
    positions = (np.arange(_PRETRAINED_PATCH_SIZE) + 0.5) * PATCH_STRIDE / _PRETRAINED_PATCH_SIZE
    weights = np.maximum(1 - np.abs(positions[:, None] - 0.5 - np.arange(PATCH_STRIDE)), 0)
    folded = (weights.T @ kernel @ weights).transpose(2, 3, 1, 0)
    return folded.reshape(-1, len(kernel)).astype(np.float32)


def _compute_bicubic_weights(valid_counts: tf.Tensor, cell_count: tf.Tensor) -> tf.Tensor:
    """The matrices [B, cell_count, 37] that resize 37 cells to `valid_counts`, float32 [B]."""
    centers = tf.cast(tf.range(cell_count), tf.float32) + 0.5
    positions = centers * (_PRETRAINED_GRID_SIZE / valid_counts[:, None]) - 0.5
    taps = np.arange(-2, _PRETRAINED_GRID_SIZE + 2)
    distances = tf.minimum(tf.abs(positions[..., None] - taps.astype(np.float32)), 2.0)
    inner = ((_CUBIC_COEFFICIENT + 2) * distances - (_CUBIC_COEFFICIENT + 3)) * distances**2 + 1
    outer = _CUBIC_COEFFICIENT * (distances - 1) * (distances - 2) ** 2
    # A tap outside the grid reads the nearest cell.
    tap_cells = np.eye(_PRETRAINED_GRID_SIZE)[np.clip(taps, 0, _PRETRAINED_GRID_SIZE - 1)]
    return tf.matmul(tf.where(distances < 1, inner, outer), tap_cells.astype(np.float32))


class _Embeddings(tf_keras.layers.Layer):
    """Maps images to the float32 tokens [B, h, w, C] of their patches, and the class token [C]."""

    def __init__(self, width: int) -> None:
        super().__init__(name="embeddings", dtype="float32")
        self.width = width
        self.projection = tf_keras.layers.Dense(width, name="projection", dtype="float32")
        self.class_token = _add_float32_weight(self, "class_token", [width], "random_normal")
        shape = [_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE * width]
        self.positions = _add_float32_weight(self, "positions", shape, "random_normal")

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shape = tf.shape(images)
        batch_size, rows, columns = shape[0], shape[1] // PATCH_STRIDE, shape[2] // PATCH_STRIDE
        patches = tf.reshape(images, [-1, PATCH_STRIDE, columns, PATCH_STRIDE * 3])
        patches = tf.reshape(tf.transpose(patches, [0, 2, 1, 3]), [-1, PATCH_STRIDE**2 * 3])
        tokens = tf.reshape(self.projection(patches), [batch_size, rows, columns, self.width])

        valid_counts = tf.maximum(tf.math.ceil(image_sizes / PATCH_STRIDE), 1.0)
        positions = tf.matmul(_compute_bicubic_weights(valid_counts[:, 0], rows), self.positions)
        positions = tf.reshape(positions, [batch_size, rows, _PRETRAINED_GRID_SIZE, self.width])
        column_weights = _compute_bicubic_weights(valid_counts[:, 1], columns)
        return tokens + tf.matmul(column_weights[:, None], positions), tf.identity(self.class_token)

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        name, size = "embeddings.patch_embeddings.projection", _PRETRAINED_PATCH_SIZE
        kernel = tensors.read_tensor(f"{name}.weight", self.width, 3, size, size)
        yield self.projection.kernel, _fold_resize_into_kernel(kernel)
        yield self.projection.bias, tensors.read_tensor(f"{name}.bias", self.width)
        shape = 1, 1 + _PRETRAINED_GRID_SIZE**2, self.width
        (positions,) = tensors.read_tensor("embeddings.position_embeddings", *shape)
        class_token = tensors.read_tensor("embeddings.cls_token", 1, 1, self.width)
        yield self.class_token, class_token[0, 0] + positions[0]
        yield self.positions, positions[1:].reshape(self.positions.shape)


class _Block(tf_keras.layers.Layer):
    """Self-attention and an MLP, each a pre-normalized residual branch with a scale by channel."""

    def __init__(self, index: int, head_count: int, head_size: int, **kwargs: Any) -> None:
        super().__init__(name=f"encoder.layer.{index}", autocast=False, **kwargs)
        self.head_count = head_count
        self.head_size = head_size
        width = head_count * head_size

        def build_dense(name: str, units: int = width) -> _Dense:
            return _Dense(units, name=f"{self.name}.{name}", dtype=self.dtype_policy)

        self.attention_norm = _LayerNorm(f"{self.name}.norm1")
        self.query = build_dense("attention.attention.query")
        self.key = build_dense("attention.attention.key")
        self.value = build_dense("attention.attention.value")
        self.projection = build_dense("attention.output.dense")
        self.attention_scale = _add_float32_weight(self, "attention_scale", [width], "ones")
        self.mlp_norm = _LayerNorm(f"{self.name}.norm2")
        self.fc1 = build_dense("mlp.fc1", _MLP_RATIO * width)
        self.fc2 = build_dense("mlp.fc2")
        self.mlp_scale = _add_float32_weight(self, "mlp_scale", [width], "ones")

    def call(self, tokens: tf.Tensor, key_bias: tf.Tensor, head_shape: tf.Tensor) -> tf.Tensor:
        """Maps tokens [B * N, C] to the same shape. Rank 2 keeps each dense layer one MatMul.

        `key_bias` [B, 1, 1, N] is added to the attention logits. `head_shape` holds B, N,
        `head_count` and `head_size`.
        """
        attended = self._compute_attention(self.attention_norm(tokens), key_bias, head_shape)
        tokens += tf.cast(attended, tf.float32) * self.attention_scale
        hidden = self.fc1(self.mlp_norm(tokens))
        # The exact GELU. tf.nn.gelu uses Erfc, which ONNX lacks.
        hidden = 0.5 * hidden * (1 + tf.math.erf(hidden * math.sqrt(0.5)))
        return tokens + tf.cast(self.fc2(hidden), tf.float32) * self.mlp_scale

    def _compute_attention(
        self, tokens: tf.Tensor, key_bias: tf.Tensor, head_shape: tf.Tensor
    ) -> tf.Tensor:
        tokens = tf.cast(tokens, self.compute_dtype)
        queries, keys, values = (
            tf.transpose(tf.reshape(dense(tokens), head_shape), [0, 2, 1, 3])
            for dense in (self.query, self.key, self.value)
        )
        queries = tf.cast(queries, tf.float32) * self.head_size**-0.5
        logits = tf.matmul(queries, tf.cast(keys, tf.float32), transpose_b=True)
        weights = tf.nn.softmax(logits + key_bias)
        attended = tf.transpose(tf.matmul(tf.cast(weights, values.dtype), values), [0, 2, 1, 3])
        return self.projection(tf.reshape(attended, [-1, self.head_count * self.head_size]))

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        attention_layers = self.attention_norm, self.query, self.key, self.value, self.projection
        for layer in (*attention_layers, self.mlp_norm, self.fc1, self.fc2):
            yield from layer.read_pretrained_values(tensors)
        for index, scale in enumerate((self.attention_scale, self.mlp_scale), 1):
            name = f"{self.name}.layer_scale{index}.lambda1"
            yield scale, tensors.read_tensor(name, *scale.shape)


class VisionTransformer(tf_keras.layers.Layer):
    """Computes the layer-normalized patch tokens of blocks 6, 9 and 12.

    Args:
        head_count, head_size: Their product is the number of channels, C.
        trainable_blocks: How many of the last blocks train. The final layer normalization trains
            with any block, and the embeddings with all of them.
    """

    def __init__(
        self, head_count: int, head_size: int, trainable_blocks: int, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        if not 0 <= trainable_blocks <= BLOCK_COUNT:
            raise ValueError(
                f"trainable_blocks must be in [0, {BLOCK_COUNT}]; got {trainable_blocks}."
            )
        self.head_count = head_count
        self.head_size = head_size
        self.width = head_count * head_size
        self.embeddings = _Embeddings(self.width)
        self.blocks = [
            _Block(index, head_count, head_size, dtype=self.dtype_policy)
            for index in range(BLOCK_COUNT)
        ]
        self.final_norm = _LayerNorm("layernorm")
        self.embeddings.trainable = trainable_blocks == BLOCK_COUNT
        for block in self.blocks[: BLOCK_COUNT - trainable_blocks]:
            block.trainable = False
        self.final_norm.trainable = trainable_blocks > 0

    @property
    def output_channels(self) -> int:
        """The channels of all outputs together."""
        return len(_OUTPUT_BLOCKS) * self.width

    def call(self, images: tf.Tensor, image_sizes: tf.Tensor) -> list[tf.Tensor]:
        """Maps images [B, H, W, 3] to three float32 maps [B, H/16, W/16, C], zero in the padding.

        `image_sizes`, float32 [B, 2], holds each image's height and width without padding.
        """
        patches, class_token = self.embeddings(images, image_sizes)
        valid = compute_valid_mask(patches, image_sizes / PATCH_STRIDE)
        valid = tf.cast(valid, tf.float32)
        batch_size, rows, columns = tf.unstack(tf.shape(valid), 3)

        # The class token follows the patches. Masked copies of it align the sequence length.
        patch_count = rows * columns
        extra_count = _TOKEN_ALIGNMENT - patch_count % _TOKEN_ALIGNMENT
        extra_tokens = tf.tile(class_token[None, None], [batch_size, extra_count, 1])
        tokens = tf.concat([tf.reshape(patches, [batch_size, -1, self.width]), extra_tokens], 1)
        tokens = tf.reshape(tokens, [-1, self.width])
        key_bias = (1 - tf.reshape(valid, [batch_size, -1])) * _MASKED_LOGIT
        key_bias = tf.concat(
            [
                key_bias,
                tf.zeros([batch_size, 1]),
                tf.fill([batch_size, extra_count - 1], _MASKED_LOGIT),
            ],
            axis=1,
        )[:, None, None]
        head_shape = tf.stack(
            [batch_size, patch_count + extra_count, self.head_count, self.head_size]
        )

        outputs = []
        for number, block in enumerate(self.blocks, 1):
            tokens = _stop_gradient_if_frozen(block, block(tokens, key_bias, head_shape))
            if number in _OUTPUT_BLOCKS:
                normalized = _stop_gradient_if_frozen(self.final_norm, self.final_norm(tokens))
                normalized = tf.reshape(normalized, [batch_size, -1, self.width])[:, :patch_count]
                maps = tf.reshape(normalized, [batch_size, rows, columns, self.width])
                outputs.append(maps * valid[..., None])
        return outputs

    def read_pretrained_values(self, tensors: PretrainedTensors) -> Assignments:
        self(tf.zeros([1, PATCH_STRIDE, PATCH_STRIDE, 3]), tf.ones([1, 2]))  # Creates variables.
        layers: list[PretrainedLayer] = [self.embeddings, *self.blocks, self.final_norm]
        for layer in layers:
            yield from layer.read_pretrained_values(tensors)
        tensors.check_all_read("encoder.")
        tensors.check_all_read("embeddings.register_tokens")


def _stop_gradient_if_frozen(layer: tf_keras.layers.Layer, outputs: tf.Tensor) -> tf.Tensor:
    return outputs if layer.trainable else tf.stop_gradient(outputs)
