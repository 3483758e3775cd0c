from collections import Counter

from prometheus_client.parser import text_string_to_metric_families
from support.deployed import TEXTS, random_head, served, wait_until
from support.feedback import predicted

from branchfit.serving.http import metrics


def samples(client):
    """By the name without its prefix, and then the labels' values in the order of their names."""
    return {
        (sample.name.removeprefix("branchfit_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def test_they_count_what_the_service_answered(tiny_classifier):
    texts = [*TEXTS, "zzz qqq " * 30, "1 2 3 4 5"]
    with served(tiny_classifier) as client:
        answers = client.post("/predict", json={"texts": texts, "min_accuracy": 0.6}).json()["predictions"]
        predicted(client, "label", texts)
        client.post("/predict", json={"texts": texts, "heads": ["nope"]})
        client.post("/explain", json={"texts": ["a"]})
        found = samples(client)
    novel, reviews = sum(own["novelty"] > 1 for own in answers), sum(own["review"] for own in answers)
    assert 0 < novel < len(texts) and reviews
    wanted = {
        ("requests_total", "/predict", "200"): 2,
        ("requests_total", "/predict", "404"): 1,
        ("request_seconds_count", "/predict"): 3,
        ("queued_requests",): 0,
        ("heads",): 1,
        ("predictions_total", "label"): 2 * len(texts),
        ("review_checks_total", "label"): len(texts),
        ("reviews_total", "label"): reviews,
        ("novelty_checks_total", "label"): 2 * len(texts),
        ("novel_texts_total", "label"): 2 * novel,
    }
    wanted |= {
        ("classes_total", "label", label): 2 * n for label, n in Counter(own["label"] for own in answers).items()
    }
    assert {key: found[key] for key in wanted} == wanted


def test_series_are_bounded_and_names_stay_text(monkeypatch, single):
    monkeypatch.setattr(metrics, "MOST_HEAD_SERIES", 22)
    monkeypatch.setattr(metrics, "MOST_CLASSES", 2)
    odd, labels = 'a"} 1\n# b\\', ('x"\n', "y", *"cdefgh")
    names = [odd, "plain", "third", "fourth"]
    for name in {*names} - {"plain"}:
        random_head(single, name, labels, task="multi_label")
    with served(single) as client:
        given = [own["labels"] for own in predicted(client, odd)]
        for name in names[1:]:
            predicted(client, name)
        client.get("/unknown"), samples(client)
        before = samples(client)
        for number in range(5):
            client.request(["GET", "PUT"][number % 2], f"/unknown/{number}")
        found = samples(client)
    assert found.keys() == before.keys()
    assert found["requests_total", "other", "404"] == 6
    by_head = {key[1]: value for key, value in found.items() if key[0] == "predictions_total"}
    assert by_head == {odd: len(TEXTS), "plain": len(TEXTS), "": 2 * len(TEXTS)}
    counts = Counter(label if label in labels[:2] else "" for own in given for label in own)
    classes = {key[2]: value for key, value in found.items() if key[:2] == ("classes_total", odd)}
    assert classes == {label: counts[label] for label in (*labels[:2], "")}


def test_the_sum_of_the_other_heads_never_falls(monkeypatch, prompt, single):
    monkeypatch.setattr(metrics, "MOST_HEAD_SERIES", 12)
    files = {name: random_head(single, name) for name in ("first", "second", "third")}
    with served(single) as client:
        for name in files:
            predicted(client, name, ["a"])
        sums = [samples(client)["predictions_total", ""]]
        # The first head's series become free, and then each of the summed heads goes.
        for name, path in files.items():
            predicted(client, "third", ["a"])
            sums.append(samples(client)["predictions_total", ""])
            path.unlink()
            wait_until(lambda name=name: name not in client.service.heads.loaded)
            sums.append(samples(client)["predictions_total", ""])
    assert sums == [2, 3, 3, 4, 4, 5, 5]
