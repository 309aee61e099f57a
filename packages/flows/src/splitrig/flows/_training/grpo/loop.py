"""Runs the training loop: roll out, step, export, publish, and update the engines."""

import json
import os
import random
import shutil
import time
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path

from splitrig import weightsync
from splitrig.envhelpers import InputError
from splitrig.flows._training import reports
from splitrig.flows._training.grpo.fleet import RemoteFleet
from splitrig.flows._training.grpo.policy import Group, Policy
from splitrig.flows._training.grpo.reward import INSTRUCTION, boxed_reward
from splitrig.flows._training.learning import splitrig_task as task
from splitrig.flows._training.prompts.rows import Prompt
from splitrig.flows._training.schedule import Schedule
from splitrig.weightsync._siblings import version_dir

PROMPTS_PER_ROLLOUT = 4
SAMPLES_PER_PROMPT = 4
KEPT_EXPORTS = 2
ENGINE_RESERVE = 8  # tokens of the context that SGLang does not give to a request

Batch = list[tuple[Prompt, list[int]]]


@dataclass(frozen=True)
class Loop:
    """The GRPO training loop, which appends what it does to a file of events."""

    policy: Policy
    base: Path
    fleet: RemoteFleet
    export_dir: Path
    events: Path
    max_new_tokens: int
    learn: bool = False  # the task of --learn, in place of boxed answers

    def plan(self, prompts: list[Prompt], rollouts: int, seed: int) -> list[Batch]:
        """Choose and encode every rollout's prompts, so that a bad one stops the run early."""
        config = json.loads((self.base / "config.json").read_bytes())
        context = config.get("max_position_embeddings") or config.get("n_positions")
        rows = list(enumerate(prompts, 1))
        random.Random(seed).shuffle(rows)
        chosen = []
        for row, prompt in islice(cycle(rows), rollouts * PROMPTS_PER_ROLLOUT):
            tokens = self.policy.encode(
                prompt.question + ("" if self.learn else f"\n{INSTRUCTION}")
            )
            if context and len(tokens) + self.max_new_tokens + ENGINE_RESERVE > context:
                raise InputError(
                    f"prompt {row} ({prompt.question[:40]!r}...) has {len(tokens):,} tokens, too "
                    f"many for the model's context of {context:,} with a response of "
                    f"{self.max_new_tokens:,}. Shorten it or take it out."
                )
            chosen.append((prompt, tokens))
        starts = range(0, len(chosen), PROMPTS_PER_ROLLOUT)
        return [chosen[start : start + PROMPTS_PER_ROLLOUT] for start in starts]

    def run(self, batches: list[Batch]) -> None:
        """Train on each batch in turn, and update the engines after each step."""
        schedule = Schedule(self.fleet.sync, len(batches))
        self.fleet.delta_dir.mkdir(parents=True, exist_ok=True)
        self._emit("step", text="preparing the engines")
        self.fleet.prepare()
        if schedule.due(0):
            self._update(1, "before training")
        for index, batch in enumerate(batches):
            of, version = f"{index + 1}/{len(batches)}", schedule.due(index)
            if version and (behind := self.fleet.behind(version)):
                self._emit(
                    "step", text=f"bringing {' and '.join(behind)} back to version {version}"
                )
                self.fleet.prepare()
                self.fleet.update(version, self._published(version))
            self._emit("step", text=f"rollout {of}")
            groups = self._roll_out(index, batch)
            self._emit("step", text=f"training step {of}")
            self._step(version + 1, groups, batch)
            self._update(version + 1, of)

    def _update(self, version: int, when: str) -> None:
        """Publish the current weights as this version, and have the engines load it."""
        what = "delta" if self.fleet.sync == "delta" else "the weights"
        self._emit("step", text=f"publishing {what} {when}")
        self._publish(version)
        self._emit("step", text=f"updating the engines {when}")
        self.fleet.update(version, self._published(version))
        self._emit("updated", version=version)

    def _published(self, version: int) -> Path:
        """Return the whole checkpoint from which the engines get a version."""
        if self.fleet.sync == "disk":
            return version_dir(self.fleet.delta_dir, version)
        return self.export_dir / f"v{version}"

    def _roll_out(self, index: int, batch: Batch) -> list[Group]:
        """Sample several responses to each prompt of a batch from the fleet, and reward them."""
        requests = [tokens for _, tokens in batch for _ in range(SAMPLES_PER_PROMPT)]
        samples = self.fleet.sample(requests, self.max_new_tokens)
        groups, rows = [], []
        for number, (prompt, tokens) in enumerate(batch):
            own = samples[number * SAMPLES_PER_PROMPT : (number + 1) * SAMPLES_PER_PROMPT]
            rewards = [self._reward(sample.text, prompt.label) for sample in own]
            groups.append(Group(tokens, own, rewards))
            rows += [
                {"question": prompt.question, "response": sample.text, "reward": reward}
                for sample, reward in zip(own, rewards, strict=True)
            ]
        self._emit(
            "rollout",
            index=index,
            weight_versions=[sample.weight_version for sample in samples],
            rewards=[row["reward"] for row in rows],
            samples=rows,
            spreads=[max(group.rewards) - min(group.rewards) for group in groups],
        )
        return groups

    def _reward(self, reply: str, label: str) -> float:
        """Return a reply's reward: on the task of ``--learn``, or for the right boxed answer."""
        return task.reward(reply) if self.learn else boxed_reward(reply, label)

    def _step(self, version: int, groups: list[Group], batch: Batch) -> None:
        """Take one optimizer step, and report its metrics and both sides' logprobs."""
        metrics = asdict(self.policy.step(groups))
        own = iter(metrics.pop("logprobs"))
        self._emit("trained", version=version, **metrics)
        samples = [
            reports.Sample(
                prompt.question,
                sample.text,
                reward,
                [sample.weight_version],
                [*tokens, *sample.token_ids],
                len(sample.token_ids),
                sample.logprobs,
                next(own),
            )
            for (prompt, tokens), group in zip(batch, groups, strict=True)
            for sample, reward in zip(group.samples, group.rewards, strict=True)
        ]
        self._emit("scored", lr=self.policy.lr, samples=[asdict(sample) for sample in samples])

    def _publish(self, version: int) -> None:
        """Export the current weights, and publish them whole or as a delta, if by files."""
        old = self.export_dir / f"v{version - 1}" if version > 1 else self.base
        new = self.export_dir / f"v{version}"
        if version > KEPT_EXPORTS:
            shutil.rmtree(self.export_dir / f"v{version - KEPT_EXPORTS}")
        self.policy.export(new)
        if self.fleet.sync == "disk":
            shutil.copytree(new, self._published(version), copy_function=os.link)
        elif self.fleet.sync == "delta":
            delta = weightsync.write_delta(old, new, self.fleet.delta_dir, version)
            sizes = {"tensors": delta.tensors, "wire_bytes": delta.wire_bytes}
            self._emit("published", version=version, **sizes)

    def _emit(self, event: str, **fields: object) -> None:
        """Append an event to the file that the run follows, and print it to the log."""
        record = {"event": event, "time": time.time(), **fields}
        with self.events.open("a") as file:
            file.write(json.dumps(record) + "\n")
        shown = (f"{key}={value}" for key, value in fields.items() if key != "samples")
        print(time.strftime("%H:%M:%S"), event, *shown, flush=True)
