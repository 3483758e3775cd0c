"""A client's side of a service that learns."""

import numpy as np

from support.deployed import TEXTS, wait_until


def as_owner(client, learn):
    """From now on it sends the token that a service without one makes."""
    client.headers["Authorization"] = f"Bearer {(learn / 'owner.token').read_text()}"
    return client


def teach(client, head, texts, labels, base="plain", redefine=None, **options):
    body = {"head": head, "texts": texts, "labels": labels} | ({"base": base} if base else {})
    body |= {"redefine": redefine} if redefine else {}
    return client.post("/feedback", json=body, **options)


def state(client, head, **options):
    return client.get("/feedback", params={"head": head}, **options).json()


def settled(client, head, *feedback, **options):
    """The head's state, once a refit has dealt with this feedback and all before it."""
    if feedback:
        teach(client, head, *feedback, **options).raise_for_status()
    wait_until(lambda: not (found := state(client, head))["pending"] or found["error"])
    return state(client, head)


def learned(client, head, *feedback, **options):
    found = settled(client, head, *feedback, **options)
    assert not found["error"], found
    return found


def predicted(client, head, texts=TEXTS):
    return client.post("/predict", json={"texts": texts, "heads": [head]}).raise_for_status().json()["predictions"]


def scores(client, head):
    return np.array([list(own["probabilities"].values()) for own in predicted(client, head)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
