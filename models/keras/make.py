"""Makes the files beside it: a Keras network through tf2onnx, and TensorFlow's gradients for it.

scripts/run keras python models/keras/make.py

Each .npz holds `x`, `seed`, `logits`, and each weight's gradient under its name in the ONNX file.
"""

from itertools import permutations
from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from keras import layers

FOLDER = Path(__file__).parent
ROW_SHAPE = (12, 12, 3)


def network(rng: np.random.Generator) -> keras.Model:
    """Channels last and "same" padding, which tf2onnx turns into transposes and uneven pads."""
    keras.utils.set_random_seed(0)
    image = keras.Input(ROW_SHAPE)
    x = layers.Conv2D(6, 3, strides=2, padding="same", activation="relu")(image)
    x = x + layers.SeparableConv2D(6, 3, padding="same", activation="swish")(x)
    x = layers.MaxPooling2D(3, strides=2, padding="same")(x)
    x = layers.LayerNormalization()(layers.Reshape((9, 6))(x))
    x = layers.Dense(8, activation="elu")(x)
    model = keras.Model(image, layers.Dense(5)(layers.GlobalAveragePooling1D()(x)))
    for weight in model.trainable_weights:  # or the converter merges those that start equal
        weight.assign_add(rng.normal(0, 0.05, weight.shape).astype(np.float32))
    return model


def as_stored(model: onnx.ModelProto, weight: np.ndarray, gradient: np.ndarray) -> dict:
    """A weight's gradient, under the name and in the layout that the file has for the weight."""
    for axes in permutations(range(weight.ndim)):
        for tensor in model.graph.initializer:
            if onnx.numpy_helper.to_array(tensor).tobytes() == weight.transpose(axes).tobytes():
                return {tensor.name: gradient.transpose(axes).reshape(tensor.dims)}
    raise LookupError(f"The file does not hold the weight of shape {weight.shape}.")


def main() -> None:
    rng = np.random.default_rng(0)
    model = network(rng)
    signature = [tf.TensorSpec((None, *ROW_SHAPE), name="x")]
    function = tf.function(lambda x: {"logits": model(x)}, input_signature=signature)
    exported, _ = tf2onnx.convert.from_function(function, signature)
    onnx.save(exported, FOLDER / "model.onnx")
    for batch in (1, 3):
        x = rng.standard_normal((batch, *ROW_SHAPE), dtype=np.float32)
        with tf.GradientTape() as tape:
            logits = model(x)
        seed = rng.standard_normal(logits.shape, dtype=np.float32)
        gradients = tape.gradient(logits, model.trainable_weights, tf.constant(seed))
        arrays = {"x": x, "seed": seed, "logits": logits.numpy()}
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            arrays |= as_stored(exported, weight.numpy(), gradient.numpy())
        np.savez(FOLDER / f"batch{batch}.npz", **arrays)


if __name__ == "__main__":
    main()
