"""``pd_conformance``. Engines import ``census`` from here, so this file imports nothing."""
