"""Run by an SGLang's own interpreter: what its parser says of each command line on stdin."""

import argparse
import contextlib
import io
import json
import sys

from sglang.srt.server_args import ServerArgs

parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
verdicts = []
for line in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            parser.parse_args(line)
            verdicts.append("accepted")
        except SystemExit:
            verdicts.append(said.getvalue().splitlines()[-1])
print("\n" + json.dumps(verdicts))
