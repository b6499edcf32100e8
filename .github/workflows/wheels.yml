# Builds the sdist, and the wheels from it, and keeps them as the run's artifacts. It publishes
# nothing. pyproject.toml says which wheels are built and how each is tested.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]
  pull_request:
    paths: [pyproject.toml, CMakeLists.txt, ffi/**, .github/workflows/wheels.yml]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
          path: dist
      - run: pipx run --spec 'cibuildwheel==4.*' cibuildwheel dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ runner.arch }}
          path: wheelhouse/*.whl
