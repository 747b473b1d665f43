"""Turns configurations into binaries: templates, toolchains, parallel builds and the cache."""
