# Gates each pull request of an SGLang fork against its base. Copy this to .github/workflows/, and
# set the repository variable SPLITRIG_URL to splitrig's git URL, or to the URL of its wheel.
name: splitrig

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: splitrig-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      SPLITRIG_URL: ${{ vars.SPLITRIG_URL }}
    steps:
      # This is the pull request merged into its base. The tags tell which release the fork is of.
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          path: fork
          fetch-depth: 0
          persist-credentials: false
      - name: Make room for SGLang, since a hosted runner promises only 14 GB of disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install splitrig, and the libraries that SGLang needs
        run: |
          sudo apt-get update && sudo apt-get install --yes libibverbs1
          python3 -m venv .venv && .venv/bin/pip install uv
          .venv/bin/uv pip install --python .venv "splitrig[engine] @ ${SPLITRIG_URL:?set this repository variable}"
      # Add --require-reach 50 to also fail a change of which less than half was executed.
      - name: Compare the pull request with its base, and write the step summary
        id: gate
        run: .venv/bin/splitrig run pd_conformance --profile cpu --sglang-src fork --against HEAD^1 --fail-fast
      - name: Write a script that shows the failure without splitrig
        if: failure() && steps.gate.outcome == 'failure'
        continue-on-error: true
        run: .venv/bin/splitrig repro runs/latest --out repro
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: splitrig
          path: |
            repro
            runs/2*
            !runs/2*/work
