"""``report.html``: a run on one page that needs nothing else."""

from splitrig.flows._record.html.page import render

__all__ = ["render"]
