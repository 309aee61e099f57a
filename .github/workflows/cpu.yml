# Hosted runners. This is the only workflow that a pull request, and so a fork, can start.
name: cpu

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/nox -s lint types examples tests slow

  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      jobs: ${{ steps.matrix.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: matrix
        run: |
          jobs=$(ci/invoke matrix --max-gpus 0)
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  flow:
    needs: matrix
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.matrix.outputs.jobs) }}
    # Not matrix.runner: the matrix comes from the pull request's own code.
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.timeout }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Run the flow, which also writes the step summary
        env:
          SESSION: ${{ matrix.session }}
          PROFILE: ${{ matrix.profile }}
          ARGS: ${{ join(matrix.args, ' ') }}
        run: |
          read -ra args <<< "$ARGS"
          ci/nox -s "$SESSION" -- --profile "$PROFILE" "${args[@]}"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: |
            runs/2*
            !runs/2*/work
