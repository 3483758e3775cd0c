"""One request to an OpenAI-compatible chat API, and what its failures mean.

The `openai` package retries lost connections, 429s and server errors, and obeys Retry-After. Servers differ in what
else they take, so a parameter that one refuses is left out from then on.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from branchfit.errors import BranchFitError
from branchfit.extras import require

KEY_VARIABLE = "BRANCHFIT_TEACHER_KEY"
# With the client's doubling waits, these last about 15 seconds.
RETRIES = 5
TIMEOUT_SECONDS = 300
# It ends a reply that runs on for ever. A model that needs more to think loses the limit at its first cut-off.
REPLY_TOKENS = 1000
# Some servers report only the tokens that they had not cached, so a small count proves nothing.
FEWEST_TOKENS_OF_A_CUT_PROMPT = 1000
# A shorter key is a placeholder, which may well be part of a class's name.
SHORTEST_SECRET = 8
# With these, vLLM and OpenRouter send the start of a reply, which may happen to be another class's name.
BROKEN_OFF = ("abort", "error")
LOOPBACK = ("localhost", "127.0.0.1", "::1")

# By parameter, the words of a server that refuses it.
REFUSED_PARAMETERS = {
    "temperature": re.compile("temperature"),
    "max_tokens": re.compile("max_tokens|max_completion_tokens|in the completion"),
    "response_format": re.compile("response.format|schema|grammar|structured output"),
}
TOO_LONG = re.compile("context.(length|size|window)|too long|too many tokens|maximum model length")
UNKNOWN_MODEL = re.compile(
    "model_not_found|(unknown|invalid|no such) model|model.{0,200}(not found|not exist|not a valid)"
)
FILTERED = re.compile("content.(filter|policy|management)|moderation|flagged|request blocked|guardrail")
WRONG_KEY = re.compile("api.key")

Message = dict[str, str]


class Question(NamedTuple):
    messages: list[Message]
    schema: dict[str, Any]
    """The JSON schema of its answer."""


class Failure(Enum):
    """Why a text has no answer, and what to do about it. The names are stored."""

    REFUSED = "the teacher refused to answer", "say what the task is for with --instructions, or use another model"
    CUT_OFF = "the reply was cut off", "raise the server's limit on tokens, or use a model that thinks less"
    NO_CLASS = "the answer is no class", "use a server that obeys a JSON schema, or a stronger model"
    TOO_LONG = "the prompt is past the model's context", "raise the server's context size, or shorten the descriptions"
    REJECTED = "the server rejected the request", "look in its log, then run the command again"

    @property
    def is_final(self) -> bool:
        """Whether it is the model's own answer. The others are the server's doing, and are worth asking again."""
        return self in (Failure.REFUSED, Failure.NO_CLASS)


class NoAnswerError(Exception):
    """Of one text. The others may still get theirs."""

    def __init__(self, failure: Failure, detail: str = "") -> None:
        self.failure = failure
        self.detail = detail


class RateLimitedError(BranchFitError):
    """Fewer requests at once may yet get through."""


def checked_url(url: str) -> str:
    """A message never repeats a URL that may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise BranchFitError("--teacher is no web address: give the API's base, such as http://localhost:11434/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BranchFitError(f"--teacher has a password or a query: give the API's base, and its key in {KEY_VARIABLE}")
    return url.rstrip("/").removesuffix("/chat/completions")


class Client:
    """Threads may share it."""

    def __init__(self, url: str, model: str) -> None:
        self.url = checked_url(url)
        self.model = model
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BranchFitError(f"{KEY_VARIABLE} holds a character that no key has: copy the key again")
        self._left_out: set[str] = set()
        with _without_openai_variables():
            self._openai = require("openai", "teacher")
            # A redirect would take the texts to a place that the user never named, and so would a proxy for loopback.
            is_remote = urlsplit(self.url).hostname not in LOOPBACK
            self._api = self._openai.OpenAI(
                base_url=self.url,
                api_key=self._key or "none",
                max_retries=RETRIES,
                timeout=self._openai.Timeout(TIMEOUT_SECONDS, connect=5),
                http_client=self._openai.DefaultHttpxClient(follow_redirects=False, trust_env=is_remote),
            )

    def close(self) -> None:
        self._api.close()

    def reply(self, question: Question) -> str:
        """The text of a whole reply. `NoAnswerError` concerns this question alone, and `BranchFitError` all."""
        schema = {"name": "answer", "strict": True, "schema": question.schema}
        wanted = {
            "temperature": 0,
            "max_tokens": REPLY_TOKENS,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        left_out = set(self._left_out)
        while True:
            parameters = {name: value for name, value in wanted.items() if name not in left_out}
            try:
                content = self._content(question, self._send(question, parameters))
            except NoAnswerError as error:
                culprit = _parameter_to_drop(error, parameters)
                if culprit is None:
                    raise
                left_out.add(culprit)
            else:
                # Only now, since one odd text must not cost all others their schema.
                self._left_out |= left_out
                return content

    def _send(self, question: Question, parameters: dict[str, Any]) -> Any:
        try:
            return self._api.chat.completions.create(model=self.model, messages=question.messages, **parameters)
        except self._openai.APIStatusError as error:
            raise self._meaning_of(error) from None
        except self._openai.APITimeoutError:
            raise BranchFitError(
                f"{self.url} did not answer in time: check that the server runs, or lower --parallel"
            ) from None
        except self._openai.APIConnectionError as error:
            cause = self._quoted(str(error.__cause__ or error))
            raise BranchFitError(f"cannot reach {self.url} ({cause}): start the server, or check --teacher") from None
        except (self._openai.APIError, ValueError):
            raise self._not_a_chat_api() from None

    def _meaning_of(self, error: Any) -> Exception:
        status = error.status_code
        body = error.body
        said = self._quoted(str(body.get("message") or body if isinstance(body, dict) else body or status))
        words = f"{error.code} {said}".lower()
        if status == 403 and FILTERED.search(words):
            # OpenRouter's, for one text. Taken for a wrong key, that text would stop every later command too.
            return NoAnswerError(Failure.REJECTED, said)
        if status in (401, 403) or (status == 400 and WRONG_KEY.search(words)):
            problem = "refuses the key" if self._key else "wants a key"
            return BranchFitError(f"{self.url} {problem} ({said}): put the right one in {KEY_VARIABLE}")
        if status == 402 or error.code == "insufficient_quota":
            return BranchFitError(f"the account at {self.url} has no credit left ({said}): add some")
        if status == 429:
            return RateLimitedError(f"{self.url} keeps refusing for its rate limit ({said}): wait, or raise the limit")
        if UNKNOWN_MODEL.search(words):
            return BranchFitError(f"{self.url} has no model {self.model!r} ({said}): check --teacher-model")
        if status in (404, 405) or status < 400:
            return self._not_a_chat_api(f"status {status}")
        if status > 500:
            return BranchFitError(f"{self.url} is down (status {status}: {said}): wait until it is back")
        if status == 413 or TOO_LONG.search(words):
            return NoAnswerError(Failure.TOO_LONG, said)
        if FILTERED.search(words):
            return NoAnswerError(Failure.REFUSED, said)
        return NoAnswerError(Failure.REJECTED, said)

    def _not_a_chat_api(self, evidence: str = "its reply is no chat completion") -> BranchFitError:
        return BranchFitError(
            f"{self.url} is not the base of a chat API ({evidence}): check --teacher, which often ends in /v1"
        )

    def _content(self, question: Question, completion: Any) -> str:
        """The client validates nothing, so any part may be missing."""
        try:
            choice = completion.choices[0]
            content = choice.message.content or ""
        except (AttributeError, LookupError, TypeError):
            raise self._not_a_chat_api() from None
        if choice.message.refusal or choice.finish_reason == "content_filter":
            raise NoAnswerError(Failure.REFUSED, self._quoted(str(choice.message.refusal or "")))
        if choice.finish_reason == "length":
            raise NoAnswerError(Failure.CUT_OFF)
        if choice.finish_reason in BROKEN_OFF:
            raise NoAnswerError(Failure.REJECTED, f"its reply ended with {choice.finish_reason!r}")
        # Ollama cuts a prompt in silence. It then has read fewer tokens than the prompt has words.
        tokens_read = getattr(completion.usage, "prompt_tokens", None)
        words = sum(len(message["content"].split()) for message in question.messages)
        if isinstance(tokens_read, int) and FEWEST_TOKENS_OF_A_CUT_PROMPT <= tokens_read < words:
            raise NoAnswerError(Failure.TOO_LONG, f"the server read only {tokens_read:,} tokens")
        return str(content).replace(self._key, "***") if len(self._key) >= SHORTEST_SECRET else str(content)

    def _quoted(self, said: str) -> str:
        """A server's words for a message. Some repeat the key that they refuse."""
        return " ".join((said.replace(self._key, "***") if self._key else said).split())[:300]


def _parameter_to_drop(error: NoAnswerError, parameters: dict[str, Any]) -> str | None:
    """One without which the request may succeed."""
    if error.failure is Failure.CUT_OFF:
        return "max_tokens" if "max_tokens" in parameters else None
    if error.failure.is_final:
        return None
    return next((name for name in parameters if REFUSED_PARAMETERS[name].search(error.detail.lower())), None)


@contextmanager
def _without_openai_variables() -> Iterator[None]:
    """The client would send their keys, organisation and headers to whichever server is named."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
