"""The W&B tracker. Once a run has begun, nothing that happens to W&B ends it."""

import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import wandb
from wandb.errors import AuthenticationError, CommError, UsageError

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.run.outcome import History, Outcome
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.logger import LoggerSettings
from branchfit.store.encoder import HUB, SavedEncoder, find_encoder
from branchfit.tasks.base import Metrics
from branchfit.tracking.tracker import Tracked, Tracker
from branchfit.tracking.wandb.charts import charts
from branchfit.tracking.wandb.privacy import MetricNames, client_settings, shared_settings

# Under the three minutes' warning that the Slurm scripts ask for. W&B's own default is to wait for ever.
_SECONDS_TO_FINISH = 120
# The client raises one kind of error both for a refusal and for an outage.
_REFUSAL = re.compile(r"(error|status)\W+40[0-4]\b", re.IGNORECASE)


def check_login(logger: LoggerSettings, verify: bool = False) -> bool:
    """Gives whether one is needed. Only `verify` asks the service."""
    with _named_refusals():
        if logger.offline or wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return False
        if wandb.login(prompt=False, verify=verify):
            return True
    raise BranchFitError("W&B has no login: run `wandb login`, set WANDB_API_KEY, or add logger.offline=true")


@contextmanager
def _named_refusals() -> Iterator[None]:
    try:
        yield
    except (AuthenticationError, UsageError) as error:
        raise BranchFitError(
            f"W&B refused this run ({_first_line(error)}): check `wandb login`, logger.entity and logger.project, "
            "or add logger.offline=true"
        ) from None


@contextmanager
def summary_run(logger: LoggerSettings, folder: Path, name: str) -> Iterator[wandb.Run]:
    """A run that only holds results."""
    options: dict[str, Any] = {"quiet": True, "finish_timeout": _SECONDS_TO_FINISH}
    options |= ({"mode": "offline"} if logger.offline else {}) | client_settings(logger)
    project = logger.project or wandb.setup().settings.project or "branchfit"
    try:
        with wandb.init(
            logger.entity, project, folder, name=name, job_type="comparison", reinit="create_new", settings=options
        ) as run:
            yield run
    except wandb.Error as error:
        log.warning(f"W&B did not take the comparison ({_first_line(error)}): its folder holds everything")


class WandbTracker(Tracker, AbstractContextManager["WandbTracker"]):
    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._logger = tracked, tracked.settings.logger
        self._names = MetricNames(self._logger.private)
        self._failed: set[str] = set()
        self._next_step, self._abandoned = 0, False
        self._outcome: Outcome | None = None
        with _named_refusals():
            try:
                self._run = self._open(self._logger.offline)
            except CommError as error:
                if isinstance(error, AuthenticationError) or _REFUSAL.search(str(error)):
                    raise UsageError(str(error)) from None
                log.warning(f"W&B did not open the run ({_first_line(error)}), so it is logged offline")
                # The failed attempt still holds the run's id.
                _abandon_client()
                self._run = self._open(offline=True)
        if self._logger.sends_model and not self._run.offline:
            for location in (own for own in tracked.settings.pretrained_locations if not own.startswith(HUB)):
                # Only a model that an earlier run logged to this project is found.
                with suppress(Exception):
                    self._run.use_artifact(f"{_model_name(find_encoder(location))}:latest")

    def _open(self, offline: bool) -> wandb.Run:
        settings, folder, pretrained = self._tracked.settings, self._tracked.folder, self._tracked.pretrained
        own = wandb.setup().settings
        options: dict[str, Any] = {"quiet": True}
        if offline:
            options["mode"] = "offline"
        elif own.mode == "online":
            options["resume"] = "allow"
        if settings.trial:
            options["stop_fn"] = lambda: self._tracked.stop_signal.ask(Stop.PRUNED)
        if not (settings.trial and settings.trial.under_agent):
            project = self._logger.project or own.project or "branchfit"
            options |= {"run_id": folder.record()["id"], "project": project, "entity": self._logger.entity}
            if settings.trial and not self._logger.private:
                options["run_group"] = own.run_group or settings.trial.sweep
        config = shared_settings(settings) | {"ranks": self._tracked.ranks}
        if pretrained:
            config["pretrained_artifact"] = _model_name(pretrained)
        return wandb.init(
            dir=folder.path,
            name=self._logger.name or own.run_name or (folder.name if self._logger.private else folder.path.name),
            job_type=settings.stage,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(**options, **client_settings(self._logger)),
        )

    def start(self, history: History) -> None:
        # A run that was killed repeats steps that W&B has, and a run that was offline has steps that W&B lacks.
        if self._run.resumed:
            with self._tolerating("the curves"):
                self._next_step = max(self._next_step, self._run.summary.get("_step", -1) + 1)
        for row in history:
            self.log(row)

    def log(self, row: Metrics) -> None:
        # W&B's hyperband counts values, so the validation before the first step would bring each rung forward.
        if (trial := self._tracked.settings.trial) and trial.under_agent and not row["epoch"]:
            return
        named = self._names.shared(row)
        if (step := int(named.pop("step"))) >= self._next_step:
            self._next_step = step + 1
            with self._tolerating("the curves"):
                self._run.log(named, step=step, commit=True)

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """W&B's own `finish_timeout` does not fire while a request is being retried, so the deadline is ours."""
        seconds = self._run.settings.finish_timeout or _SECONDS_TO_FINISH
        ending = threading.Thread(target=self._end, args=(error,), daemon=True)
        ending.start()
        ending.join(None if self._run.offline else seconds)
        if ending.is_alive():
            self._abandoned = True
            _abandon_client(ending)
            path = shlex.quote(str(self._tracked.folder.path / "wandb" / "latest-run"))
            log.warning(f"W&B did not take everything within {seconds:g} s: send the rest with wandb sync {path}")

    def _end(self, error: BaseException | None) -> None:
        if self._outcome:
            self._log_outcome(self._outcome)
        code = 0 if error is None else 1
        with self._tolerating("the run's end"):
            if isinstance(error, Stopped):
                code = 0 if error.reason is Stop.PRUNED else error.reason.exit_code
                if code:
                    # W&B then shows no failure, and a sweep hands this trial out again.
                    self._run.mark_preempting()
            self._run.finish(exit_code=code)

    def _log_outcome(self, outcome: Outcome) -> None:
        # In the summary alone, since hyperband counts the values in the history.
        with self._tolerating("the scores"):
            self._run.summary.update(self._names.shared(outcome.metrics))
        with self._tolerating("the charts"):
            drawn = charts(outcome, self._names, self._logger.with_text)
            report = self._tracked.folder.report
            if outcome.scored and report.is_file() and self._logger.with_text:
                drawn["report"] = wandb.Html(report.read_text(encoding="utf-8"), inject=False, data_is_not_path=True)
            if drawn:
                self._run.log(drawn)
        if self._logger.sends_model and not self._tracked.settings.trial:
            with self._tolerating("the model"):
                self._log_model(outcome)

    def _log_model(self, outcome: Outcome) -> None:
        """A model with an encoder of its own is named by that one's content, so a later stage can find it."""
        settings, folder, pretrained = self._tracked.settings, self._tracked.folder, self._tracked.pretrained
        encoder = SavedEncoder(folder.model / "encoder") if settings.save.encoder else None
        if encoder and not (pretrained and pretrained.fingerprint == encoder.fingerprint):
            name = _model_name(encoder)
        else:
            name = f"heads-{self._run.id}"
        metadata = {"stage": settings.stage, "parent": _model_name(pretrained) if pretrained else None}
        artifact = wandb.Artifact(name, "model", outcome.encoder, metadata)
        # By default W&B would copy the model twice into the home folder.
        artifact.add_dir(str(folder.model), skip_cache=True, policy="immutable")
        self._run.log_artifact(artifact)

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed and not self._abandoned:
                log.warning(f"W&B did not take {what} ({_first_line(error)}): the run's folder holds everything")
            self._failed.add(what)


def _abandon_client(waiting: threading.Thread | None = None) -> None:
    """The client would wait for its helper process when Python exits, and has no public way to give up."""
    with suppress(AttributeError):
        wandb.setup()._connection._proc._process.kill()  # type: ignore[union-attr]
    if waiting:
        waiting.join(10)
    with suppress(Exception, SystemExit):
        wandb.teardown()


def _model_name(encoder: SavedEncoder) -> str:
    return f"model-{encoder.fingerprint[:16]}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
