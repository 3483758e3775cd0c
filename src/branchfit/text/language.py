"""Whether texts are in English, which decides the encoder that suits them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

_SURE, _CHARACTERS = 0.5, 300
# English sets of tweets, messages and questions have under 2% of texts that are taken for another language.
_MOST_FOREIGN = 0.1


def is_english(texts: Iterable[str]) -> bool | None:
    """Texts too short to tell do not count. If all are, they are judged together, and the answer may be None."""
    openings = [text[:_CHARACTERS] for text in texts]
    if languages := _sure_languages(openings) or _sure_languages([" ".join(openings)]):
        return sum(language != "en" for language in languages) < _MOST_FOREIGN * len(languages)
    return None


def _sure_languages(texts: list[str]) -> list[str]:
    return [language for language, probability in map(_identifier().classify, texts) if probability > _SURE]


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
