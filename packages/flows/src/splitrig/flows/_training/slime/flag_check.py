"""Give slime's own parsers a command line, and name every flag that slime would refuse or ignore.

This file is run by its path in slime's interpreter. It exits 2 on bad arguments, and 3 if slime
does not import. Its last line says why.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import re
import sys
import traceback
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

# Flags that name a function or a class, which slime imports when it first needs it.
_IMPORTED = re.compile(
    r"--(custom|rollout|eval-function|buffer|dynamic|data-source)(?!.*config).*-path"
)
_OF_THE_LAST_PARSER = "--num-layers"  # if an earlier one gives up, most flags are not known yet


class _ParsedError(Exception):
    """Raised to stop slime once it has checked its arguments."""


def refuse(status: int, why: str) -> NoReturn:
    """Print the reason on one line, and exit with this status."""
    print(" ".join(why.split()), file=sys.stderr)
    sys.exit(status)


def does_not_load(error: Exception) -> NoReturn:
    """Print the traceback of a failed import of slime, and exit 3."""
    traceback.print_exc()
    refuse(3, f"slime does not load in {sys.executable}: {error!r}")


def parse() -> tuple[set[str], list[str]]:
    """Let slime parse this process's arguments. Return the flags that it knows, and its objections.

    slime has several parsers, each of which skips the flags that it does not know, and stops at the
    first value that it does not like.
    """
    known: set[str] = set()
    wrong: list[str] = []
    bare: set[argparse.Action] = set()  # flags that lack their value
    parse_known = argparse.ArgumentParser.parse_known_args
    get_values, match = argparse.ArgumentParser._get_values, argparse.ArgumentParser._match_argument

    def spy(parser: argparse.ArgumentParser, *args: Any, **options: Any) -> Any:
        """Note the flags of a parser as it is used."""
        known.update(parser._option_string_actions)
        return parse_known(parser, *args, **options)

    def go_on(parser: argparse.ArgumentParser, action: argparse.Action, words: list[str]) -> Any:
        """Convert a flag's words into its value. If they are wrong, note it and go on."""
        try:
            return action.default if action in bare else get_values(parser, action, words)
        except argparse.ArgumentError as error:
            wrong.append(f"slime refuses {error}")
            return action.default

    def count(parser: argparse.ArgumentParser, action: argparse.Action, pattern: str) -> int:
        """Return how many of the next words are a flag's. If too few are, note it and go on."""
        try:
            return match(parser, action, pattern)
        except argparse.ArgumentError as error:
            wrong.append(f"slime refuses {error}")
            bare.add(action)
            return 0

    def give_up(_: argparse.ArgumentParser, message: str) -> NoReturn:
        """Raise where a parser would exit."""
        raise ValueError(message)

    try:
        arguments: Any = importlib.import_module("slime.utils.arguments")
        validate = arguments.slime_validate_args
    except Exception as error:
        does_not_load(error)

    def validate_and_stop(args: Any) -> NoReturn:
        """Have slime check its own flags against each other. Megatron's check needs the GPUs."""
        if not wrong:
            validate(args)
        raise _ParsedError

    try:
        with (
            mock.patch.multiple(
                argparse.ArgumentParser,
                parse_known_args=spy,
                _get_values=go_on,
                _match_argument=count,
                error=give_up,
            ),
            mock.patch.object(arguments, "slime_validate_args", validate_and_stop),
            mock.patch.object(arguments, "apply_external_engine_info_to_args"),  # none is up yet
        ):
            arguments.parse_args()
    except _ParsedError:
        pass
    except (AssertionError, ValueError, FileNotFoundError) as error:
        wrong.append(f"slime refuses its arguments: {error}")
    except Exception as error:
        if not wrong:
            does_not_load(error)
    return known, list(dict.fromkeys(wrong))


def not_found(words: list[str]) -> list[str]:
    """Return a sentence on each function of the user's that slime's workers would not find."""
    sys.path.append(str(Path.cwd()))  # as Ray does for them
    missing = []
    for flag, name in itertools.pairwise(words):
        if _IMPORTED.fullmatch(flag) and not name.startswith("--"):
            module, _, function = name.rpartition(".")
            with contextlib.suppress(Exception):  # such as for want of a GPU, which slime will have
                try:
                    getattr(importlib.import_module(module or function), function)
                except (ImportError, AttributeError, SyntaxError, TypeError) as error:
                    missing.append(
                        f"slime cannot load {flag} {name}: {error}. Give MODULE.FUNCTION, of a "
                        "module on PYTHONPATH or in the working directory"
                    )
    return missing


def main() -> None:
    """Exit 2 if slime objects to the given flags. For one that it lacks, suggest the nearest."""
    gc.disable()  # it would take a fifth of the imports' time
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    given = [arg for arg in sys.argv[1:] if arg.startswith("--")]
    known, wrong = parse()
    unknown = [
        flag + "".join(f" (is it {near}?)" for near in get_close_matches(flag, known, 1, 0.8))
        for flag in given
        if flag not in known
    ]
    if unknown and (_OF_THE_LAST_PARSER in known or not wrong):
        wrong.append(f"this slime does not know, and would ignore, {', '.join(unknown)}")
    if wrong := wrong + not_found(sys.argv[1:]):
        refuse(2, "; ".join(wrong))
    print(f"slime takes all {len(given)} flags")


if __name__ == "__main__":
    main()
