"""One step of `fit` on the model of Keras's "Simple MNIST convnet" example, at a batch of 128."""

import numpy as np

from benchmarks.case import Case
from benchmarks.corpus.keras_on_jax import fit_step_case, keras

BATCH, IMAGE, CLASSES = 128, (28, 28, 1), 10


def build() -> Case:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(IMAGE)])
    for filters in (32, 64):
        model.add(keras.layers.Conv2D(filters, kernel_size=3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dropout(0.5))
    model.add(keras.layers.Dense(CLASSES, activation="softmax"))
    model.compile(optimizer="adam", loss="categorical_crossentropy", metrics=["accuracy"])

    random = np.random.default_rng(0)
    images = random.random((BATCH, *IMAGE), np.float32)
    labels = keras.utils.to_categorical(random.integers(0, CLASSES, BATCH), CLASSES)
    return fit_step_case(model, images, labels)
