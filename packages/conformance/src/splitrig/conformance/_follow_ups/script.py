"""Starts SGLang with prefill and decode split, and sends the requests in case.json.

Exit status: 1 while the bug is there, 0 if it is not, 3 if this host cannot tell.
"""

import argparse
import contextlib
import http.client
import importlib.util
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
START_SECONDS, ANSWER_SECONDS = 1800, 30  # a first start on a GPU compiles kernels
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

servers: dict[str, subprocess.Popen[bytes]] = {}
urls: dict[str, str] = {}


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def call(name: str, path: str, body: Any = None, seconds: float = ANSWER_SECONDS) -> Any:
    """Return a server's reply, or the last event of its stream, or else its ``error``."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(urls[name] + path, data, {"Content-Type": "application/json"})
    try:
        text = OPENER.open(request, timeout=seconds).read().decode()
        events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
        return json.loads(events[-1] if events else text) if "{" in text else {}
    except urllib.error.HTTPError as error:
        return {"error": f"{name} answered {error.code}: {error.read().decode():.300}"}
    except (OSError, http.client.HTTPException) as error:
        return {"error": f"{name} gave no answer: {error}"}


def start(name: str, module: str, args: list[str], env: dict[str, str], logs: Path) -> None:
    urls[name] = f"http://127.0.0.1:{(port := free_port())}"
    argv = [sys.executable, "-m", module, "--host", "127.0.0.1", "--port", port, *args]
    print(shlex.join([*(f"{k}={v}" for k, v in env.items()), "python", *argv[1:]]), flush=True)
    with (logs / f"{name}.log").open("wb") as log:
        servers[name] = subprocess.Popen(
            argv, cwd=HERE, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
        )


def dead() -> list[str]:
    return [f"{name} has died" for name, server in servers.items() if server.poll() is not None]


def wait_for(name: str, path: str, body: Any = None) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not dead() and "error" in (reply := call(name, path, body, START_SECONDS)):
        if time.monotonic() > deadline:
            raise TimeoutError(reply["error"])
        time.sleep(0.5)


def start_all(case: Any, given: argparse.Namespace, device: str) -> dict[str, Any]:
    """Start the servers, and return the fields by which decode finds prefill."""
    bootstrap = free_port()
    for role in ["unsplit"] if given.unsplit else ["prefill", "decode"]:
        own = case["engines"][device][role]
        more = shlex.split(" ".join(given.prefill_arg if role == "prefill" else given.decode_arg))
        port = [] if given.unsplit else ["--disaggregation-bootstrap-port", bootstrap]
        cores = "|".join([",".join(map(str, os.sched_getaffinity(0)))] * 8)
        env = own["env"] | ({"SGLANG_CPU_OMP_THREADS_BIND": cores} if device == "cpu" else {})
        start(role, "sglang.launch_server", [*own["args"], *port, *more], env, given.logs)
    for name in list(servers):
        wait_for(name, "/health")
    if given.unsplit:
        urls["router"] = urls["unsplit"]
    else:
        args = ["--pd-disaggregation", "--prefill", urls["prefill"], bootstrap]
        args += ["--decode", urls["decode"], "--prometheus-host", "127.0.0.1"]
        args += ["--prometheus-port", free_port(), *case["router_args"]]
        start("router", "sglang_router.launch_router", args, {}, given.logs)
    hello = {"input_ids": [10, 11, 12], "sampling_params": {"max_new_tokens": 2, "top_p": 0.9}}
    wait_for("router", "/generate", hello)
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": int(bootstrap)}


def send(step: Any, peer: dict[str, Any], pool: ThreadPoolExecutor) -> Any:
    """Post one request through the router, or to both engines as another gateway would."""
    path, body = step.get("path", "/generate"), step["body"]
    if not step.get("direct") or "unsplit" in urls:
        return call("router", path, body)
    way = step["direct"] if isinstance(step["direct"], dict) else {}
    room = peer.get(way.get("room", "")) or random.getrandbits(62)
    body = body | peer["fields"] | {"bootstrap_room": room} | way.get("fields", {})
    first = pool.submit(call, "prefill", path, body | way.get("prefill", {}))
    reply = call("decode", path, body)
    return first.result() if "error" in first.result() else reply


def play(steps: Any, fields: Any, delay: float) -> list[Any]:
    """Play the steps once, and return the replies. A pause comes ``delay`` seconds late."""
    engines, sent = [name for name in servers if name != "router"], list[Future[Any]]()
    rooms = (step["direct"].get("room") for step in steps if isinstance(step.get("direct"), dict))
    peer = {"fields": fields} | {room: random.getrandbits(62) for room in rooms if room}
    with ThreadPoolExecutor(2 * len(steps)) as pool:
        for step in steps:
            if step["step"] == "send":
                sent.append(pool.submit(send, step, peer, pool))
            elif step["step"] == "pause":
                time.sleep(delay)
                for path in ("/pause_generation", "/continue_generation"):
                    body = {"mode": step["mode"]} if "pause" in path else {}
                    list(pool.map(call, engines, [path] * 2, [body] * 2))
            elif step.get("running"):
                time.sleep(delay)
            else:
                _ = [reply.result() for reply in sent]
        replies = [reply.result() for reply in sent]
    for name in engines:
        call(name, "/flush_cache?timeout=5", {})
    return replies


def outline(value: Any, path: str = "") -> dict[str, Any]:
    """Return by path what does not depend on rounding: lengths, counts, endings, and absence."""
    if isinstance(value, dict):
        return {p: v for key in value for p, v in outline(value[key], f"{path}.{key}").items()}
    if isinstance(value, list):
        inner = {
            p: v
            for n, item in enumerate(value[:2])
            for p, v in outline(item, f"{path}[{n}]").items()
        }
        return inner | {f"the length of {path}": len(value)} if value else {}
    exact = path.endswith(
        ("prompt_tokens", "completion_tokens", "finish_reason", ".type", ".matched")
    )
    return {} if value is None else {path: value if exact else "present"}


@cache
def reference(folder: str, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def logprobs(folder: str, dtype: str, prompt: list[int], tokens: list[int], options: Any) -> Any:
    """Return the right logprobs at each token of an answer, by Transformers."""
    import torch

    with torch.no_grad():
        logits = reference(folder, dtype)(torch.tensor([prompt + tokens[:-1]])).logits
    rows = logits[0, -len(tokens) :].float()
    chosen = torch.nn.functional.one_hot(torch.tensor(tokens), rows.shape[1])
    before = chosen.cumsum(0) - chosen
    rows -= options.get("frequency_penalty", 0) * before
    rows -= options.get("presence_penalty", 0) * (before > 0)
    for token, bias in options.get("logit_bias", {}).items():
        rows[:, int(token)] += bias
    return (rows / (options.get("temperature", 1) or 1)).log_softmax(-1)


def wrong_token(folder: str, dtype: str, body: Any, reply: Any) -> str:
    """Describe the first token whose logprob is further off than rounding can explain."""
    asked = (body["input_ids"], reply["output_ids"], body["sampling_params"])
    right = logprobs(folder, "float32", *asked)
    noise = 3 * (logprobs(folder, dtype, *asked) - right).gather(1, right.topk(4).indices).abs()
    worst, mean, gaps = max(0.001, float(noise.max())), max(0.001, float(noise.mean())), []
    said = reply["meta_info"].get("output_token_logprobs")
    for at, token in enumerate(reply["output_ids"]):
        due, greedy = float(right[at, token]), body["sampling_params"].get("temperature") == 0
        gaps.append(abs(said[at][0] - due) if said else 0)
        if gaps[-1] > worst:
            return f"token {at} has the logprob {said[at][0]:.4f}, and {due:.4f} is right"
        if greedy and right[at].max() - due > 2 * worst:
            return f"token {at} is {token}, and {int(right[at].argmax())} is right"
    gap, limit = sum(gaps) / len(gaps), mean + (worst - mean) / len(gaps) ** 0.5
    return f"logprobs are off by {gap:.3f} on average, over {limit:.3f}" if gap > limit else ""


def faults(case: Any, dtype: str, replies: list[Any]) -> list[str]:
    """Return how these replies show the bug."""
    found, bodies = dead(), [step["body"] for step in case["steps"] if "body" in step]
    for number, (body, reply) in enumerate(zip(bodies, replies, strict=True)):
        error = isinstance(reply, dict) and reply.get("error")
        if case["look_for"] == "no answer":
            wrong = error if "gave no answer" in str(error) else ""
        elif case["look_for"] == "an error":
            wrong = error or ("it was aborted" if "abort" in outline(reply).values() else "")
        elif error:
            wrong = ""
        elif case["look_for"] == "wrong tokens":
            wrong = wrong_token(
                str(HERE / case["model"]) if case["copied"] else case["model"], dtype, body, reply
            )
        else:
            got, due = outline(reply), case["expected"][number].items()
            wrong = "; ".join(
                f"{p} is {got.get(p, 'absent')}, not {v}"
                for p, v in due
                if got.get(p, "absent") != v
            )
        found += [f"request {number}: {wrong}"] if wrong else []
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill-arg", action="append", default=[], help="one more for prefill")
    parser.add_argument("--decode-arg", action="append", default=[], help="one more for decode")
    parser.add_argument("--unsplit", action="store_true", help="ask one ordinary engine instead")
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="the servers' logs")
    given, case = parser.parse_args(), json.loads((HERE / "case.json").read_bytes())
    import torch

    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    if device == "cpu" and not (
        case["engines"].get(device) and importlib.util.find_spec("splitrig")
    ):
        print(f"There is no GPU here. {case['on_a_cpu']}")
        return 3
    given.logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        fields, answered = start_all(case, given, device), False
        logs = "".join((given.logs / f"{name}.log").read_text(errors="replace") for name in servers)
        if (found := dead()) and not (case["at_start"] and re.search(case["at_start"], logs)):
            raise RuntimeError(f"{found[0]} before the first request; see {given.logs}")
        for attempt in range(case["attempts"]):
            if not found:
                replies = play(case["steps"], fields, 0.005 * 1.3**attempt)
                found = faults(case, dtype, replies)
                errors = [str(reply["error"]) for reply in replies if "error" in reply]
                answered |= all(case["may_refuse"] and "answered 4" in text for text in errors)
        if not (found or answered):
            raise RuntimeError(f"the requests failed in another way: {replies!s:.600}")
    finally:
        for server in servers.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    print(
        *(f"BUG: {text}" for text in found or ()),
        *(() if found else ["The bug did not show."]),
        sep="\n",
    )
    return int(bool(found))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:  # Python's own status would be that of the bug
        print(f"Cannot tell: {error!r}")
        sys.exit(3)
