"""The options of the commands that can ask a language model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from branchfit.console import printable
from branchfit.errors import BranchFitError

if TYPE_CHECKING:
    from branchfit.teaching.client import Question
    from branchfit.teaching.teacher import Request

DEFAULT_PARALLEL = 4


@dataclass(frozen=True)
class Teaching:
    """Whom to ask, and how much. Nothing is sent without `teacher`."""

    teacher: Annotated[
        str | None,
        Option(metavar="URL", help="Send texts to this OpenAI-compatible API. Its key is in BRANCHFIT_TEACHER_KEY."),
    ] = None
    teacher_model: Annotated[str | None, Option(metavar="NAME", help="The language model to ask there.")] = None
    budget: Annotated[int | None, Option(min=1, metavar="N", help="The most texts to send to the teacher.")] = None
    instructions: Annotated[str | None, Option(metavar="TEXT", help="Add this to the teacher's prompt.")] = None
    parallel: Annotated[
        int | None, Option(min=1, max=256, metavar="N", help=f"Requests at a time; {DEFAULT_PARALLEL} by default.")
    ] = None
    show_prompt: Annotated[
        bool, Option("--show-prompt", help="Print the teacher's first prompt, send nothing, and stop.")
    ] = False

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if given and not self.teacher:
            option = given[-1].replace("_", "-")
            raise BranchFitError(
                f"--{option} needs a teacher's address: add --teacher URL, such as http://localhost:11434/v1"
            )
        if self.teacher and not self.teacher_model:
            raise BranchFitError("--teacher needs the name of a model on that server: add --teacher-model NAME")
        for name in ("teacher_model", "instructions"):
            # Python keeps an argument's undecodable bytes as lone surrogates, which no request can hold.
            if any("\ud800" <= character <= "\udfff" for character in vars(self)[name] or ""):
                raise BranchFitError(f"--{name.replace('_', '-')} is not valid UTF-8: save or type it as UTF-8")
        if self.teacher:
            from branchfit.teaching.client import checked_url

            # Now, and not after the texts have been encoded.
            checked_url(self.teacher)

    def request(self) -> "Request":
        from branchfit.teaching.teacher import Request

        assert self.teacher and self.teacher_model
        return Request(
            url=self.teacher,
            model=self.teacher_model,
            budget=self.budget,
            instructions=self.instructions,
            parallel=self.parallel or DEFAULT_PARALLEL,
            before_sending=_print_and_stop if self.show_prompt else None,
        )


def _print_and_stop(question: "Question") -> None:
    turns = "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in question.messages)
    print("\n".join(map(printable, turns.splitlines())))
    raise Exit
