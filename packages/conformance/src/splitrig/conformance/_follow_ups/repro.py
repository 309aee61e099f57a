"""``splitrig repro``: writes a folder that shows a failure to SGLang's maintainers."""

import json
import platform
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from splitrig.conformance._fleets.lookout import Played
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._follow_ups import script
from splitrig.conformance._follow_ups.case import case_of, copy_models, obstacle, symptom
from splitrig.conformance._follow_ups.failure import Failure
from splitrig.conformance._requests.replay import Replay, replay_command, write_replay
from splitrig.conformance._verdicts.campaign import write_models
from splitrig.conformance._verdicts.explain import ONE_SIDED, is_one_sided, verdict_without_split
from splitrig.conformance._verdicts.trial import try_round
from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows import Finding, Run, flow
from splitrig.flows.checks import Reference
from splitrig.pdserver import FleetError, MemberDied

_PLAYS = 20  # for a fault that does not always show
_SCRIPT_SECONDS = 3600
_PLACES = ("sglang_src", "engine_python", "profile")  # flags that mean nothing on another host
_PACKAGES = re.compile("Python|torch|transformers|sglang-\\w+|mooncake.*|nixl|flashinfer-python")
_VERSIONS = """
import importlib.metadata, json, platform
found = {str(own.name): own.version for own in importlib.metadata.distributions()}
print(json.dumps({"Python": platform.python_version(), **found}))
"""


@dataclass
class Reproduction(Failure):
    """The flags of ``repro``."""

    out: Path = Path("repro")

    def validate(self) -> None:
        super().validate()
        if self.out.exists() and not (self.out.is_dir() and not any(self.out.iterdir())):
            raise InputError(f"{self.out} exists already; remove it, or give --out another folder")


@dataclass
class Shown:
    """What a fleet and an unsplit engine made of the failing round."""

    replay: Replay
    engines: str = ""
    kind: str = "died"
    faults: list[str] = field(default_factory=list)
    got: list[Any] = field(default_factory=list)  # the last event of each reply
    control: str = ONE_SIDED
    right: list[Any] | None = None  # those of the unsplit engine, if it was right


@dataclass
class Written:
    """Evidence of the folder, and of why it has no script if it has none."""

    folder: str
    printed: str
    no_script: str


def _replies(played: Played) -> list[Any]:
    return [flight.events[-1] if flight.events else {} for flight in played.flights]


def _show(run: Run, asked: Reproduction) -> Shown:
    """Play the round until the fault shows, and then on one unsplit engine."""
    run.step("showing the fault")
    with run.lane("split") as lane, Stage(lane, asked.fleet_configuration) as stage:
        shown = Shown(asked.round_for(stage))
        try:
            stage.fleet()
        except MemberDied as death:
            if not asked.is_the_death(death):
                raise
            shown.faults = [death.in_one_line().removeprefix("split/")]
        for _ in range(0 if shown.faults else _PLAYS):
            trial = try_round(stage, shown.replay.steps)
            if same := asked.sort(stage, trial.faults)[0]:
                shown.kind, shown.got = same[0].kind, _replies(trial.played)
                shown.faults = [f"{fault.text}\n  in {fault.request}" for fault in same[:5]]
                break
        shown.engines = stage.engines or "it does not start"
    if not shown.faults:
        version = run.placement.host.install.version
        raise UnfitError(f"the fault did not show in {_PLAYS} plays on SGLang {version} here")
    if is_one_sided(shown.replay.steps):
        return shown
    run.step("asking one unsplit engine")
    try:
        with run.lane("unsplit") as lane, Stage(lane, stage.planned, unsplit=True) as stage:
            trial = try_round(stage, shown.replay.steps)
        same = [fault for fault in trial.faults if fault.kind == shown.kind]
        shown.control, shown.right = (
            verdict_without_split(same),
            None if same else _replies(trial.played),
        )
    except FleetError as error:
        shown.control = f"it did not start: {str(error).splitlines()[0]}"
    return shown


def _python(run: Run, name: str, *args: str | Path) -> tuple[int, str]:
    """Run the engines' interpreter with their SGLang, and return its status and its output."""
    host, log = run.placement.host, run.logs / f"{name}.log"
    env = run.placement.env(run.placement.lease.gpus)
    own = run.plan.engines[0].env
    env |= {key: own[key] for key in ("PATH", "PYTHONPATH", "MAX_JOBS") if key in own}
    process = run.placement.lease.spawn(name, [host.install.python, *args], env, log)
    status = run.watch.wait(process.exited, _SCRIPT_SECONDS, name)
    process.stop(grace=0)
    return status, log.read_text(errors="replace")


def _try_script(run: Run, folder: Path, unsplit_is_right: bool) -> tuple[str, str]:
    """Run the script. Return the lines in which it told of the bug, or else why it is of no use."""
    run.step("running the script on stock SGLang")
    status, said = _python(run, "script", folder / "repro.py", "--logs", run.logs / "script")
    if status != 1:
        return "", f"the one that was tried ended with: {(said.splitlines() or [str(status)])[-1]}"
    if unsplit_is_right:  # or it would go on blaming an SGLang that has been fixed
        run.step("running the script on one unsplit engine")
        logs = run.logs / "script-unsplit"
        if _python(run, logs.name, folder / "repro.py", "--unsplit", "--logs", logs)[0]:
            return "", "the one that was tried did not pass an engine that is right"
    return "\n".join(line for line in said.splitlines() if line.startswith("BUG: ")), ""


def _versions(run: Run) -> dict[str, str]:
    """Return the versions of SGLang and of what it runs on."""
    install, gpus = run.placement.host.install, run.placement.lease.gpus
    found = json.loads(_python(run, "versions", "-c", _VERSIONS)[1].splitlines()[-1])
    commit = f" at {install.commit}" if install.commit else ""
    device = (
        f"{gpus[0].name}, in bfloat16"
        if gpus
        else "a CPU, in float32, with plain torch for kernels"
    )
    versions = {
        "SGLang": f"{install.version}{commit}",
        "Device": device,
        "System": platform.platform(),
    }
    return versions | {n: v for n, v in sorted(found.items()) if _PACKAGES.fullmatch(n)}


@flow(fleet={}, uses=[Reproduction, Reference])
def repro(run: Run) -> None:
    """Write a bug report for SGLang, with a script that shows the fault without splitrig."""
    asked, scrub = run.use(Reproduction), run.watch.secrets.scrub
    configuration, folder = asked.fleet_configuration, run.work / "repro"
    write_models(run, [configuration])
    shown = _show(run, asked)
    steps, printed = shown.replay.steps, ""
    write_replay(folder / "replay.json", shown.replay, run.watch.secrets)
    case = case_of(run, configuration, steps, copy_models(run, configuration, folder))
    look_for = symptom(shown.kind, steps, shown.got, shown.right)
    no_script = obstacle(configuration, steps)
    no_script = no_script or ("" if look_for else "a client cannot tell this fault by itself")
    if look_for and not no_script:
        says = asked.known.says if asked.known and asked.known.at_start else ""
        case |= look_for | {"at_start": says.rpartition(".*")[2]}  # what its log is to match
        (folder / "case.json").write_text(json.dumps(scrub(case)) + "\n")
        shutil.copyfile(script.__file__, folder / "repro.py")
        printed, no_script = _try_script(run, folder, shown.right is not None)
    for name in ("case.json", "repro.py") if no_script else ():
        (folder / name).unlink(missing_ok=True)
    pages = jinja2.FileSystemLoader(Path(__file__).parent)
    report = jinja2.Environment(loader=pages, trim_blocks=True).get_template("report.md.j2")
    text = report.render(
        vars(shown),
        known=asked.known and asked.known.name,
        scenario=shown.replay.scenario,
        configuration=configuration.name,
        script=printed,
        no_script=no_script,
        ranks="--base-gpu-id" in case["engines"]["cuda"]["decode"]["args"],
        on_a_cpu=case["on_a_cpu"],
        replay=replay_command(
            Path("replay.json"), {k: v for k, v in run.job.masked.items() if k not in _PLACES}
        ),
        steps=[msgspec.json.encode(step).decode() for step in steps],
        versions=_versions(run),
    )
    (folder / "report.md").write_text(scrub(text) + "\n")
    shutil.copytree(folder, asked.out, dirs_exist_ok=True)
    run.see(Written(str(asked.out), printed, no_script))


@repro.check
def report_written(seen: Written) -> Finding:
    """Check that the folder has a script, which has shown the fault on stock SGLang."""
    details = {"folder": seen.folder}
    if seen.no_script:
        summary = f"{seen.folder} has a report and a replay, but no script, as {seen.no_script}"
        return Finding(False, summary, details)
    return Finding(True, f"{seen.folder}; its script printed: {seen.printed:.300}", details)
