"""From configurations to binaries: templates, toolchains, parallel builds and the cache."""
