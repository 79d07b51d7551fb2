"""Makes visits.csv, the tutorial's synthetic data. Run: python examples/make_visits.py examples/visits.csv"""

import csv
import math
import random
import sys
from pathlib import Path

# How much each channel adds to the wish to buy.
APPEAL = {"search": 0.5, "mail": 2.0, "advert": -2.0, "direct": -0.5}
CHANNELS = ["search"] * 4 + ["advert"] * 3 + ["mail"] * 2 + ["direct"]


def main(path: Path) -> None:
    """Write 3,000 made-up visits to a shop. Whether one ends in a purchase follows from its channel and length."""
    draw = random.Random(0).random  # the only method whose numbers Python keeps from version to version
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["visit", "user", "channel", "minutes", "bought"])
        for visit in range(1, 3001):
            user, channel = f"u{int(draw() * 600)}", CHANNELS[int(draw() * len(CHANNELS))]
            minutes = round(-1.5 * math.log(1 - draw()), 1)
            luck = 2 * (draw() + draw() + draw()) - 3
            writer.writerow([visit, user, channel, minutes, int(APPEAL[channel] + minutes + luck > 1.4)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
