"""One step of `fit` on the model of Keras's "Bidirectional LSTM on IMDB" example."""

import numpy as np

from benchmarks.case import Case
from benchmarks.corpus.keras_on_jax import fit_step_case, keras

BATCH, LENGTH, VOCABULARY = 32, 80, 20_000


def build() -> Case:
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((LENGTH,), dtype="int32"),
        keras.layers.Embedding(VOCABULARY, 128),
        keras.layers.Bidirectional(keras.layers.LSTM(64, return_sequences=True)),
        keras.layers.Bidirectional(keras.layers.LSTM(64)),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
    model = keras.Sequential(layers)
    model.compile(optimizer="adam", loss="binary_crossentropy", metrics=["accuracy"])

    random = np.random.default_rng(0)
    reviews = random.integers(0, VOCABULARY, (BATCH, LENGTH), np.int32)
    sentiments = random.integers(0, 2, BATCH).astype(np.float32)
    return fit_step_case(model, reviews, sentiments)
