"""Made-up texts on a few topics, and a quick model of them."""

import numpy as np

from support.runs import train, write_csv

TOPICS = {
    "food": "pizza soup bread cheese dinner salad cake rice",
    "music": "song guitar piano band singer drums album concert",
    "war": "army soldier battle tank gun enemy bomb general",
    "family": "mother father sister brother son daughter uncle wife",
}
KNOWN = ("food", "music", "war")


def rows(count, seed, topics=KNOWN):
    random = np.random.default_rng(seed)
    named = [topics[at % len(topics)] for at in range(count)]
    return [("the {} and the {} with a {}".format(*random.choice(TOPICS[own].split(), 3, False)), own) for own in named]


def texts(own):
    return [text for text, _ in own]


def accuracy(model, own):
    return np.mean([guess == label for guess, (_, label) in zip(model.predict(texts(own)), own, strict=True)])


def trained(folder, own, *settings):
    """The training file is gone afterwards."""
    file = write_csv(folder / "rows.csv", own)
    common = ["pretrained=bundled", "baselines=[]", "trainer.max_steps=60", "data.holdout=0.4", "data.folds=null"]
    run = train(folder / "run", f"data.train={file}", *common, *settings)
    file.unlink()
    return run
