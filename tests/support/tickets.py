"""Tickets of three classes, in each of which one word tells the class."""

import random

from support.runs import write_csv

WORDS = {
    "billing": ("money", "price", "paid"),
    "delivery": ("late", "slow", "lost"),
    "quality": ("broken", "poor", "torn"),
}
_FILLER = ["the", "a", "film", "was", "and", "it", "very", "this", "that", "with", "story", "one", "good", "time"]


def tickets(count, seed=0):
    draw, rows = random.Random(seed), []
    for row in range(count):
        label = list(WORDS)[row % len(WORDS)]
        words = [*draw.choices(_FILLER, k=draw.randint(3, 9)), draw.choice(WORDS[label])]
        draw.shuffle(words)
        rows.append((" ".join(words), label))
    return rows


def ticket_file(folder, count=36, seed=0, name="tickets.csv"):
    return write_csv(folder / name, tickets(count, seed))
