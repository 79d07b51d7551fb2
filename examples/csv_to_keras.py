"""From a CSV file to a trained Keras model. Run: python examples/csv_to_keras.py FOLDER"""

import csv
import json
import random
import sys
from pathlib import Path

import tensorflow as tf

import shardmill.tensorflow


def make_up_visits(path: Path) -> None:
    """A shop's visits, sorted by their label. Each user has several, so a split by rows would leak."""
    rng = random.Random(0)
    appeal = {"search": 0.5, "mail": 2.0, "advert": -2.0, "direct": -0.5}
    rows = []
    for _ in range(20_000):
        channel, minutes = rng.choice(list(appeal)), round(rng.expovariate(1), 2)
        bought = appeal[channel] + minutes + rng.gauss(0, 1) > 1.5
        rows.append((int(bought), f"u{rng.randrange(4000)}", channel, minutes))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("bought", "user", "channel", "minutes"), *sorted(rows)])


def main(folder: Path) -> None:
    make_up_visits(folder / "visits.csv")
    data = folder / "visits"
    shardmill.convert(
        folder / "visits.csv",
        data,
        split="train=0.8,test=0.2",
        split_by="user",
        shuffle=True,
        vocabulary="channel",
        mode="overwrite",
    )
    train, test = (
        shardmill.tensorflow.load(data, split, batch_size=128, label="bought", columns=["channel", "minutes"])
        for split in ("train", "test")
    )

    words = json.loads((data / "_vocabulary-channel.json").read_text())
    inputs = {
        "channel": tf.keras.Input((), dtype="int64", name="channel"),
        "minutes": tf.keras.Input((), name="minutes"),
    }
    channel = tf.keras.layers.Embedding(1 + len(words), 4)(inputs["channel"])
    joined = tf.keras.layers.Concatenate()([channel, tf.keras.layers.Reshape((1,))(inputs["minutes"])])
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, activation="sigmoid")(joined))
    model.compile(tf.keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    model.fit(train, epochs=3, shuffle=False, verbose=0)

    share = shardmill.read(data / "test", ["bought"]).read_all()["bought"].to_numpy().mean()
    print(json.dumps({"accuracy": model.evaluate(test, verbose=0)[1], "majority_class": max(share, 1 - share)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
