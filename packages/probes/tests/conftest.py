from probes_fixtures import client, driver, gpu, probe, standin, worker  # noqa: F401
