"""Whether texts are in English, which decides the encoder that suits them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

_SURE, _CHARACTERS = 0.5, 300
# English sets of tweets, messages and questions have under 2% of texts that are taken for another language.
_MOST_FOREIGN = 0.1


def is_english(texts: Iterable[str]) -> bool:
    """Texts too short to tell do not count. If all are, the answer is no: a multilingual encoder is the safe one."""
    guesses = (_identifier().classify(text[:_CHARACTERS]) for text in texts)
    languages = [language for language, probability in guesses if probability > _SURE]
    return sum(language != "en" for language in languages) < _MOST_FOREIGN * len(languages)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
