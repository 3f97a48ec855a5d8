"""Made-up reviews with mixed feelings, where a classifier has something to decide."""

import random

SUBJECTS = [
    "the film",
    "the script",
    "her performance",
    "the soundtrack",
    "the ending",
    "the first hour",
    "the camera work",
    "his direction",
]
VERDICTS = [
    "is a quiet triumph",
    "drags on for too long",
    "is not bad at all",
    "left me cold",
    "is clever",
    "is worth the wait",
    "never finds its feet",
    "has its moments",
    "is slow",
    "could have been worse",
    "is fine, I suppose",
    "tries too hard",
    "is a real pleasure",
    "feels familiar",
]


def reviews(count, seed):
    draw = random.Random(seed)

    def clause():
        return f"{draw.choice(SUBJECTS)} {draw.choice(VERDICTS)}"

    return [
        f"{clause()}{draw.choice([', and', ', though', ';', ', while'])} {clause()}." for _ in range(count)
    ]
