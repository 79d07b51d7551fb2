"""From a folder of text to packed token windows, and back. Run: python examples/text_to_tokens.py TEXTS OUTPUT"""

import json
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import shardmill.tensorflow


def main(texts: Path, output: Path) -> None:
    shardmill.convert(
        texts,
        output,
        from_="text",
        text_unit="file",
        tokenizer="openai-community/gpt2",
        sequence_length=128,
        mode="overwrite",
    )
    # Segment 0 is padding.
    windows = shardmill.tensorflow.load(output, batch_size=32).as_numpy_iterator()
    tokens = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in windows])

    tokenizer = Tokenizer.from_file(output / "_tokenizer.json").compile()
    ends = np.flatnonzero(tokens == tokenizer.token_to_id("<|endoftext|>"))
    for document in np.split(tokens, ends + 1)[:-1]:
        print(json.dumps(tokenizer.decode(document[:-1])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
