# A tag such as v1.2.3 builds every package and leaves them in a draft release, for a person to publish.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    strategy:
      matrix:
        include:
          # Debian 12 keeps the glibc that the binary needs older than the runner's own.
          - { runner: ubuntu-24.04, container: "rust:1.95-bookworm" }
          - { runner: ubuntu-24.04-arm, container: "rust:1.95-bookworm" }
          - { runner: macos-15-intel, container: "" }
          - { runner: macos-15, container: "" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - if: runner.os == 'Linux'
        run: apt-get update && apt-get install --yes python3-venv
      - if: runner.os == 'macOS'
        run: rustup default 1.95.0
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/package
      - run: npm ci --prefix tests/peers --include=optional
      - run: python3 tests/packages/install.py dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  image:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build the image, run it and save it for `docker load`
        shell: bash
        run: |
          docker build --tag leasegate .
          version=$(docker run --rm leasegate --version | cut -d ' ' -f 2)
          docker tag leasegate "leasegate:$version"
          mkdir dist && cd dist
          name=leasegate-$version-image-$(uname -m)
          docker save "leasegate:$version" | gzip >"$name.tar.gz"
          sha256sum "$name.tar.gz" >"$name.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: [packages, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
