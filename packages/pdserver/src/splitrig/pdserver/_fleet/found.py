"""Reads what a fleet that runs already is made of, from its router and its engines."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx

from splitrig.envhelpers import InputError
from splitrig.pdserver._fleet.client import Client, RequestError
from splitrig.pdserver._fleet.plan import ProcessPlan
from splitrig.pdserver._fleet.spec import ROLES, FleetSpec
from splitrig.pdserver._fleet.watch import FleetError, Watch

TOKEN_VARIABLE = "SPLITRIG_ATTACH_TOKEN"
ALLOWABLE = ("admin", "weights")
_SECONDS = 15.0
_NAME_THEM = "name each engine with --attach-engine URL"


@dataclass(frozen=True, kw_only=True)
class FoundSpec(FleetSpec):
    """Of a fleet that is not ours. Its servers have addresses, and no commands."""

    servers: tuple[ProcessPlan, ...]  # the router first
    version: str
    allowed: tuple[str, ...]
    token: str | None = field(repr=False)


def find_fleet(
    url: str, engines: Sequence[str], allow: Collection[str], environ: Mapping[str, str]
) -> FoundSpec:
    """It only reads. Whatever keeps the fleet from being tested is an ``InputError``."""
    for name in sorted(set(allow) - set(ALLOWABLE)):
        raise InputError(f"{name!r} cannot be allowed; choose from {', '.join(ALLOWABLE)}")
    token = environ.get(TOKEN_VARIABLE, "").strip() or None
    if token and not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be one line of ASCII: the token alone")
    router = Client(_checked(url), token=token)
    listed = _listed_by(router)
    if not (urls := dict.fromkeys(map(_checked, engines or listed or ()))):
        why = "has no workers yet" if listed == [] else f"lists no workers; {_NAME_THEM}"
        raise InputError(f"the router at {router.url} {why}")
    advice = (
        "" if engines else f"; the router lists it. If it has another address here, {_NAME_THEM}"
    )
    calls = [partial(_describe, Client(each, token=token), advice) for each in urls]
    try:
        infos = dict(zip(urls, Watch().gather(calls, 4 * _SECONDS, "the engines"), strict=True))
    except FleetError as error:
        raise InputError(f"cannot attach to {router.url}: {error}") from None
    by_role = {
        role: sorted(url for url, info in infos.items() if info["disaggregation_mode"] == role)
        for role in ROLES
    }
    for role in (role for role in ROLES if not by_role[role]):
        raise InputError(f"the fleet at {router.url} has no {role} engine; it needs one of each")
    servers = [ProcessPlan("router", (), role="router", url=router.url)]
    for role, own in by_role.items():
        for number, each in enumerate(own):
            port = infos[each].get("disaggregation_bootstrap_port") if role == "prefill" else None
            servers.append(
                ProcessPlan(f"{role}-{number}", (), role=role, url=each, bootstrap_port=port)
            )
    decode = infos[by_role["decode"][0]]
    return FoundSpec(
        model=str(decode["model_path"]),
        prefill=len(by_role["prefill"]),
        decode=len(by_role["decode"]),
        engine="sim"
        if any(_version(info).endswith("+sim") for info in infos.values())
        else "sglang",
        router="mini" if listed is None else "rust",
        servers=tuple(servers),
        version=_version(decode),
        allowed=tuple(sorted(set(allow))),
        token=token,
    )


@contextlib.contextmanager
def explaining_refusal(client: Client) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.status not in (401, 403):
            raise
        what = "refuses the token in" if client._token else "wants a token: put it in"
        raise InputError(f"{client.url} {what} {TOKEN_VARIABLE}") from None


def _checked(url: str) -> str:
    """It is not shown, as it may hold a login."""
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(url.strip())
        if parsed.userinfo or parsed.query:
            raise InputError(f"take the login or query out of the URL; use {TOKEN_VARIABLE}")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return str(parsed).rstrip("/").removesuffix("/v1")
        if parsed.scheme.startswith("grpc"):
            raise InputError(f"{parsed} speaks gRPC, and splitrig can ask only engines on HTTP")
    raise InputError("a server's URL must be like http://HOST:PORT or https://HOST")


def _version(info: Mapping[str, Any]) -> str:
    return str(info.get("version") or "unknown")


def _get(client: Client, path: str, advice: str = "") -> dict[str, Any] | None:
    """None if the server has no such route."""
    try:
        with explaining_refusal(client):
            reply = client.get(path, timeout=_SECONDS)
    except RequestError as error:
        if error.status in (404, 405):
            return None
        raise InputError(f"cannot attach: {str(error).splitlines()[0]}{advice}") from None
    return reply if isinstance(reply, dict) else None


def _listed_by(router: Client) -> list[str] | None:
    """The workers' URLs. None for the mini router, which does not tell."""
    advice = "; is that the router's URL, and is it up?"
    if isinstance(workers := (_get(router, "/workers", advice) or {}).get("workers"), list):
        urls = (str(worker.get("url")) for worker in workers if isinstance(worker, dict))
        return [url.partition("@")[0] for url in urls]  # each rank of attention DP may be listed
    if mode := (_get(router, "/server_info") or {}).get("disaggregation_mode"):
        kind = f"a {mode} engine" if mode in ROLES else "one engine that is not split"
        raise InputError(f"{router.url} is {kind}; give the URL of a prefill/decode router")
    if _get(router, "/v1/models") is None:
        raise InputError(f"{router.url} answers, but not as SGLang's routers do; check the URL")
    return None


def _describe(engine: Client, advice: str) -> dict[str, Any]:
    info = {**(_get(engine, "/server_info", advice) or {}), **(_get(engine, "/model_info") or {})}
    if not {"disaggregation_mode", "model_path"} <= info.keys():
        raise InputError(f"{engine.url} does not describe itself as an SGLang engine does")
    if info["disaggregation_mode"] not in ROLES:
        raise InputError(
            f"{engine.url} is not split; start the engines with --disaggregation-mode, and the "
            "router with --pd-disaggregation"
        )
    return info


def unmet_by(spec: FleetSpec, wanted: Mapping[str, Any]) -> list[str]:
    """How it falls short of the engines that these fields of a ``FleetSpec`` ask for."""
    return [
        f"has {getattr(spec, role)} {role} engines, where {wanted[role]} are needed"
        for role in ROLES
        if wanted.get(role, 1) > getattr(spec, role)
    ]
