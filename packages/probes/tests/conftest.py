from probes_fixtures import client, driver, gpu, standin, worker  # noqa: F401
